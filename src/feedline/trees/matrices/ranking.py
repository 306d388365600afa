"""Ranking: keeps every query whole, in one batch on one worker, however its rows came.

XGBoost takes a query that is cut in two for two queries, and says nothing. So rows are sorted by
query, and those of a query that several workers have read go to one of them. Queries keep the
order of their first rows, and rows their order within a query, which decides ties.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data.column import on_device
from feedline.data.origin import FILE_BITS, Origins
from feedline.order.indices import Indices, by_key, is_run
from feedline.tabular.conversion import Category, CellError, Vocabulary, per_row
from feedline.trees import collective
from feedline.trees.matrices.builders import Batch
from feedline.trees.matrices.scratch import ScratchFile

_MOST_BATCHES = 256
"""Rows in random order leave a part for each pair of a batch that came and one that goes."""


class QueryIndex:
    """Numbers a worker's queries from 0, and counts their rows. Ids are compared, never hashed."""

    def __init__(self) -> None:
        self.numbers: dict[Category, int] = {}
        self.places = [np.zeros(0, np.int64)]
        self._sizes = np.zeros(0, np.int64)

    def add(self, ids: pa.DictionaryArray, origins: Origins | None) -> Indices:
        """The number of each row's query. Give `origins` if the stream follows their order."""
        self.places.append(np.zeros(len(ids), np.int64) if origins is None else _places(origins))
        numbers = self.numbers
        found = [numbers.setdefault(each, len(numbers)) for each in ids.dictionary.to_pylist()]
        if len(numbers) > len(self._sizes):
            self._sizes = np.pad(self._sizes, (0, len(numbers)))
        rows = per_row(ids, found, -1)
        np.add.at(self._sizes, rows, 1)
        return rows

    @property
    def sizes(self) -> Indices:
        return self._sizes[: len(self.numbers)]


class _QueryRows(NamedTuple):
    batch: Batch
    places: Indices
    """Orders the rows of a query that several workers have read. It is 0 in other queries."""

    def take(self, rows: Indices) -> "_QueryRows":
        return _QueryRows(self.batch.take(rows), self.places[rows])


class WholeQueries:
    """This worker's batches, each of whole queries. All workers must make theirs together."""

    def __init__(
        self,
        queries: QueryIndex,
        name: str,
        batches: Iterable[Batch],
        rows: int,
        scratch: ScratchFile,
    ) -> None:
        self._scratch, self._rank = scratch, collective.rank()
        self._ids, renumber, sizes, self._owner = _assign(name, queries)
        mine = np.where(self._owner == self._rank, sizes, 0)
        self._batch = (np.cumsum(mine) - mine) // max(rows, int(mine.sum()) // _MOST_BATCHES)
        self._by_batch: dict[int, list[tuple[int, Callable[[], _QueryRows]]]] = defaultdict(list)

        divided = queries.sizes < sizes[renumber]
        places, leaving = np.concatenate(queries.places), []
        for batch in batches:
            here, places = np.split(places, [batch.rows])
            query = renumber[batch.query]
            part = _QueryRows(batch._replace(query=query), here * divided[batch.query])
            self._add(part, self._rank)
            if len(others := np.flatnonzero(self._owner[query] != self._rank)):
                leaving.append(self._keep(part.take(others)))
        # The collective has no message to one worker. In grouped data few queries need one.
        for sender, count in enumerate(collective.gather(len(leaving))):
            for index in range(count):
                sent = leaving[index]() if sender == self._rank else None
                if (received := collective.broadcast(sent, sender)) and sender != self._rank:
                    self._add(received, sender)

    def __len__(self) -> int:
        return len(self._by_batch)

    def __iter__(self) -> Iterator[Batch]:
        for _, parts in sorted(self._by_batch.items()):
            batches, places = zip(
                *(get() for _, get in sorted(parts, key=itemgetter(0))), strict=True
            )
            batch = Batch.concat(batches)
            order = np.lexsort((np.concatenate(places), batch.query))
            yield batch if is_run(order) else batch.take(order)

    def check_weights(self, name: str) -> None:
        for batch in self:
            within = np.flatnonzero(np.diff(batch.query) == 0)
            if (differs := batch.weight[within] != batch.weight[within + 1]).any():
                query = self._ids[batch.query[within[int(differs.argmax())]]]
                raise CellError(
                    name,
                    f"differs within the query {query!r}, but ranking weighs whole queries. "
                    "Give all rows of a query one weight",
                )

    def _add(self, part: _QueryRows, sender: int) -> None:
        """Keep the rows that are this worker's, by the batch that they will leave in."""
        query = part.batch.query
        rows = np.flatnonzero(self._owner[query] == self._rank)
        for target, places in by_key(self._batch[query[rows]]):
            self._by_batch[target].append((sender, self._keep(part.take(rows[places]))))

    def _keep(self, part: _QueryRows) -> Callable[[], _QueryRows]:
        return self._scratch.store(part, in_place=on_device(part.batch.features))


def _places(origins: Origins) -> Indices:
    """Numbers that rise with the file's index in its source, and then with the offset."""
    files, offsets = origins.words.T[:2].astype(np.int64)
    places: Indices = (files % (1 << FILE_BITS) << (63 - FILE_BITS)) + offsets
    return places


def _assign(name: str, queries: QueryIndex) -> tuple[list[Category], Indices, Indices, Indices]:
    """All workers' ids, the place of this worker's among them, and each one's size and owner."""
    shares = collective.gather((list(queries.numbers), queries.sizes))
    numbers: dict[Category, int] = {}
    held = [
        np.array([numbers.setdefault(each, len(numbers)) for each in ids], np.int64)
        for ids, _ in shares
    ]
    Vocabulary().unknown(name, {type(each): each for each in numbers}.values())  # As 7 and "7".
    sizes, holders, owner = (np.zeros(len(numbers), np.int64) for _ in range(3))
    for places, (_, counts) in zip(held, shares, strict=True):
        sizes[places] += counts
        holders[places] += 1
    # The holders of a query take turns, so that shuffled rows end up evenly spread.
    turn = np.arange(len(numbers)) % holders
    for rank, places in enumerate(held):
        owner[places[turn[places] == 0]] = rank
        turn[places] -= 1
    return list(numbers), held[collective.rank()], sizes, owner
