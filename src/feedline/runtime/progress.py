"""Showing on a terminal that long work goes on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def counting(
    title: str, done: int, total: int | None = None, unit: str = "rows"
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar while the context lasts. It gives a function that advances the bar."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda rows: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = (f"{title}: {{task.completed:,.0f}} {unit}", BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        yield partial(progress.advance, progress.add_task(title, total=total, completed=done))
