"""The back end for sentencepiece models."""

import base64
import copy
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.errors import ArgumentError, require
from feedline.text.backends import LibraryTokenizer, Tokenizer, Tokens
from feedline.text.gigatoken_pool import GigatokenPool

_SPACE = "\u2581"
_UNNORMAL = "a  b\t\n\x01 e\u0301 \xe9 \ufb01 \uff21 A  "
"""A text in which each of sentencepiece's rules for normalizing changes something."""


class SentencePieceTokenizer(LibraryTokenizer):
    """As in the library, no text becomes a control token, and a BOS is added only on request."""

    library = "sentencepiece"
    finds_special = False
    _UNPICKLED = (*LibraryTokenizer._UNPICKLED, "_model")

    def __init__(self, name: str, proto: bytes) -> None:
        self.name, self.source = name, base64.b64encode(proto).decode()
        try:
            model = self._model
        except RuntimeError as error:
            raise ArgumentError(f"tokenize: {name} is no usable sentencepiece model.") from error
        numbers = range(model.get_piece_size())
        self._controls = [number for number in numbers if model.is_control(number)]
        self.added = self.special = [model.id_to_piece(number) for number in self._controls]
        self._aliases: Mapping[str, int] = {}
        self.bos, self.eos, pad = (
            number if number >= 0 else None
            for number in (model.bos_id(), model.eos_id(), model.pad_id())
        )
        self.pad = (self.eos or 0) if pad is None else pad
        self._start()
        self.fallback_reason = self._why_not_fast()

    def _why_not_fast(self) -> str:
        model = self._model
        if not model.normalize(_UNNORMAL).endswith(_UNNORMAL.replace(" ", _SPACE)):
            return "may normalize text in another way"
        pieces = {
            number: model.id_to_piece(number).replace(_SPACE, " ")
            for number in range(model.get_piece_size())
            if not (model.is_control(number) or model.is_byte(number) or model.is_unknown(number))
        }
        scores = [model.get_score(number) for number, piece in pieces.items() if len(piece) > 1]
        if len(set(scores)) < len(scores):
            return "orders merges of equal score in another way"
        return self._probe(chain.from_iterable((p, f"a{p}{p}") for p in pieces.values()))

    def token_id(self, token: str) -> int | None:
        number = int(self._model.piece_to_id(token))
        return number if self._model.id_to_piece(number) == token else None

    @cached_property
    def vocabulary(self) -> Mapping[int, bytes]:
        model = self._model
        names = model.id_to_piece(list(range(model.get_piece_size())))
        return {
            n: bytes.fromhex(name[3:5]) if model.is_byte(n) else name.replace(_SPACE, " ").encode()
            for n, name in enumerate(names)
        }

    def with_aliases(self, aliases: Mapping[str, str]) -> Tokenizer:
        other = copy.copy(self)
        other._aliases = dict(
            zip(map(aliases.__getitem__, self.special), self._controls, strict=True)
        )
        return other

    def encode(self, texts: pa.LargeStringArray) -> Tokens:
        """The text between two control tokens is encoded as a text of its own."""
        if not self._aliases:
            return super().encode(texts)
        pattern = re.compile(f"({'|'.join(map(re.escape, self._aliases))})")
        split = [pattern.split(text) for text in texts.to_pylist()]
        between = pa.array([part for parts in split for part in parts[::2]], pa.large_string())
        encoded = iter(super().encode(between).documents())
        documents = []
        for parts in split:
            ids = next(encoded).tolist()
            for alias in parts[1::2]:
                ids += [self._aliases[alias], *next(encoded).tolist()]
            documents.append(ids)
        return Tokens.of(documents)

    def _disputed(self, texts: pa.LargeStringArray, fast: Tokens) -> list[int]:
        controls = np.flatnonzero(self._is_control[fast.ids])
        rows = np.searchsorted(fast.edges(), controls, "right") - 1
        return sorted({*super()._disputed(texts, fast), *rows.tolist()})

    @cached_property
    def _is_control(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self._model.get_piece_size()), self._controls)

    @cached_property
    def _model(self) -> Any:
        library = require("sentencepiece", extra="sentencepiece", purpose="A sentencepiece model")
        model = library.SentencePieceProcessor()
        model.load_from_serialized_proto(base64.b64decode(self.source))
        return model

    def _reference_ids(self, texts: list[str]) -> list[list[int]]:
        ids: list[list[int]] = self._model.encode(texts, num_threads=1)
        return ids

    def _pool(self) -> GigatokenPool:
        return GigatokenPool.shared(self.source, _gigatoken)


def _gigatoken(source: str) -> Any:
    import gigatoken

    return gigatoken.Tokenizer.from_sentencepiece(base64.b64decode(source))
