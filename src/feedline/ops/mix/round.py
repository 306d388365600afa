"""The rows of one round in their order, and what each source has given at any of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.data.refs import RowRefs
from feedline.data.totals import Total, Totals
from feedline.ops.mix.inputs import MixInput, Passes
from feedline.order.indices import Indices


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
            if rows := int(np.searchsorted(offsets, offset)):
                counted = None if tokens is None else int(tokens[:rows].sum())
                totals[name] = Total(rows, counted, passes.within(rows))
        return totals


class Round(NamedTuple):
    rows: RowRefs
    offsets: Indices
    """Of the rows. A source that a resume has removed or shortened leaves gaps."""
    given: Given

    @classmethod
    def taken(
        cls,
        inputs: Mapping[str, MixInput],
        names: Sequence[str],
        owners: Indices,
        *,
        in_tokens: bool,
        tagged: bool,
    ) -> "Round":
        """`owners` has the source of each row, as an index of `names`."""
        counts = np.bincount(owners, minlength=len(names))
        by_source = np.split(
            np.argsort(owners.astype(np.uint16), kind="stable"), np.cumsum(counts)[:-1]
        )
        taken, parts = [], {}
        numbers = {name: number for number, name in enumerate(inputs)}
        for name, offsets in zip(names, by_source, strict=True):
            if (source := inputs.get(name)) is None:
                continue
            known = in_tokens or source.row_tokens
            tokens = source.sizes(len(offsets), in_tokens=True) if known else None
            rows, passes = source.take(len(offsets))
            if tagged:
                rows = replace(rows, source=np.full(len(rows), numbers[name], np.uint16))
            taken.append(rows)
            parts[name] = _Part(offsets[: len(rows)], tokens, passes)
        offsets = np.concatenate([owners[:0], *(part.offsets for part in parts.values())])
        places = np.argsort(offsets, kind="stable")
        return cls(RowRefs.concat(taken)[places], offsets[places], Given(parts))
