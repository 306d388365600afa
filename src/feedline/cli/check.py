"""`feedline check`: every bad file and line, before a run finds the first."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Annotated, Any

import typer
from rich import progress

from feedline.cli.output import FOUND_PROBLEMS, Output, counted, escaped
from feedline.cli.problems import Findings, Inspection, Problem, open_sound_files
from feedline.cli.reading import Reading, reads
from feedline.pipeline import Pipeline

_THUMBNAIL = 8
"""An image is decoded whole, but need not be kept."""


@reads
def check(
    output: Output,
    reading: Reading,
    images: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Decode this column's images too.")
    ] = None,
    audio: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Decode this column's sounds too.")
    ] = None,
    most: Annotated[int, typer.Option(min=0, help="The bad rows to list for each file.")] = 10_000,
) -> None:
    """Read everything, and list each bad file and line. The status is 1 if there are any."""

    def decoded(pipeline: Pipeline) -> Pipeline:
        for column in images or ():
            pipeline = pipeline.decode_image(column, size=_THUMBNAIL, on_error="skip")
        for column in audio or ():
            pipeline = pipeline.decode_audio(column, on_error="skip")
        return pipeline

    total = Findings(0)
    with _Bar(output) as bar:
        for split in _splits(reading):
            source, refused = open_sound_files(split)
            _add(output, total, refused)
            if source is not None:
                bar.begin(split.split or "", source.stored_bytes)
                with closing(Inspection(source, decoded, most, bar.count).findings()) as findings:
                    _add(output, total, findings)
    problems = len(total.problems) + total.unlisted
    if output.as_json:
        listed = list(map(_as_json, total.problems))
        output.json({"ok": not problems, **vars(total), "problems": listed})
    else:
        verdict = counted(problems, "problem") if problems else "no problems"
        sizes = f"{counted(total.files, 'file')}, {counted(total.rows, 'sound row')}"
        output.line(f"{sizes}, {verdict}.", "red" if problems else "green")
    raise typer.Exit(FOUND_PROBLEMS if problems else 0)


def _splits(reading: Reading) -> list[Reading]:
    """Without a split, all those of one config."""
    if reading.split is not None:
        return [reading]
    configs = reading.splits()
    config = reading.config or next(iter(configs), "")
    return [replace(reading, config=config, split=name) for name in configs.get(config, ())] or [
        reading
    ]


def _add(output: Output, total: Findings, findings: Iterable[Findings]) -> None:
    for found in findings:
        total.files += found.files
        total.rows += found.rows
        total.problems += found.problems
        total.unlisted += found.unlisted
        if output.as_json:
            continue
        for file, place, reason in found.problems:
            output.line(f"{file}, {place}: {reason}" if place else f"{file}: {reason}")
        if found.unlisted:
            output.line(f"... and {found.unlisted:,} more. Raise --most to list them.")


def _as_json(problem: Problem) -> dict[str, Any]:
    unit, _, number = (problem.place or "").partition(" ")
    return problem._asdict() | ({unit: int(number)} if number.isdecimal() else {})


class _Bar(progress.Progress):
    """Shown on a terminal only, and gone at the end."""

    def __init__(self, output: Output) -> None:
        on_results = output.results.is_terminal and not output.as_json
        console = output.results if on_results else output.status
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TextColumn("{task.fields[rows]:,} rows"),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._rows = 0

    def begin(self, name: str, stored_bytes: int) -> None:
        self._rows = 0
        self.add_task(escaped(name), total=stored_bytes, rows=0)

    def count(self, stored_bytes: float, rows: int) -> None:
        self._rows += rows
        self.update(self.task_ids[-1], advance=stored_bytes, rows=self._rows)
