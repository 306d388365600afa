"""Results on standard output, all else on standard error, and no data in charge of the terminal."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console

from feedline.errors import FeedlineError, FeedlineWarning
from feedline.preview.cells import counted as counted
from feedline.preview.cells import escaped as escaped
from feedline.preview.cells import summary
from feedline.preview.table import shown as shown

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
    """The value in strict JSON's terms. What JSON lacks becomes the text that a table shows."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return summary(value)
