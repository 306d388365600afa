"""What each source of a mix has given to a stream. Positions hold it, so it survives a resume."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.data.refs import RowRefs
from feedline.order.indices import Indices


class Total(NamedTuple):
    """What one source has given."""

    rows: int = 0
    tokens: int | None = 0
    """None if they were not counted by a step that all ranks run."""
    passes: int = 0
    """The passes over the source that are complete."""


Totals: TypeAlias = Mapping[str, Total]


def added(first: Totals, second: Totals, times: int = 1) -> dict[str, Total]:
    """`first + times * second`."""
    totals = dict(first)
    for name, (rows, tokens, passes) in second.items():
        own = totals.get(name, Total())
        both = None if tokens is None or own.tokens is None else own.tokens + times * tokens
        totals[name] = Total(own.rows + times * rows, both, own.passes + times * passes)
    return totals


def stored(totals: Totals) -> dict[str, list[int | None]]:
    """The totals as a position holds them.

    Sources without rows are left out, so that adding a source with the weight 0 changes no
    position.
    """
    return {name: list(total) for name, total in sorted(totals.items()) if total.rows}


def has_totals(position: Any) -> bool:
    """Whether a position ends with totals. Those of state format 1 do not."""
    return position is not None and isinstance(position[-1], Mapping)


def restored(totals: Mapping[str, Sequence[Any]]) -> dict[str, Total]:
    return {name: Total(*total) for name, total in totals.items()}


class DocumentTotals(NamedTuple):
    """Gives the totals at any token of some documents that lie end to end."""

    names: Sequence[str]
    sources: NDArray[np.uint16]
    """Each document's source, as an index into `names`."""
    edges: Indices
    """The token at which each document starts, and then the end of the last."""
    earlier: Totals
    """The totals at token 0."""

    def before(self, token: int) -> dict[str, Total]:
        begun = int(np.searchsorted(self.edges[:-1], token))
        sources, lengths = self.sources[:begun], np.diff(np.minimum(self.edges[: begun + 1], token))
        rows, tokens = np.bincount(sources), np.bincount(sources, lengths)
        each = zip(self.names, rows.tolist(), tokens.tolist(), strict=False)
        own = {name: Total(count, int(size)) for name, count, size in each if count}
        return added(self.earlier, own)


class TokenCounter:
    """Keeps the totals for a step that packs the documents of a mix. It does not count passes."""

    def __init__(self, names: Sequence[str], totals: Totals | None) -> None:
        self._names = names
        self.totals = totals
        """None if they are not wanted, or not known."""

    def count(self, rows: RowRefs, edges: Indices, start: int, stop: int) -> DocumentTotals | None:
        """Add the tokens `start:stop` of these documents to the totals."""
        if self.totals is None or rows.source is None:
            self.totals = None
            return None
        documents = DocumentTotals(self._names, rows.source, edges, {})
        documents = documents._replace(earlier=added(self.totals, documents.before(start), -1))
        self.totals = documents.before(stop)
        return documents


def with_passes(totals: Totals, others: Totals) -> Totals:
    """The rows and tokens of `totals`, with the passes of `others`."""
    names = {**others, **totals}
    return {n: totals.get(n, Total())._replace(passes=others.get(n, Total()).passes) for n in names}
