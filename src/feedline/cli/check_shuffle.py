"""`feedline check --shuffle`: counts the classes in a batch, as a share of a perfect shuffle's.

The classes are equal stretches of the data, as if it were sorted, and those of a column if one is
named. Stretches are cut from the sizes of all files, so those that a shuffle never reaches count.
"""

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.table import Table
from rich.text import Text

from feedline.cli.arguments import ReadArguments, is_target, load_target
from feedline.cli.output import Output
from feedline.data.block import Block
from feedline.data.column import cells
from feedline.data.origin import FILE_BITS
from feedline.data.schema import Projection, Schema
from feedline.data.transform import Identity, Outcome, Transform
from feedline.distributed.steps import VALID
from feedline.errors import ArgumentError, DataError
from feedline.io.formats.compression import inflation
from feedline.io.stores.file import for_each, together
from feedline.loader.loader import Loader
from feedline.order.indices import Indices
from feedline.order.spec import DEFAULT_ORDER
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import apply
from feedline.plan.logical import Op
from feedline.plan.passes import order_of
from feedline.plan.read import Read, RowSource, sources_of
from feedline.preview.cells import escaped, plural
from feedline.preview.table import shown
from feedline.shuffle_quality import shuffle_qualities
from feedline.sources.extensions.shards import ShardFiles
from feedline.sources.files import Files, spread
from feedline.sources.media_files.tree import Tree
from feedline.sources.objects.partitioned import Partitioned
from feedline.sources.tables.source import TableFiles

BATCH_SIZE, SECONDS = 256, 20
_GROUP = 10
"""Classes are counted in each batch, and in groups of this many batches together."""
_STRETCHES, _LEAST_STRETCH_ROWS = 1000, 20
_MOST_ROWS = 5_000_000
_ENDLESS_PASSES, _ENDLESS_BATCHES = 4, 100
_WEAK, _GOOD = 0.5, 0.9
_COVERED = 0.9
"""Rows from this share of the stretches are taken to show all classes of a column."""
_SAMPLED_FILES = 4
_DRAWN_BATCHES, _DRAWN_ROWS = 3, 64
_COLOURS = ("red", "green", "yellow", "blue", "magenta", "cyan")


class _Trace(Transform):
    """Replaces each row with its origin and its class, so that no other column is read."""

    name = "check --shuffle"

    def __init__(self, column: str | None) -> None:
        self._column, self.reads = column, frozenset([column] if column else [])

    def identity(self) -> Identity:
        return Identity("trace", {"column": self._column}, None)

    def needs(self, projection: Projection) -> Projection:
        return self.reads

    def schema(self, before: Schema) -> Schema:
        return Schema(("trace",))

    def apply(self, block: Block) -> Outcome:
        trace = np.zeros((len(block), 3), np.int64)
        trace[:, 0], trace[:, 1] = block.origins.places()
        if self._column:
            trace[:, 2] = [hash(repr(cell)) for cell in cells(block.get(self._column))]
        return Outcome(Block({"trace": trace}, block.origins))


class _TracedBatches(NamedTuple):
    """The origins and classes of the rows of consecutive batches."""

    files: Indices
    offsets: Indices
    classes: Indices
    edges: Indices
    """The row at which each batch starts, and then the one at which the last ends."""
    complete: bool
    """Whether these are all the batches that the pipeline has."""


def _take_batches(loader: Loader, seconds: float) -> _TracedBatches:
    op, batches, rows, complete = op_of(loader.pipeline, "check"), [], 0, True
    enough = _ENDLESS_PASSES * _rows(op) if op.properties.endless else math.inf
    deadline = None
    with loader:
        for batch in loader:
            deadline = deadline or time.monotonic() + seconds
            batches.append(batch["trace"][batch.get(VALID, slice(None))].copy())
            rows += len(batches[-1])
            if rows >= enough and len(batches) >= _ENDLESS_BATCHES:
                break
            if len(batches) >= _GROUP and (rows >= _MOST_ROWS or time.monotonic() >= deadline):
                complete = False
                break
    if not rows:
        raise DataError("check --shuffle: the data has no rows.")
    files, offsets, classes = np.concatenate(batches).T
    return _TracedBatches(files, offsets, classes, np.cumsum([0, *map(len, batches)]), complete)


def _rows(op: Op) -> float:
    return sum(source.size(DEFAULT_ORDER).rows for source in _sources(op))


def _sources(op: Op) -> list[RowSource]:
    return list({source.first_file: source for source in sources_of(op)}.values())


class _Placed(NamedTuple):
    """Where rows lie in the data, with all its files laid end to end."""

    names: list[str]
    """The names of the files."""
    files: Indices
    """For each row, an index into `names`."""
    places: NDArray[np.float64]
    """For each row, how far into the data it lies, from 0 to 1."""


def _placed(op: Op, files: Indices, offsets: Indices) -> _Placed:
    names: list[str] = []
    numbers, places, total = np.zeros_like(files), np.zeros(len(files)), 0.0
    for source in _sources(op):
        own = files >> FILE_BITS == source.first_file >> FILE_BITS
        own_names, sizes = _files_of(source)
        # Other sources use a file's number for other things.
        index, within = np.minimum(files[own] - source.first_file, len(sizes) - 1), offsets[own]
        ends = np.ones(len(sizes))
        np.maximum.at(ends, index, within + 1)
        rows = source.size(DEFAULT_ORDER).rows
        rows = ends.sum() if rows == math.inf else max(rows, 1)
        shares = sizes / max(1, int(sizes.sum()))
        ends = np.maximum(ends, _extents(source, shares * rows, np.unique(index)))
        starts = np.cumsum(shares) - shares
        places[own] = total + rows * (starts[index] + shares[index] * within / ends[index])
        numbers[own], total = len(names) + index, total + rows
        names += own_names
    return _Placed(names, numbers, places / total)


def _files_of(source: RowSource) -> tuple[list[str], Indices]:
    """Return the names and the sizes of a source's files."""
    if isinstance(source, Files) and not isinstance(source, Tree):
        return [file.name for file in source.files], source.sizes
    if isinstance(source, Partitioned):
        count = source.fragments(DEFAULT_ORDER)
        return [f"partition {number}" for number in range(count)], np.ones(count, np.int64)
    return [source.describe()], np.ones(1, np.int64)


def _extents(source: RowSource, rows: NDArray[np.float64], seen: Indices) -> NDArray[np.float64]:
    """Estimate the offset at which each file ends, given an estimate of its `rows`."""
    if isinstance(source, TableFiles):
        large = seen[rows[seen] * _STRETCHES > rows.sum()]
        rows[large] = together(lambda file: source.only(file).count(), large.tolist())
    elif isinstance(source, ShardFiles):
        return np.array([s.rows or n for s, n in zip(source.shards, rows, strict=True)], np.float64)
    elif isinstance(source, Files) and not isinstance(source, Tree):
        some = [source.files[index] for index in spread(len(source.files), _SAMPLED_FILES)]
        return source.sizes.astype(np.float64) * float(np.median(for_each(inflation, some)))
    return rows


def _perfect(counts: Indices) -> Callable[[int], float]:
    """Return the classes to expect among so many random rows, if each class has `counts` rows."""
    total, kinds = int(counts.sum()), sorted(Counter(counts.tolist()).items())

    def missed(count: int, rows: int) -> float:
        if count + rows > total:
            return 0
        ways = math.lgamma(total - count + 1) - math.lgamma(total - count - rows + 1)
        return math.exp(ways - math.lgamma(total + 1) + math.lgamma(total - rows + 1))

    return cache(lambda rows: sum(n * (1 - missed(c, rows)) for c, n in kinds))


def _shares(classes: Indices, edges: Indices, perfect: Callable[[int], float]) -> dict[str, Any]:
    """Compare the classes in the first and the later batches with those of a `perfect` shuffle."""

    def share(cuts: Indices) -> float | None:
        if len(cuts) < 2:
            return None
        codes, sizes = np.unique(classes[cuts[0] : cuts[-1]], return_inverse=True)[1], np.diff(cuts)
        found = len(np.unique(np.repeat(np.arange(len(sizes)), sizes) * len(codes) + codes))
        return round(min(1.0, found / max(1.0, float(sum(map(perfect, sizes.tolist()))))), 3)

    first, later = edges[: _GROUP + 1], edges[_GROUP:]
    return {
        "first": {"batch": share(first), "ten_batches": share(first[[0, -1]])},
        "later": {"batch": share(later), "ten_batches": share(later[::_GROUP])},
    }


def _each(shares: Mapping[str, Any]) -> list[float | None]:
    return [share for when in ("first", "later") for share in shares[when].values()]


@dataclass(frozen=True)
class ShuffleCheck:
    """The settings of a check. None leaves one as the user's Loader has it, or at its default."""

    window: str | None
    batch_size: int | None
    seed: int | None
    world_size: int | None
    seconds: float | None

    def run(self, output: Output, arguments: ReadArguments) -> bool:
        """Print the result, and say whether the shuffle is good enough."""
        warnings.filterwarnings("ignore", ".*check --shuffle` measures")
        column, *others = arguments.columns or [None]
        if others:
            raise ArgumentError("With --shuffle, --column names the classes, so give it once.")
        op, settings = self._target(arguments)
        load = partial(Loader, Pipeline(apply(op, _Trace(column))), rank=0, **settings)
        # One rank may never get some parts of the data, so the baseline comes from a whole job.
        alone = settings["world_size"] == 1
        seconds = (SECONDS if self.seconds is None else self.seconds) / (1 if alone else 2)
        seen = _take_batches(load(), seconds)
        pool = seen if alone else _take_batches(load(world_size=1), seconds)
        report, placed = _measured(op, seen, pool, column)
        least = min(filter(None, _each(report["column" if report["covered"] else "origins"])))
        qualities = list(shuffle_qualities(op, order_of(op, settings["lanes"])))
        remedies = [each.remedy for each in qualities if each.remedy]
        remedy = remedies[-1] if remedies else "Shuffle last." if qualities else "Add shuffle()."
        report = {
            "ok": least >= _WEAK,
            **settings,
            **report,
            "shuffles": [f"{each.shuffle.describe()}: {each}" for each in qualities],
            "remedy": remedy if least < _GOOD and (remedies or least < _WEAK) else None,
        }
        if output.as_json:
            output.json(report)
        else:
            _draw(output, placed, seen.edges)
            _print(output, report)
        return least >= _WEAK

    def _target(self, arguments: ReadArguments) -> tuple[Op, dict[str, Any]]:
        settings = {"batch_size": BATCH_SIZE, "seed": 0, "world_size": 1, "lanes": 1}
        found: Pipeline | Loader
        if not is_target(arguments.location):
            window = int(self.window) if self.window and self.window.isdecimal() else self.window
            # Without the other columns, a window would hold more rows than it will in training.
            source = replace(arguments, columns=None).one_split(arguments.splits()).source()
            found = Pipeline(Read(source)).shuffle(window)
        elif self.window is not None:
            raise ArgumentError(
                f"--window is for a location. Set it in the shuffle of {arguments.location}."
            )
        elif isinstance(found := load_target(arguments.location), Loader):
            settings, found = {name: getattr(found, name) for name in settings}, found.pipeline
        op = op_of(found, "check")
        usual = {"batch_size": None} if op.properties.grouped else {}
        given = {"batch_size": self.batch_size, "seed": self.seed, "world_size": self.world_size}
        return op, settings | usual | {k: v for k, v in given.items() if v is not None}


def _measured(
    op: Op, seen: _TracedBatches, pool: _TracedBatches, column: str | None
) -> tuple[dict[str, Any], _Placed]:
    """Report on the batches `seen`. `pool` is the sample from which a perfect shuffle draws."""
    rows, pooled = len(seen.files), len(pool.files)
    both = [seen] if pool is seen else [seen, pool]
    placed = _placed(op, *(np.concatenate([each[n] for each in both]) for n in (0, 1)))
    known = _rows(op) < math.inf
    total = pooled if not known or (pool.complete and not op.properties.endless) else _rows(op)
    count = int(np.clip(total // _LEAST_STRETCH_ROWS, 1, _STRETCHES))
    stretches = np.minimum(placed.places * count, count - 1).astype(np.int64)
    counts = np.bincount(stretches[-pooled:], minlength=count)
    reached = 1.0 if pool.complete else float((counts > 0).mean())
    # A stretch that was not reached is taken to be like the others, and equal ones are the limit.
    usual = 0 if pool.complete else int(np.median(counts[counts > 0]))
    sampled = _perfect(np.where(counts, counts, usual))
    limit = sampled if pool.complete else _perfect(np.full(count, max(total, pooled) // count + 1))

    def perfect(rows: int) -> float:
        return min(sampled(rows), limit(rows))

    report: dict[str, Any] = {
        "rows": rows,
        "batches": len(seen.edges) - 1,
        "complete": seen.complete,
        "size_known": known or pool.complete,
        "origins": {"classes": count, **_shares(stretches[:rows], seen.edges, perfect)},
        "column": None,
        "covered": bool(column) and reached >= _COVERED,
    }
    if column:
        counts = np.unique(pool.classes, return_counts=True)[1]
        if pooled > _STRETCHES and 2 * len(counts) > pooled:
            raise ArgumentError(
                f"--column must hold classes, but {column!r} has {len(counts):,} values in "
                f"{pooled:,} rows. Name another column, or none."
            )
        shares = _shares(seen.classes, seen.edges, _perfect(counts))
        report["column"] = {"name": column, "classes": len(counts), **shares}
    return report, _Placed(placed.names, placed.files[:rows], placed.places[:rows])


def _draw(output: Output, placed: _Placed, edges: Indices) -> None:
    names, letters = placed.names, len(ascii_lowercase)
    if 1 < len(names) <= letters:
        codes, pairs = placed.files, zip(ascii_lowercase, names, strict=False)
        legend = f"its file: {', '.join(f'{letter} {name}' for letter, name in pairs)}"
    else:
        codes = np.minimum(placed.places * letters, letters - 1).astype(np.int64)
        legend = f"its place, from a at the start of {names[0]} to z at the end"
        legend += f" of {names[-1]}" * (len(names) > 1)
    output.line(f"A letter for each row, by {legend}.")
    width = max(8, min(_DRAWN_ROWS, output.results.width - 16))
    for batch in _drawn(len(edges) - 1):
        line = Text(f"batch {batch:<9,}")
        for code in codes[edges[batch] : edges[batch + 1]][:width].tolist():
            line.append(ascii_lowercase[code], _COLOURS[code % len(_COLOURS)])
        output.results.print(line)


def _drawn(batches: int) -> Sequence[int]:
    return sorted({*range(min(batches, _DRAWN_BATCHES)), *spread(batches, _DRAWN_BATCHES + 1)})


def _print(output: Output, report: Mapping[str, Any]) -> None:
    table = Table(title="Share of a perfect shuffle", title_justify="left")
    table.add_column("Classes")
    for heading in (
        "First\nbatches",
        "First ten\ntogether",
        "Later\nbatches",
        "Later tens\ntogether",
    ):
        table.add_column(heading, justify="right")
    for name, shares in _table_rows(report):
        table.add_row(shown(name), *("" if s is None else f"{s:.0%}" for s in _each(shares)))
    output.results.print(table)
    rank = f", on rank 0 of {report['world_size']:,}" * (report["world_size"] > 1)
    extent = "all there are" if report["complete"] else "the start of the data's shuffled order"
    batches = f"{report['batches']:,} batch{'es' * (report['batches'] != 1)}"
    output.line(f"Looked at {plural(report['rows'], 'row')} in {batches}{rank}: {extent}.")
    if not report["size_known"]:
        output.line("The size of the data is unknown, so the true shares may be lower.")
    elif report["column"] and not report["covered"]:
        output.line(
            "Much of the data was not reached, and may hold further classes, so the column's true "
            "shares may be lower. Raise --seconds to see more."
        )
    for line in report["shuffles"]:
        output.line(line)
    verdict = "The shuffle is weak." if not report["ok"] else "The shuffle mixes well."
    if report["ok"] and report["remedy"]:
        verdict = "The shuffle will do, but could mix better."
    output.line(f"{verdict} {report['remedy'] or ''}".rstrip(), "green" if report["ok"] else "red")


def _table_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield f"{report['origins']['classes']:,} stretches of the data", report["origins"]
    if column := report["column"]:
        yield f"{column['classes']:,} in {escaped(column['name'])}", column
