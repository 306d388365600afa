"""`feedline index`: builds the file for `read(index=)` ahead of a job."""

from typing import Annotated

import typer

from feedline.cli.arguments import ReadArguments, option, with_read_arguments
from feedline.cli.output import Output
from feedline.data.transform import ErrorPolicy
from feedline.io.stores.urls import public
from feedline.preview.cells import plural
from feedline.runtime.run import RunOptions
from feedline.sources.index.read import IndexedRead, index_path


@with_read_arguments
def index(
    output: Output,
    arguments: ReadArguments,
    path: Annotated[str, typer.Argument(help="The index file to write, or to check.")],
    update: Annotated[
        bool,
        option(
            "Read all files again, and replace the index. Old rows stay in their parts of a split.",
            "--update",
        ),
    ] = False,
    skip: Annotated[
        bool, option('Leave bad records out. fl.read then needs on_error="skip".', "--skip")
    ] = False,
    workers: Annotated[
        int | None, option("How many workers read the files.", show_default="the CPUs")
    ] = None,
    executor: Annotated[
        str, option("Where the workers run: threads, processes or ray.")
    ] = "threads",
) -> None:
    """Count the rows of a location, and write the file that fl.read takes as index.

    Give it the location and the options that fl.read is going to get.

    An index that is there already is checked against those, and is not built again.
    """
    arguments.tokens.check_use(arguments.format, index=path)
    remedy = 'Pass --skip, and on_error="skip" to read, to leave such records out.'
    read = IndexedRead(
        index_path(path),
        *arguments.located(),
        arguments.config,
        arguments.split,
        arguments.revision,
        arguments.format,
        arguments.columns,
        arguments.options,
        ErrorPolicy("skip" if skip else "raise", remedy=remedy),
    )
    options = RunOptions(executor, workers)
    kept = None if update else read.load(arguments.storage_options)
    found = kept or read.build(options, update=update)
    if kept:
        read.open(kept)
    report = {
        "built": not kept,
        "format": found.kind,
        "files": len(found.files.names),
        "bytes": sum(found.files.sizes),
        "rows": found.rows,
        "bad_records": len(found.counts.bad_row),
    }
    if output.as_json:
        output.json(report)
        return
    sizes = [plural(len(found.files.names), "file"), plural(found.rows, "row")]
    if bad := len(found.counts.bad_row):
        sizes.append(f"{plural(bad, 'bad record')} left out")
    output.line(f"{public(path)}: {', '.join(sizes)}.")
    if kept:
        output.line("It was there already. Pass --update to take in new and changed files.")
