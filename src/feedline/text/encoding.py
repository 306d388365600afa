"""Encodes texts as columns of ids and labels, with special tokens and within `max_length`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data.packed import IGNORED
from feedline.order.indices import Indices, inverse, ramps
from feedline.text.backends import Tokenizer, Tokens
from feedline.text.examples import TextExample

_SAMPLES = ("a", " \xe9\n", "\u4e2d \u044f")
"""If the widths of these are their sizes in UTF-8, no text need be tokenized to learn its width."""


class SpecialTokens(NamedTuple):
    """The ids that go before and after a document."""

    prefix: Sequence[int]
    suffix: Sequence[int]


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Tokenizer
    around_text: SpecialTokens
    around_chat: SpecialTokens
    max_length: int | None

    def of_texts(self, texts: pa.Array, events: Counter[str]) -> pa.Array:
        tokens = self.tokenizer.encode(texts.cast(pa.large_string()))
        kept, lengths, _ = self._fitted(tokens, self.around_text, events)
        return _wrapped(Tokens(tokens.ids[kept], lengths), self.around_text)

    def of_examples(
        self, examples: Sequence[TextExample], labelled: bool, events: Counter[str]
    ) -> list[pa.Array]:
        """Return a column of ids, and if they are `labelled` also one of labels."""
        kinds = [[each for each in examples if each.is_chat == chat] for chat in (False, True)]
        made = [self._of_one_kind(some, labelled, events) for some in kinds if some]
        if len(made) == 1:
            return made[0]
        places = inverse(np.argsort([each.is_chat for each in examples], kind="stable"))
        return [pa.concat_arrays(both).take(places) for both in zip(*made, strict=True)]

    def _of_one_kind(
        self, examples: Sequence[TextExample], labelled: bool, events: Counter[str]
    ) -> list[pa.Array]:
        is_chat = examples[0].is_chat
        ends = self.around_chat if is_chat else self.around_text
        tokens = self.tokenizer.encode(pa.array([e.text for e in examples], pa.large_string()))
        completion = labelled and not is_chat
        kept, lengths, truncated = self._fitted(tokens, ends, events, one_suffix=completion)
        ids = _wrapped(Tokens(tokens.ids[kept], lengths), ends)
        if not labelled:
            return [ids]
        edges = ids.offsets.to_numpy()
        has_loss = np.zeros(edges[-1], bool)
        bodies = np.repeat(edges[:-1] + len(ends.prefix), lengths) + ramps(lengths)
        has_loss[bodies] = _between_cuts(self.tokenizer, examples, tokens)[kept]
        if ends.suffix:
            # A model must not learn to stop where a text was cut, or after no reply.
            stops = ~truncated
            if is_chat:
                stops &= np.diff(np.append(0, np.cumsum(has_loss))[edges]) > 0
            for place in range(1, len(ends.suffix) + 1):
                has_loss[edges[1:] - place] = stops
        so_far = np.append(0, np.cumsum(has_loss))
        events["without a reply"] += int((np.diff(so_far[edges]) == 0).sum())
        labels = np.where(has_loss, ids.values.to_numpy(), np.int32(IGNORED))
        return [ids, pa.LargeListArray.from_arrays(edges, labels)]

    def _fitted(
        self, tokens: Tokens, ends: SpecialTokens, events: Counter[str], *, one_suffix: bool = False
    ) -> tuple[slice | Indices, Indices, NDArray[np.bool_]]:
        """Choose the tokens that go between the special tokens.

        A document that already starts with the prefix, as a rendered chat does, keeps only one.
        With `one_suffix`, the same holds for the suffix. Return an index into `tokens.ids`, the
        number of tokens that each document keeps, and which documents `max_length` has cut.
        """
        edges = tokens.edges()
        skipped = _repeated(tokens, edges[:-1], ends.prefix)
        lengths = tokens.lengths - skipped
        if one_suffix:
            again = _repeated(tokens, edges[1:] - len(ends.suffix), ends.suffix)
            lengths = np.maximum(lengths - again, 0)
        truncated = np.zeros(len(lengths), bool)
        if self.max_length is not None:
            room = self.max_length - len(ends.prefix) - len(ends.suffix)
            truncated, lengths = lengths > room, np.minimum(lengths, room)
            events += Counter(truncated=int(truncated.sum()))
        if lengths.sum() == len(tokens.ids):
            return slice(None), lengths, truncated
        return np.repeat(edges[:-1] + skipped, lengths) + ramps(lengths), lengths, truncated


def _repeated(tokens: Tokens, starts: Indices, special: Sequence[int]) -> Indices:
    """For each document, `len(special)` if it has those ids at its place in `starts`, or else 0."""
    found = tokens.lengths >= len(special)
    for place, token in enumerate(special):
        found[found] = tokens.ids[starts[found] + place] == token
    return found * np.int64(len(special))


def _between_cuts(
    tokenizer: Tokenizer, examples: Sequence[TextExample], tokens: Tokens
) -> NDArray[np.bool_]:
    """For each token, whether any of it lies in a stretch that gets loss.

    Neither gigatoken nor tokenizers 1.0 gives offsets. So a cut is placed by the width of the
    tokens of the text before it, which does not depend on how that text happens to be merged.
    """
    in_bytes = _widths(tokenizer, list(_SAMPLES)).tolist() == _sizes(_SAMPLES)
    has_loss = np.zeros(len(tokens.ids), bool)
    documents = zip(examples, tokens.documents(), tokens.edges(), strict=False)
    for (text, cuts, _), ids, first in documents:
        edges = np.append(0, np.cumsum(tokenizer.widths(ids)))
        parts = [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
        places = np.cumsum(_sizes(parts) if in_bytes else _widths(tokenizer, parts))
        if places[-1] != edges[-1]:  # The tokenizer normalizes, or puts a space before each text.
            places = _widths(tokenizer, [text[:cut] for cut in cuts])
        starts = np.searchsorted(edges, places[0 : len(cuts) : 2], "right") - 1
        ends = np.minimum(np.searchsorted(edges, places[1 : len(cuts) : 2]), len(ids))
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            has_loss[first + start : first + end] = True
    return has_loss


def _sizes(texts: Sequence[str]) -> list[int]:
    return [len(text.encode()) for text in texts]


def _widths(tokenizer: Tokenizer, texts: list[str]) -> Indices:
    tokens = tokenizer.encode(pa.array(texts, pa.large_string()))
    ends: Indices = np.append(0, np.cumsum(tokenizer.widths(tokens.ids)))
    return np.diff(ends[tokens.edges()])


def _wrapped(tokens: Tokens, ends: SpecialTokens) -> pa.Array:
    """Make a list of ids for each document, between the special tokens."""
    edges, ids = tokens.edges(), np.ascontiguousarray(tokens.ids)
    if any(ends):
        # As binary strings, each document is one copy. NumPy would go token by token.
        kind, buffers = pa.large_binary(), [None, *map(pa.py_buffer, (edges * ids.itemsize, ids))]
        before, after, between = (
            pa.scalar(np.array(special, np.int32).tobytes(), kind) for special in (*ends, ())
        )
        bodies = pa.Array.from_buffers(kind, len(tokens.lengths), buffers)
        joined = pc.binary_join_element_wise(before, bodies, after, between)
        edges = edges + np.arange(len(edges)) * sum(map(len, ends))
        ids = np.frombuffer(joined.buffers()[2], np.int32, edges[-1])
    return pa.LargeListArray.from_arrays(edges, ids)
