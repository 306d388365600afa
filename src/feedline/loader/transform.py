"""`Loader(transform=)`: the user's function on each collated batch, with the step's own generator.

A task that makes batches does not know which steps they are, since it may be cut up and run again.
So steps are numbered as they come back in order, and go to the workers a second time.
"""

import inspect
import time
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.data import column
from feedline.data.origin import Origins
from feedline.distributed.steps import VALID, Step, Steps
from feedline.errors import ArgumentError, DataError, FeedlineError
from feedline.media.seeding import seeded
from feedline.order.hashing import derive
from feedline.runtime.pools import OrderedMap, Task
from feedline.runtime.prefetch import InFlight
from feedline.runtime.run import Run
from feedline.runtime.task import UserCall, watched

BatchFunction: TypeAlias = Callable[[Any, np.random.Generator], Any]

TRANSFORM = "transform"
"""Its name in the stats, and the series of its random numbers."""


class Collated(NamedTuple):
    """A batch that has yet to be transformed."""

    batch: Any
    origins: Origins


def check_transform(function: Any) -> None:
    if not callable(function):
        raise ArgumentError(f"transform must be a function, but it is {function!r:.60}.")
    try:
        inspect.signature(function).bind("batch", "rng")
    except TypeError as error:
        raise ArgumentError(
            f"transform is called as transform(batch, rng), but it does not take those ({error}). "
            "Pass lambda batch, rng: ..."
        ) from error
    except ValueError:  # A built-in that states no signature.
        pass


@dataclass(frozen=True)
class BatchTransform:
    """Runs the function on the batches of one pass on one rank."""

    function: BatchFunction
    send: Callable[[Any], Any]
    """Starts a batch on its way to the device."""
    run: Run
    key: int
    flagged: bool
    """Whether the loader adds `valid`."""

    def steps(self, made: Iterator[Steps], row: int) -> Iterator[Steps]:
        """`row` is the number of rows in the pass before the first step, on all ranks together.

        That names a step under any batch size and world size, as a count of steps would not.
        """
        run = self.run
        exempt = 1 if run.options.memory else run.workers.count
        limit = InFlight(run.workers.count + 1, run.budget.limits.tasks / 8, exempt)
        tasks = self._tasks(made, row)
        mapped = OrderedMap(run.submit, tasks, lambda count, size: limit.admits(count + 1, size))
        with closing(mapped):
            yield from mapped

    def _tasks(self, made: Iterator[Steps], row: int) -> Iterator[Task[Steps]]:
        for result in made:
            steps, nbytes = result.steps[::-1], result.nbytes / max(1, len(result.steps))
            del result  # A batch must be freed once its step has been taken.
            while steps:
                seed, row = derive(self.key, row), row + steps[-1].rows
                yield Task(partial(self._work, steps.pop(), seed), nbytes)

    def _work(self, step: Step, seed: int) -> Steps:
        if not isinstance(step.batch, Collated):  # It has failed, and carries its error.
            return Steps([step], 0)
        (batch, origins), start = step.batch, time.perf_counter()
        try:
            batch = self._transformed(batch, origins, seed)
            step.batch = self.send(batch)
        except FeedlineError as error:
            step.batch, step.error = None, error
        nbytes = column.nbytes([dict(batch) if isinstance(batch, UserDict) else batch])
        self.run.metrics.meter(TRANSFORM, len(origins), nbytes, time.perf_counter() - start)
        return Steps([step], nbytes)

    def _transformed(self, batch: Any, origins: Origins, seed: int) -> Any:
        valid = batch.get(VALID) if self.flagged and isinstance(batch, Mapping) else None
        rng = np.random.Generator(np.random.PCG64(seed))
        try:
            with watched(UserCall(TRANSFORM, origins.place, len(origins))), seeded(seed):
                batch = self.function(batch, rng)
        except Exception as error:
            (place,) = self.run.metrics.origins.places([origins.place(0)])
            raise DataError(
                f"transform failed on the batch that starts with {place}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if batch is None:
            raise DataError("transform must return the batch, but it returned None.")
        # Without it, a trainer would learn from filler rows as from any other.
        if valid is not None and isinstance(batch, MutableMapping) and VALID not in batch:
            lengths = {each.shape[0] for each in batch.values() if getattr(each, "shape", ())}
            if lengths and len(valid) not in lengths:
                raise DataError(
                    f"transform got {len(valid)} rows and returned {min(lengths)}, so the column "
                    f"{VALID!r} cannot be put back. Return that column too."
                )
            batch[VALID] = valid
        return batch
