"""Reading every file of a source to its end, and going on past whatever is wrong."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from threading import Event
from typing import NamedTuple

from feedline import scan
from feedline.cli.reading import Reading
from feedline.data.transform import ErrorPolicy, RowError
from feedline.errors import ArgumentError, DataError
from feedline.io.stores.file import File, for_each
from feedline.io.stores.patterns import Listing
from feedline.order.spec import DEFAULT_ORDER
from feedline.pipeline import Pipeline, op_of
from feedline.plan.read import Read
from feedline.runtime.metrics import Metrics
from feedline.runtime.pools import io_map
from feedline.runtime.run import RunOptions
from feedline.sources.files import Files
from feedline.sources.read import choose_files, open_files
from feedline.sources.streamed import StreamedFiles
from feedline.sources.tables import TableFiles

_REMOTE_FILES_AT_ONCE = 8


class Problem(NamedTuple):
    file: str
    place: str | None
    """Such as "line 7". None if the file as a whole is bad, or cannot be read to its end."""
    reason: str


@dataclass
class Findings:
    """Of one file, or of all the files of a tree."""

    files: int
    rows: int = 0
    """That are sound."""
    problems: list[Problem] = field(default_factory=list)
    unlisted: int = 0


def open_sound_files(reading: Reading) -> tuple[Files | None, list[Findings]]:
    """The source that `read` would open, less the files that make it fail, and their problems."""
    listings, kind = choose_files(reading.listings(), reading.format)

    def opened(listings: Sequence[Listing]) -> Files:
        named = [found._replace(how="file") for found in listings]
        source = open_files(
            named, kind, reading.columns, reading.options, ErrorPolicy("skip"), None
        )
        assert isinstance(source, Files)
        return source

    def refusal(file: File) -> Problem | None:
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
        refusals = for_each(refusal, [file for found in listings for file in found.files])
    bad = {problem.file: problem for problem in refusals if problem}
    rest = [
        found._replace(files=[f for f in found.files if f.path not in bad]) for found in listings
    ]
    findings = [Findings(1, problems=[problem]) for problem in bad.values()]
    return opened(rest) if any(found.files for found in rest) else None, findings


@dataclass(frozen=True)
class Inspection:
    source: Files
    decoded: Callable[[Pipeline], Pipeline]
    """Adds the steps that decode media."""
    most_listed: int
    advance: Callable[[float, int], None]
    """Is told of more stored bytes and rows that were read."""

    def findings(self) -> Generator[Findings, None, None]:
        """A file at a time, in order. Closing the iterator ends the work."""
        source, stopping = self.source, Event()
        if not isinstance(source, StreamedFiles | TableFiles):
            yield self._inspect(source, source.files, stopping)
            return

        def inspect(index: int) -> Findings:
            return self._inspect(source.only(index), [source.files[index]], stopping)

        at_once = _REMOTE_FILES_AT_ONCE if source.remote else 2
        with closing(io_map(inspect, range(len(source.files)), at_once)) as findings:
            try:
                for found in findings:  # noqa: UP028
                    yield found
            finally:
                stopping.set()

    def _inspect(self, part: Files, files: Sequence[File], stopping: Event) -> Findings:
        found, metrics = Findings(len(files)), _ErrorList(self.most_listed)
        left = float(sum(file.size for file in files))
        # How far a compressed file has been read does not show, so rows stand in for bytes.
        row_bytes = self.source.stored_bytes / max(1, self.source.size(DEFAULT_ORDER).rows)
        op, fatal = op_of(self.decoded(Pipeline(Read(part))), "check"), []
        try:
            with closing(scan.blocks(op, RunOptions(), metrics=metrics)) as blocks:
                while not stopping.is_set() and (block := next(blocks, None)) is not None:
                    step = min(len(block) * row_bytes, left / 2)
                    found.rows, left = found.rows + len(block), left - step
                    self.advance(step, len(block))
        except DataError as error:
            fatal.append(_whole_file(files[0].path, error))
        self.advance(left, 0)
        found.problems, found.unlisted = (
            [*self._worded(metrics.row_errors), *fatal],
            metrics.unlisted,
        )
        return found

    def _worded(self, row_errors: list[tuple[int, int, str]]) -> Iterator[Problem]:
        for number, group in groupby(sorted(row_errors), lambda row_error: row_error[0]):
            _, offsets, reasons = zip(*group, strict=True)
            found = self.source.whereabouts(number - self.source.first_file, offsets)
            for (path, within), reason in zip(found, reasons, strict=True):
                yield Problem(path, within, reason.removeprefix(f"{path}: ").rstrip(".") + ".")


def _whole_file(path: str, error: DataError) -> Problem:
    reason = str(error).removeprefix("read: ")
    return Problem(path, None, reason.removeprefix(f"{path}: ").removeprefix(f"{path}, "))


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
