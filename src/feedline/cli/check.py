"""`feedline check`: its flags, and the check of a location, which lists every bad file and line."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from threading import Event
from typing import Annotated, Any, NamedTuple

import typer
from rich import progress

from feedline import scan
from feedline.cli.arguments import ReadArguments, is_target, option, with_read_arguments
from feedline.cli.check_pipeline import PipelineCheck
from feedline.cli.check_shuffle import BATCH_SIZE, SECONDS, ShuffleCheck
from feedline.cli.output import FOUND_PROBLEMS, Output
from feedline.cli.token_columns import token_lists
from feedline.cli.token_counts import TokenCounts, print_counts
from feedline.data.transform import ErrorPolicy, RowError
from feedline.errors import ArgumentError, DataError
from feedline.ext.registry import reader_of
from feedline.io.stores.file import File, for_each
from feedline.io.stores.patterns import Listing
from feedline.io.stores.urls import public
from feedline.order.spec import DEFAULT_ORDER
from feedline.pipeline import Pipeline, op_of
from feedline.plan.read import Read
from feedline.preview.cells import escaped, plural
from feedline.runtime.metrics import Metrics
from feedline.runtime.pools import io_map
from feedline.runtime.run import RunOptions
from feedline.sources.discovery.data_files import choose_files
from feedline.sources.files import Files
from feedline.sources.media_files.metadata import METADATA
from feedline.sources.read import open_files
from feedline.sources.streamed.source import StreamedFiles
from feedline.sources.tables.source import TableFiles
from feedline.sources.tokens.options import TOKENS
from feedline.sources.tokens.windows import TokenWindows

_THUMBNAIL = 8
"""Images and frames are decoded whole, but are shrunk to this side since they are not kept."""
_MOST_FRAMES = 5_000_000
_REMOTE_FILES_AT_ONCE = 8
_media = partial(option, rich_help_panel="Media in a location", metavar="COLUMN")
_mixing = partial(option, rich_help_panel="How well it is shuffled")
_running = partial(option, rich_help_panel="For a pipeline, or with --shuffle")


class _Problem(NamedTuple):
    file: str
    place: str | None
    """Such as "line 7". None if the file as a whole is bad, or cannot be read to its end."""
    reason: str


class _Media(NamedTuple):
    """The columns of media that are to be decoded, and the folder of their relative paths."""

    images: list[str] | None
    audio: list[str] | None
    video: list[str] | None
    folder: str | None

    def decoded(self, pipeline: Pipeline) -> Pipeline:
        options: dict[str, Any] = {"on_error": "skip", "folder": self.folder}
        for column in self.images or ():
            pipeline = pipeline.decode_image(column, size=_THUMBNAIL, **options)
        for column in self.audio or ():  # Its file stays, since it may be a video's too.
            pipeline = pipeline.decode_audio(column, into=f"{column} sound", **options)
        for column in self.video or ():
            pipeline = pipeline.decode_video(
                column, size=_THUMBNAIL, max_frames=_MOST_FRAMES, **options
            )
        return pipeline


@dataclass
class _CheckResult:
    """What was found in one file, or in several together."""

    files: int
    rows: int = 0
    """The rows without a problem."""
    problems: list[_Problem] = field(default_factory=list)
    unlisted: int = 0
    tokens: TokenCounts = field(default_factory=TokenCounts)


@with_read_arguments
def check(
    output: Output,
    arguments: ReadArguments,
    images: Annotated[
        list[str] | None,
        _media(
            "Also fetch and decode the images that this column holds or names. For a tree of "
            "media, the column is path. May be repeated."
        ),
    ] = None,
    audio: Annotated[
        list[str] | None, _media("Also fetch and decode this column's sounds. May be repeated.")
    ] = None,
    video: Annotated[
        list[str] | None,
        _media("Also fetch this column's videos, and decode each to its end. May be repeated."),
    ] = None,
    folder: Annotated[
        str | None,
        _media("The folder at which relative paths in those columns start.", metavar="PATH"),
    ] = None,
    most: Annotated[
        int, option("The most bad rows to list for each file. The rest are counted.", min=0)
    ] = 10_000,
    shuffle: Annotated[
        bool,
        _mixing(
            "Measure the shuffle instead: count the classes in each batch, as a share of a perfect "
            "shuffle's. The classes are equal stretches of the data, and also the values of "
            "--column if you name one. A share under 50% is a problem.",
            "--shuffle",
        ),
    ] = False,
    window: Annotated[
        str | None,
        _mixing("The window to shuffle a location with: a number of rows, or a size such as 20GB."),
    ] = None,
    world_size: Annotated[
        int | None,
        _mixing("Measure the batches of rank 0 among this many ranks.", min=1, show_default="1"),
    ] = None,
    batch_size: Annotated[
        int | None,
        _running(
            "The number of rows in a batch. Counts of padding then include what fills each batch "
            f"up to its longest row. With --shuffle, the default is {BATCH_SIZE}.",
            min=1,
        ),
    ] = None,
    seed: Annotated[
        int | None,
        _running("The seed of the run, in place of a Loader's own.", min=0, show_default="0"),
    ] = None,
    seconds: Annotated[
        float | None,
        _running(f"Stop after this many seconds. With --shuffle, the default is {SECONDS}.", min=0),
    ] = None,
    rows: Annotated[
        int | None,
        option(
            "Stop a pipeline after this many rows, or batches if it ends in batch_by_length. An "
            "endless pipeline needs this or --seconds.",
            "--rows",
            "-n",
            min=1,
        ),
    ] = None,
) -> None:
    """Find every bad file and line before a run does. The exit status is 1 if there are problems.

    Given a location, it reads every row as fl.read would, and goes on past bad rows and bad files.

    Given MODULE:NAME, it runs one epoch of that pipeline, and counts its rows, tokens and lengths.

    With --shuffle, it measures how well either is shuffled, and names what would mix better.
    """
    measure = ShuffleCheck(window, batch_size, seed, world_size, seconds)
    media = _Media(images, audio, video, folder)
    if shuffle and any(media):
        raise ArgumentError("--shuffle decodes nothing. Leave out --images, --audio and --video.")
    if shuffle:
        _refuse("is not for --shuffle. Limit that with --seconds", rows=rows)
        ok = measure.run(output, arguments)
    elif is_target(arguments.location):
        _refuse("is for --shuffle. Add that", window=window, world_size=world_size)
        _refuse("is for a location. Decode in the pipeline", **media._asdict())
        ok = PipelineCheck(rows, seconds, batch_size, seed).run(output, arguments.location)
    else:
        _refuse("is for --shuffle. Add that", **vars(measure))
        _refuse("is for a pipeline. A location is read whole", rows=rows)
        ok = _check_location(output, arguments, media.decoded, most)
    raise typer.Exit(0 if ok else FOUND_PROBLEMS)


def _refuse(why: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ArgumentError(f"--{name.replace('_', '-')} {why}.")


def _check_location(
    output: Output, arguments: ReadArguments, decoded: Callable[[Pipeline], Pipeline], most: int
) -> bool:
    total = _CheckResult(0)
    with _ProgressBar(output) as bar:
        for split in _splits(arguments):
            source, unreadable = _open_readable_files(split)
            _add(output, total, unreadable)
            if source is not None:
                bar.begin(split.split or "", source.stored_bytes)
                with closing(_Checker(source, decoded, most, bar.count).results()) as results:
                    _add(output, total, results)
    problems, tokens = len(total.problems) + total.unlisted, total.tokens.report()
    if output.as_json:
        listed = list(map(_as_json, total.problems))
        output.json({"ok": not problems, **vars(total), "problems": listed, "tokens": tokens})
    else:
        print_counts(output, tokens)
        sizes = f"{plural(total.files, 'file')}, {plural(total.rows, 'sound row')}"
        output.verdict(sizes, problems)
    return not problems


def _splits(arguments: ReadArguments) -> list[ReadArguments]:
    """List the splits to check: the one that was asked for, or else all those of one config."""
    if arguments.split is not None:
        return [arguments]
    configs = arguments.splits()
    config = arguments.config or next(iter(configs), "")
    splits = [replace(arguments, config=config, split=name) for name in configs.get(config, ())]
    return splits or [arguments]


def _add(output: Output, total: _CheckResult, results: Iterable[_CheckResult]) -> None:
    """Add results to the total, and print their problems as they come."""
    for found in results:
        total.files += found.files
        total.rows += found.rows
        total.problems += found.problems
        total.unlisted += found.unlisted
        total.tokens.merge(found.tokens)
        if output.as_json:
            continue
        for file, place, reason in found.problems:
            output.line(f"{file}, {place}: {reason}" if place else f"{file}: {reason}")
        if found.unlisted:
            output.line(f"... and {found.unlisted:,} more. Raise --most to list them.")


def _as_json(problem: _Problem) -> dict[str, Any]:
    unit, _, number = (problem.place or "").partition(" ")
    return problem._asdict() | ({unit: int(number)} if number.isdecimal() else {})


class _ProgressBar(progress.Progress):
    """A bar that shows only on a terminal, and is gone at the end."""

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


def _open_readable_files(arguments: ReadArguments) -> tuple[Files | None, list[_CheckResult]]:
    """Open the source as `read` would, without the files that make that fail. Return those too."""
    if arguments.format == TOKENS:
        return _open_readable_tokens(arguments)
    if arguments.format == METADATA:  # It needs the listing of its media too.
        return arguments.source(ErrorPolicy("skip")), []
    try:
        located = arguments.call(ErrorPolicy("skip")).extension_or_files()
    except DataError as error:
        if reader_of(arguments.format) is None:
            raise
        return None, [_CheckResult(1, problems=[_whole_file(public(arguments.location), error)])]
    if isinstance(located, Files):
        return located, []
    listings, kind = choose_files(located, arguments.format)

    def opened(listings: Sequence[Listing]) -> Files:
        named = [found._replace(how="file") for found in listings]
        skipping = ErrorPolicy("skip")
        return open_files(named, kind, arguments.columns, arguments.options, skipping, None)

    def open_problem(file: File) -> _Problem | None:
        try:
            opened([Listing([file], file.path.rpartition("/")[0], "file")])
        except DataError as error:
            return _whole_file(file.path, error)
        except ArgumentError:  # Such as a column that other files have.
            pass
        return None

    try:
        return opened(listings), []
    except DataError:
        problems = for_each(open_problem, [file for found in listings for file in found.files])
    bad = {problem.file: problem for problem in problems if problem}
    rest = [
        found._replace(files=[f for f in found.files if f.path not in bad]) for found in listings
    ]
    results = [_CheckResult(1, problems=[problem]) for problem in bad.values()]
    return opened(rest) if any(found.files for found in rest) else None, results


def _open_readable_tokens(arguments: ReadArguments) -> tuple[Files | None, list[_CheckResult]]:
    errors: dict[str, DataError] = {}

    def opened(how: ReadArguments, *paths: str) -> Files | None:
        try:
            return how.token_source(lambda file, error: errors.update({file.path: error}), paths)
        except DataError as error:
            if len(paths) == 1:
                errors[paths[0]] = error
            elif error not in errors.values():
                raise
            return None

    try:
        source = opened(arguments)
    except DataError:  # Documents are sampled as they are opened. Windows are not.
        windows = replace(arguments, tokens=replace(arguments.tokens, length=1), columns=None)
        found = opened(windows)
        paths = [] if found is None else [file.path for file in found.files]
        sound = [path for path in paths if opened(arguments, path) is not None]
        source = opened(arguments, *sound) if sound else None
    problems = (_whole_file(path, errors[path]) for path in sorted(errors))
    return source, [_CheckResult(1, problems=[problem]) for problem in problems]


@dataclass(frozen=True)
class _Checker:
    source: Files
    decoded: Callable[[Pipeline], Pipeline]
    """Adds the steps that decode media."""
    most_listed: int
    advance: Callable[[float, int], None]
    """It is called with the further stored bytes and rows that have been read."""

    def results(self) -> Generator[_CheckResult, None, None]:
        """Yield the result of each file, in order. Closing the iterator ends the work."""
        source, stopping = self.source, Event()
        if not isinstance(source, StreamedFiles | TableFiles | TokenWindows):
            yield self._check(source, source.files, stopping)
            return

        def check_file(index: int) -> _CheckResult:
            return self._check(source.only(index), [source.files[index]], stopping)

        at_once = _REMOTE_FILES_AT_ONCE if source.remote else 2
        with closing(io_map(check_file, range(len(source.files)), at_once)) as results:
            try:
                for found in results:  # noqa: UP028
                    yield found
            finally:
                stopping.set()

    def _check(self, part: Files, files: Sequence[File], stopping: Event) -> _CheckResult:
        found, metrics = _CheckResult(len(files)), _ErrorList(self.most_listed)
        left = float(sum(file.size for file in files))
        # How far a compressed file has been read does not show, so rows stand in for bytes.
        row_bytes = self.source.stored_bytes / max(1, self.source.size(DEFAULT_ORDER).rows)
        op, fatal = op_of(self.decoded(Pipeline(Read(part))), "check"), []
        schema = op.properties.schema
        try:
            with closing(scan.blocks(op, RunOptions(), metrics=metrics)) as blocks:
                while not stopping.is_set() and (block := next(blocks, None)) is not None:
                    step = min(len(block) * row_bytes, left / 2)
                    found.rows, left = found.rows + len(block), left - step
                    found.tokens.add(token_lists(block, schema), schema)
                    self.advance(step, len(block))
        except DataError as error:
            fatal.append(_whole_file(files[0].path, error))
        self.advance(left, 0)
        found.problems = [*self._problems(metrics.row_errors), *fatal]
        found.unlisted = metrics.unlisted
        return found

    def _problems(self, row_errors: list[tuple[int, int, str]]) -> Iterator[_Problem]:
        for number, group in groupby(sorted(row_errors), lambda row_error: row_error[0]):
            _, offsets, reasons = zip(*group, strict=True)
            found = self.source.whereabouts(number - self.source.first_file, offsets)
            for (path, within), reason in zip(found, reasons, strict=True):
                yield _Problem(path, within, reason.removeprefix(f"{path}: ").rstrip(".") + ".")


def _whole_file(path: str, error: DataError) -> _Problem:
    reason = str(error).removeprefix("read: ")
    return _Problem(path, None, reason.removeprefix(f"{path}: ").removeprefix(f"{path}, "))


class _ErrorList(Metrics):
    """Keeps the first `most` row errors, and counts the rest."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most
        self.row_errors: list[tuple[int, int, str]] = []
        self.unlisted = 0

    def log_error(self, row_error: RowError) -> None:
        if len(self.row_errors) < self._most:
            self.row_errors.append((*row_error.place, row_error.reason))
        else:
            self.unlisted += 1
