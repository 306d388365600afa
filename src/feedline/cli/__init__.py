"""The `feedline` command: `peek`, `check`, `index` and `bench`."""

from typing import Annotated

import typer

import feedline
from feedline.cli.bench import bench
from feedline.cli.check import check
from feedline.cli.index import index
from feedline.cli.peek import peek

# Locals may hold credentials, so a traceback must not show them.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (peek, check, index, bench):
    app.command(no_args_is_help=True)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"feedline {feedline.__version__}")
        raise typer.Exit


@app.callback()
def _feedline(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Look at data, find its bad records, count its tokens, index it, and time a pipeline.

    Results go to standard output, and warnings and errors go to standard error.

    The exit status is 0 on success, 1 if check found problems, and 2 if the command could not run.
    """


def main() -> None:
    app(prog_name="feedline")
