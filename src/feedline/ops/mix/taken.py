"""The rows of one round in their order, and what each source has given at any of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from feedline.data.refs import RowRefs
from feedline.data.totals import Total, Totals
from feedline.ops.mix.inputs import MixInput, Passes
from feedline.order.indices import Indices, inverse


class _Part(NamedTuple):
    """One source's rows in a round."""

    offsets: Indices
    tokens: Indices | None
    passes: Passes


class Given(NamedTuple):
    """What the sources give in one round. It does not refer to the rows' data."""

    parts: Mapping[str, _Part]

    def before(self, offset: int) -> Totals:
        totals = {}
        for name, (offsets, tokens, passes) in self.parts.items():
            if rows := int(offsets.searchsorted(offset)):
                counted = None if tokens is None else int(tokens[:rows].sum())
                totals[name] = Total(rows, counted, passes.within(rows))
        return totals


class Taken(NamedTuple):
    rows: RowRefs
    offsets: Indices
    """Of the rows. A source that a resume has removed or shortened leaves gaps."""
    given: Given

    @classmethod
    def of(
        cls,
        inputs: Mapping[str, MixInput],
        names: Sequence[str],
        owners: Indices,
        in_tokens: bool,
        tagged: bool,
    ) -> "Taken":
        """`owners` has the source of each row, as an index of `names`."""
        by_source = np.argsort(owners.astype(np.uint16), kind="stable")
        edges = [0, *accumulate(np.bincount(owners, minlength=len(names)).tolist())]
        taken, parts = [], {}
        for name, (start, stop) in zip(names, pairwise(edges), strict=True):
            if (source := inputs.get(name)) is None:
                continue
            known = in_tokens or source.row_tokens
            tokens = source.sizes(stop - start, in_tokens=True) if known else None
            rows, passes = source.take(stop - start)
            if tagged:
                rows = replace(rows, source=np.full(len(rows), source.number, np.uint16))
            taken.append(rows)
            parts[name] = _Part(by_source[start : start + len(rows)], tokens, passes)
        rows = RowRefs.concat(taken)
        if len(rows) == len(owners):
            return cls(rows[inverse(by_source)], np.arange(len(rows)), Given(parts))
        offsets = np.concatenate([owners[:0], *(part.offsets for part in parts.values())])
        return cls(rows[np.argsort(offsets)], np.sort(offsets), Given(parts))
