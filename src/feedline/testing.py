"""A check that a pipeline keeps feedline's promises, for the tests of an extension or a job."""

import json
import pickle
import random
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, cast

import numpy as np
import pyarrow as pa

from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline, op_of
from feedline.runtime.prefetch import TaskSizes
from feedline.runtime.run import Run

__all__ = ["check_contract"]

TINY = TaskSizes(task_rows=3, chunk_bytes=97, first_chunk_bytes=13)
LARGE = TaskSizes(first_task_rows=150, first_chunk_bytes=1 << 20)
_ENDLESS_ROWS = 100


def check_contract(
    pipeline: Pipeline,
    expected: Iterable[Mapping[str, Any]] | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    processes: bool = False,
    resumes: int = 12,
) -> None:
    """Check that a pipeline gives one stream on any workers and ranks, and resumes exactly.

    The pipeline must give the same rows in the same order whatever the number of workers, the size
    of blocks and the memory budget, and after it has been pickled. Each step must hold the same
    rows on 2, 3 and 7 ranks. A resume and a seek must go on with the next row, also on another
    number of ranks. Rows are compared exactly, with their types.

    The pipeline is read some dozens of times, so give it a few hundred rows at most. No other
    loader should run meanwhile, since it would get the check's small blocks too.

    Args:
        pipeline: The pipeline to check. It must have at least one row.
        expected: The rows that it should give, in any order. With None, the pipeline is only
            compared with itself.
        limit: How many rows to check. None stands for all rows of a pipeline that ends, and for 100
            rows of an endless one.
        seed: The seed of the loaders that read the pipeline.
        processes: Also run the pipeline with `executor="processes"`.
        resumes: About how many positions to resume from.

    Raises:
        AssertionError: The pipeline breaks a promise. The message names the first one.

    Example:
        >>> import feedline as fl
        >>> from feedline.testing import check_contract
        >>> rows = [{"n": n} for n in range(20)]
        >>> check_contract(fl.source(rows).shuffle(), rows)
    """
    if limit is None and op_of(pipeline, "check_contract").properties.endless:
        limit = _ENDLESS_ROWS
    epochs = stream(pipeline, limit, seed)
    if not epochs[0]:
        raise AssertionError("The pipeline has no rows to check.")
    if expected is not None:
        _same(
            sorted(epochs[0]), sorted(map(plain, expected)), "The rows, sorted, are not `expected`"
        )
    _check_one_stream(pipeline, epochs[0], limit, seed, processes)
    for world_size, batch_size in ((2, 1), (3, 2), (7, 3)):
        check_ranks(pipeline, epochs[0], world_size, batch_size, limit, seed)
    _check_resume(pipeline, epochs, limit, seed, resumes)


@contextmanager
def cut_by(sizes: TaskSizes) -> Iterator[None]:
    """Give the runs that start within this context blocks and tasks of these sizes."""
    usual, Run.sizes = Run.sizes, sizes
    try:
        yield
    finally:
        Run.sizes = usual


def random_cut(seed: int) -> TaskSizes:
    draw = random.Random(seed).randint
    return TaskSizes(
        task_rows=draw(2, 40),
        first_task_rows=draw(1, 9),
        chunk_bytes=draw(100, 3000),
        first_chunk_bytes=draw(1, 700),
    )


def plain(value: Any) -> Any:
    """A value in a form that `==` compares exactly: types, NaN and the order of keys included."""
    if isinstance(value, dict) and value.get("valid") is False:
        return "masked"  # What fills its slot depends on the batch around it.
    if isinstance(value, dict):
        return repr({name: plain(cell) for name, cell in value.items()})
    if isinstance(value, pa.Array):
        return (str(value.type), repr(value.to_pylist()))
    if isinstance(value, list) and any(map(_is_array, value)):
        return list(map(plain, value))
    if isinstance(value, np.ndarray):
        return (str(value.dtype), value.shape, value.tobytes())
    if _is_array(value):  # The text of a tensor or an image leaves out most of its values.
        values = repr(value.tolist()) if hasattr(value, "tolist") else plain(np.asarray(value))
        return repr(getattr(value, "dtype", None) or type(value)), values
    return repr(value)


def loader(pipeline: Pipeline, batch_size: int | None, **options: Any) -> Loader:
    """A loader whose batches are lists of comparable rows."""
    options.setdefault("workers", 0)
    return Loader(pipeline, batch_size, collate=lambda rows: list(map(plain, rows)), **options)


def joined(batches: Iterable[list[Any]]) -> list[Any]:
    return [row for batch in batches for row in batch]


def stream(pipeline: Pipeline, limit: int | None = None, seed: int = 0) -> list[list[str]]:
    """The first epoch, and the second. An endless stream gives its first `limit` rows instead."""
    one = loader(pipeline, 1, seed=seed)
    return [joined(islice(one, limit)) for _ in range(1 if limit else 2)]


def check_ranks(
    pipeline: Pipeline,
    rows: list[str],
    world_size: int,
    batch_size: int,
    limit: int | None = None,
    seed: int = 0,
    state: Mapping[str, Any] | None = None,
) -> Mapping[str, Any]:
    """Check that each step is the next rows of `rows`, each on one rank. Returns the last state."""
    size = world_size * batch_size
    job = f"On {world_size} ranks after a resume" if state else f"On {world_size} ranks"
    steps = -(-len(rows) // size) if limit is None else len(rows) // size
    runs = []
    for rank in range(world_size):
        ranks: dict[str, Any] = {"rank": rank, "world_size": world_size, "last": "pad"}
        each = Loader(pipeline, batch_size, seed=seed, collate=list, workers=0, **ranks)
        if state is not None:
            each.load_state_dict(_stored(state))
        with cut_by((Run.sizes, TINY, LARGE)[rank % 3]):
            taken = islice(each, None if limit is None else steps)
            runs.append([(batch, each.state_dict()) for batch in taken])
    _same(
        [len(run) for run in runs], [steps] * world_size, f"{job}, the numbers of steps are wrong"
    )

    flagged = any(row == "masked" or "'valid': 'True'" in row for row in rows)
    for step, shares in enumerate(zip(*runs, strict=True)):
        found = [(len(batch), now) for batch, now in shares]
        alike = [(batch_size, shares[0][1])] * world_size
        _same(found, alike, f"{job}, the batch sizes or states differ in step {step}")
        seen = [row for batch, _ in shares for row in batch if row.pop("valid")]
        wanted = rows[step * size : (step + 1) * size]
        if flagged:
            wanted = [row for row in wanted if row != "masked"]
            seen = [row | {"valid": True} for row in seen]
        _same(sorted(map(plain, seen)), sorted(wanted), f"{job}, step {step} has other rows")
    return each.state_dict()


def _check_one_stream(
    pipeline: Pipeline, rows: list[str], limit: int | None, seed: int, processes: bool
) -> None:
    def check(when: str, batch_size: int, source: Pipeline = pipeline, **options: Any) -> None:
        with loader(source, batch_size, seed=seed, **options) as each:
            found = joined(islice(each, limit and -(-limit // batch_size)))[:limit]
        _same(found, rows, f"{when}, the stream is another")

    with cut_by(TINY):
        check("With three workers and tiny blocks that spill", 3, workers=3, memory=1000)
    with cut_by(random_cut(len(rows))):
        check("With blocks of other sizes", 2)
    with cut_by(LARGE):
        check("After pickling", 64, pickle.loads(pickle.dumps(pipeline)), workers=1)
    if processes:
        check("With worker processes", 5, workers=2, executor="processes")
    with closing(cast(Generator[Any, None, None], pipeline.rows(seed))) as direct:
        _same(list(map(plain, islice(direct, limit))), rows, "From rows(), the stream is another")
    if limit is None:
        _same([pipeline.count(seed)], [len(rows)], "count() is wrong")


def _check_resume(
    pipeline: Pipeline, epochs: list[list[str]], limit: int | None, seed: int, resumes: int
) -> None:
    rows, first = epochs[0], loader(pipeline, 1, seed=seed)
    states = [first.state_dict(), *(first.state_dict() for _ in islice(first, limit))]
    _same([set(state) for state in states], [set(states[0])] * len(states), "States differ in keys")
    others = [
        value for state in states for value in state.values() if type(value) not in (str, int)
    ]
    _same(others, [], "A state holds more than strings and integers")

    every = max(1, len(rows) // resumes)
    for done in sorted({*range(0, len(rows), every), len(rows) - 1}):
        resumed, after = loader(pipeline, 1, seed=seed), f"After a resume at row {done}"
        resumed.load_state_dict(_stored(states[done]))
        _same(joined(islice(resumed, limit and limit - done)), rows[done:], f"{after}, rows differ")
        _same([resumed.state_dict()], [states[-1]], f"{after}, the last state differs")
        sought, after = loader(pipeline, 1, seed=seed), f"After a seek to row {done}"
        sought.seek(done)
        _same(sought.peek(), [rows[done]], f"{after}, the row is another")
        if done:
            _same([sought.state_dict()], [states[done]], f"{after}, the state is another")
    middle = len(rows) // 2
    check_ranks(pipeline, rows[middle:], 3, 2, limit, seed, states[middle])

    if limit is None:
        resumed = loader(pipeline, 4, seed=seed)
        resumed.load_state_dict(states[-1])
        _same(joined(resumed), epochs[1], "After a resume, the second epoch is another")
        jumped = loader(pipeline, 4, seed=seed)
        jumped.set_epoch(1)
        _same(joined(jumped), epochs[1], "After set_epoch, the second epoch is another")


def _is_array(value: object) -> bool:
    is_like_one = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    return is_like_one and not isinstance(value, np.generic)


def _stored(state: Mapping[str, Any]) -> Any:
    return json.loads(json.dumps(state))


def _same(found: Sequence[Any], wanted: Sequence[Any], problem: str) -> None:
    for at, (one, other) in enumerate(zip(found, wanted, strict=False)):
        if one != other:
            raise AssertionError(f"{problem}: item {at} is {one!s:.500}, and not {other!s:.500}.")
    if len(found) != len(wanted):
        raise AssertionError(f"{problem}: there are {len(found)}, and not {len(wanted)}.")
