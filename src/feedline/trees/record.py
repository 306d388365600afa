"""What the caller's process keeps of a run: the last checkpoint, and the progress bar."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from feedline.errors import StateError
from feedline.trees.model import Model, read_model, write_model


class Record:
    """`origin` describes the run, so that another run's checkpoint is never taken for its own."""

    def __init__(self, path: Path | None, origin: Mapping[str, str], start: Model | None) -> None:
        self._path, self._origin = path, origin
        self._bar: bars.Progress | None = None
        self.latest = start
        if path is not None and path.exists():
            self.latest, found = read_model("train", path)
            if changed := [key for key in origin if found.get(key) != origin[key]]:
                was = f"{changed[0]} was {found.get(changed[0])} and is {origin[changed[0]]}"
                raise StateError(
                    f"train: {path} is not this run's checkpoint: "
                    f"{was if found else 'it is a saved model'}. Give another path, or pass "
                    "start_from=fl.trees.Model.load(path) to go on from it all the same."
                )

    @contextmanager
    def showing(self, rounds: int, wanted: bool | None) -> Iterator[None]:
        if not (sys.stderr.isatty() if wanted is None else wanted):
            yield
            return
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[scores]}", markup=False),
            console=Console(stderr=True),
        )
        self._bar.add_task("Reading", total=rounds, start=False, scores="")
        with self._bar:
            yield

    def round(self, done: int, scores: Mapping[str, float]) -> None:
        if self._bar is not None:
            text = "  ".join(f"{name} {score:.5g}" for name, score in scores.items())
            (task,) = self._bar.task_ids
            self._bar.start_task(task)
            self._bar.update(task, completed=done, description="Training", scores=text)

    def checkpoint(self, model: Model) -> None:
        self.latest = model
        if self._path is not None:
            write_model("train", self._path, model, self._origin)
