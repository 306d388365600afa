"""`feedline bench`: how fast a pipeline delivers, and what holds it back."""

import math
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Annotated, Any

import typer
from rich.filesize import decimal as in_units
from rich.live import Live

from feedline.cli.arguments import load_target, option
from feedline.cli.job import Usage, job_report
from feedline.cli.output import Json, Output, counted, shown
from feedline.errors import ArgumentError, listed
from feedline.loader.loader import Loader
from feedline.pipeline import op_of

_BATCH_SIZE = 32
_setting = partial(option, rich_help_panel="The loader for a Pipeline")


def bench(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:NAME",
            help="A Pipeline, a Loader, or a function without arguments that returns either, as "
            "package.module:name or path/to/file.py:name. The module is imported, so keep its "
            'training loop under if __name__ == "__main__".',
        ),
    ],
    seconds: Annotated[
        float, option("Stop after this many seconds, counted from the first batch.", min=0)
    ] = 10,
    steps: Annotated[int | None, option("Stop after this many batches.", min=1)] = None,
    step_seconds: Annotated[
        float,
        option("Pause this long after each batch, to see whether a trainer would wait.", min=0),
    ] = 0,
    batch_size: Annotated[
        int | None, _setting("The number of rows in a batch.", show_default=str(_BATCH_SIZE))
    ] = None,
    workers: Annotated[
        int | None,
        _setting(
            "How many workers run the steps. With --world-size, give the CPUs of one rank.",
            show_default="the CPUs",
        ),
    ] = None,
    executor: Annotated[
        str | None,
        _setting("Where the steps run: threads, processes or ray.", show_default="threads"),
    ] = None,
    memory: Annotated[
        str | None, _setting("The budget for all of the loader's buffers, such as 512MB.")
    ] = None,
    world_size: Annotated[
        int | None,
        _setting(
            "Do the work of one rank in a job of this many ranks. Then also print what the rank "
            "read and used, the rate of the whole job, and what would divide the work."
        ),
    ] = None,
    rank: Annotated[
        int | None, _setting("With --world-size, the rank whose work to do.", show_default="0")
    ] = None,
    lanes: Annotated[
        int | None,
        _setting("The number of lanes that divide the shared work among ranks.", show_default="1"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Time a pipeline, and find its bottleneck.

    It takes batches until the time is up, the epoch ends or you press Ctrl-C.

    Then it prints the rate, counted from the first batch, and the table of loader.stats().
    """
    settings = {
        "batch_size": batch_size,
        "workers": workers,
        "executor": executor,
        "memory": memory,
        "world_size": world_size,
        "rank": rank,
        "lanes": lanes,
    }
    with (
        Output(as_json).reporting_errors() as output,
        Usage.measured() as usage,
        _loader(target, settings) as loader,
    ):
        throughput = _Throughput()
        live = Live(console=output.status, transient=True, get_renderable=lambda: shown(throughput))
        with live if output.status.is_terminal else nullcontext(), suppress(KeyboardInterrupt):
            for batch in islice(loader, steps):
                throughput.count(batch)
                if throughput.seconds >= seconds:
                    break
                if step_seconds:
                    time.sleep(step_seconds)
        figures, stats = throughput.figures(), loader.stats()
        job = job_report(loader, stats, usage, figures["steps_per_second"])
        if as_json:
            output.json({**figures, **job._asdict(), "stats": stats.as_dict()})
            return
        output.line(throughput, "bold")
        for line in str(stats).splitlines():
            output.line(line)
        for line in job.lines() if job.world_size > 1 else ():
            output.line(line)


def _loader(target: str, settings: Mapping[str, Any]) -> Loader:
    found = load_target(target)
    given = {name: value for name, value in settings.items() if value is not None}
    if not isinstance(found, Loader):
        if "rank" in given and "world_size" not in given:
            raise ArgumentError("--rank needs --world-size.")
        if "world_size" in given:
            given.setdefault("rank", 0)
        usual = None if op_of(found, "bench").properties.grouped else _BATCH_SIZE
        return Loader(found, **{"batch_size": usual, **given})
    if given:
        raise ArgumentError(
            f"{target} is a Loader, which has its own {listed(given)}. Set it there."
        )
    return found


class _Throughput:
    """Rates count from the first batch, so that starting up does not lower them."""

    def __init__(self) -> None:
        self._start = self._first = self._last = time.perf_counter()
        self._steps = self._rows = self._bytes = 0

    @property
    def seconds(self) -> float:
        return self._last - self._first

    def count(self, batch: Any) -> None:
        self._last = time.perf_counter()
        self._steps += 1
        if self._steps == 1:
            self._first = self._last
        elif isinstance(batch, Mapping):
            self._rows += len(next(iter(batch.values()), ()))
            self._bytes += sum(getattr(column, "nbytes", 0) for column in batch.values())

    def figures(self) -> dict[str, float]:
        seconds = self.seconds or math.inf
        return {
            "steps": self._steps,
            "first_batch_seconds": self._first - self._start,
            "seconds": self.seconds,
            "steps_per_second": max(0, self._steps - 1) / seconds,
            "rows_per_second": self._rows / seconds,
            "array_bytes_per_second": self._bytes / seconds,
        }

    def __str__(self) -> str:
        if not self._steps:
            return "No batch yet."
        now = self.figures()
        rates = [f"{now['steps_per_second']:,.1f} steps/s"]
        if self._rows:
            rates.append(f"{now['rows_per_second']:,.0f} rows/s")
        if self._bytes:
            rates.append(f"{in_units(int(now['array_bytes_per_second']))}/s of arrays")
        first = f"The first batch took {now['first_batch_seconds']:.2f} s."
        return (
            f"{counted(self._steps, 'step')} in {self.seconds:.1f} s: {', '.join(rates)}. {first}"
        )
