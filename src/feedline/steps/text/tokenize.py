"""`tokenize`: a column of text becomes a column of token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core import column
from feedline.core.block import Block
from feedline.core.errors import ArgumentError, check_int
from feedline.core.order import ramps
from feedline.core.transform import Known, Outcome, Transform
from feedline.steps.text.encoders import Bytes, Encoder, Pretrained, Tokens
from feedline.steps.text.vocabulary import find_definition


class Tokenize(Transform):
    name = "tokenize"

    def __init__(
        self,
        tokenizer: Any,
        text: str,
        into: str,
        eos: bool | int | str | None,
        max_length: int | None,
    ) -> None:
        is_bytes = isinstance(tokenizer, str) and tokenizer == "bytes"
        self._encoder = encoder = Bytes() if is_bytes else Pretrained(find_definition(tokenizer))
        self._text, self._into = text, into
        self.reads, self.writes = frozenset([text]), frozenset([text, into])
        self._suffix = list(encoder.suffix)
        if (end := _eos_id(encoder, eos)) is not None and self._suffix[-1:] != [end]:
            self._suffix.append(end)
        special = len(encoder.prefix) + len(self._suffix)
        self._room = None
        if max_length is not None:
            self._room = check_int("max_length", max_length, least=special + 1) - special

    def describe(self) -> str:
        return f"tokenize({self._encoder.name}; back end: {self._encoder.backend()})"

    def columns(self, known: Known) -> Known:
        return known and tuple(dict.fromkeys(self._into if n == self._text else n for n in known))

    def token_columns(self, before: Mapping[str, int]) -> Mapping[str, int]:
        return {**before, self._into: self._encoder.pad}

    def apply(self, block: Block) -> Outcome:
        texts = block.select([self._text]).columns[self._text]
        if not isinstance(texts, pa.Array) or texts.null_count or not column.is_text(texts.type):
            texts = column.cells(texts)
            for row, cell in enumerate(texts):
                if problem := _not_text(cell):
                    return self.stop_at(block, row, f"column {self._text!r} {problem}")
            texts = pa.array(texts, pa.large_string())

        tokens = self._encoder.encode(texts.cast(pa.large_string()))
        truncated = 0 if self._room is None else int((tokens.lengths > self._room).sum())
        if truncated and self._room:
            kept = ramps(tokens.lengths) < self._room
            tokens = Tokens(tokens.ids[kept], np.minimum(tokens.lengths, self._room))
        ids = _wrapped(tokens, self._encoder.prefix, self._suffix)
        columns = {
            self._into if name == self._text else name: ids if name == self._text else values
            for name, values in block.columns.items()
            if name == self._text or name != self._into
        }
        return Outcome(Block(columns, block.origins), tally={"truncated": truncated})


def _eos_id(encoder: Encoder, eos: bool | int | str | None) -> int | None:
    if eos is None or eos is False:
        return None if eos is False else encoder.eos
    if eos is True or isinstance(eos, str):
        found = encoder.eos if eos is True else encoder.token_id(eos)
        if found is None:
            raise ArgumentError(
                f"eos is {eos!r}, but {encoder.name} has no such token. Give a token's text or id."
            )
        return found
    return check_int("eos", eos, least=0)


def _not_text(cell: Any) -> str:
    if not isinstance(cell, str):
        return f"must hold text, but here it holds {cell!r:.60}. Drop such rows with filter"
    try:
        cell.encode()
    except UnicodeEncodeError:
        return "holds half of a surrogate pair, which is not text. Drop such rows with filter"
    return ""


def _wrapped(tokens: Tokens, prefix: Sequence[int], suffix: Sequence[int]) -> pa.Array:
    """A list of ids for each document, between the special tokens."""
    edges = np.append(0, np.cumsum(tokens.lengths + len(prefix) + len(suffix)))
    ids = tokens.ids
    if prefix or suffix:
        ids, body = np.empty(edges[-1], np.int32), np.ones(edges[-1], bool)
        for anchors, special, first in ((edges[:-1], prefix, 0), (edges[1:], suffix, -len(suffix))):
            for shift, token in enumerate(special, first):
                ids[anchors + shift], body[anchors + shift] = token, False
        ids[body] = tokens.ids
    return pa.LargeListArray.from_arrays(edges, ids)
