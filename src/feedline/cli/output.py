"""Prints a command's results to standard output, and all else to standard error.

Control characters are escaped, so that no data can steer the terminal.
"""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live

from feedline.errors import FeedlineError, FeedlineWarning
from feedline.preview.cells import plural, summary
from feedline.preview.table import shown

FOUND_PROBLEMS, COULD_NOT_RUN = 1, 2

Json = Annotated[
    bool, typer.Option("--json", help="Print the result, any warnings and any error as JSON.")
]


class Output:
    """A command's two streams. With `as_json`, standard output gets exactly one JSON object."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.results = Console(highlight=False, markup=False, emoji=False)
        self.status = Console(highlight=False, markup=False, emoji=False, stderr=True)
        self._warnings: dict[str, None] = {}

    def line(self, text: object, style: str = "") -> None:
        self.results.print(shown(text, style), soft_wrap=True)

    def verdict(self, extent: str, problems: int) -> None:
        """Print the last line of a check: how much it covered, and how many problems it found."""
        found = plural(problems, "problem") if problems else "no problems"
        self.line(f"{extent}, {found}.", "red" if problems else "green")

    def live(self, progress: object) -> AbstractContextManager[object]:
        """On a terminal, keep showing the text of `progress` until the `with` block ends."""
        if not self.status.is_terminal:
            return nullcontext()
        return Live(console=self.status, transient=True, get_renderable=lambda: shown(progress))

    def json(self, report: Mapping[str, Any]) -> None:
        whole = {**report, "warnings": list(self._warnings)}
        typer.echo(json.dumps(_plain(whole), indent=2, allow_nan=False))

    @contextmanager
    def reporting_errors(self) -> Iterator["Output"]:
        """Show each warning once, and an error of feedline's as its message and a status."""
        with warnings.catch_warnings():
            warnings.simplefilter("always", FeedlineWarning)
            warnings.showwarning = self._warn
            try:
                yield self
            except FeedlineError as error:
                if self.as_json:
                    self.json({"error": str(error)})
                self.status.print(shown(f"error: {error}", "red"), soft_wrap=True)
                raise typer.Exit(COULD_NOT_RUN) from error

    def _warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in self._warnings:
            self._warnings[str(message)] = None
            self.status.print(shown(f"warning: {message}", "yellow"), soft_wrap=True)


def _plain(value: Any) -> Any:
    """Convert a value to strict JSON. What JSON lacks becomes the text that a table shows."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return summary(value)
