"""Results on standard output, all else on standard error, and no data in charge of the terminal."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from feedline.errors import FeedlineError, FeedlineWarning

FOUND_PROBLEMS, COULD_NOT_RUN = 1, 2
_SHOWN_BYTES = 32

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def escaped(text: str) -> str:
    """With what does not print, such as ESC or a change of direction, spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shown(value: object, style: str = "") -> Text:
    return Text(escaped(str(value)), style)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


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


def summary(value: Any) -> str:
    """A cell as text. Arrays and all but a few bytes are described, not spelled out."""
    if isinstance(value, bytes):
        return repr(value) if len(value) <= _SHOWN_BYTES else f"<{len(value):,} bytes>"
    if shape := tuple(getattr(value, "shape", ())):
        return f"<{value.dtype} {' x '.join(map(str, shape))}>"
    return str(value)
