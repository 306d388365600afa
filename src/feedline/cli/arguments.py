"""What a command reads: a location with the options of `fl.read`, or a pipeline by its name."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from feedline.cli.output import Json, Output
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, listed
from feedline.ext.registry import reader_of
from feedline.io.formats.arguments import check_text_options
from feedline.io.formats.base import Options
from feedline.io.formats.types import declared_types
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import spelled_out
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline
from feedline.sources.discovery.hub import splits_of
from feedline.sources.files import Files
from feedline.sources.read import ReadCall
from feedline.sources.tokens.options import TOKENS, TokenOptions
from feedline.sources.tokens.read import OnBad, open_tokens

_Text: TypeAlias = str | None
_Texts: TypeAlias = list[str] | None
_STRICT = ErrorPolicy(remedy="Run feedline check to list all such records.")
_TARGET = re.compile(r"(.+\.py|[\w.]+):([^\W\d]\w*)")


def option(help: str, *flags: str, **settings: Any) -> Any:
    """A `typer.Option`, with its help first."""
    return typer.Option(*flags, help=help, **settings)


_where = partial(option, rich_help_panel="Where to read")
_how = partial(option, rich_help_panel="How to read")
_csv = partial(option, rich_help_panel="For CSV")
_tokens = partial(option, rich_help_panel="With --format tokens")


@dataclass(frozen=True)
class ReadArguments:
    """The arguments for `fl.read` that a command's flags stand for."""

    location: str
    config: str | None
    split: str | None
    revision: str | None
    storage_options: dict[str, Any] | None
    format: str | None
    columns: tuple[str, ...] | None
    options: Options
    tokens: TokenOptions

    def splits(self) -> dict[str, list[str]]:
        """List the splits of each config, if the location is a data set that has any."""
        # The location may be a prefix, which is no file, or a table, whose revision is its own.
        if self.format == TOKENS or isinstance(reader_of(self.format), type):
            return {}
        return splits_of(self.location, self.revision, self.storage_options)

    def located(self) -> tuple[Sequence[str], StorageContext]:
        """The paths or URLs that the location stands for, and the means to reach them."""
        locations = spelled_out(self.location)
        return locations, StorageContext(self.storage_options, sites=locations)

    def call(self, policy: ErrorPolicy) -> ReadCall:
        where = (*self.located(), self.config, self.split, self.revision)
        return ReadCall(*where, self.format, self.columns, self.options, policy)

    def one_split(self, splits: Mapping[str, list[str]]) -> "ReadArguments":
        """Choose among a data set's `splits`: the one asked for, or `train`, or else the first."""
        if not splits:
            return self
        config = self.config or next(iter(splits))
        names = splits.get(config) or ["train"]
        usual = "train" if "train" in names else names[0]
        return replace(self, config=config, split=self.split or usual)

    def source(self, policy: ErrorPolicy = _STRICT) -> Files:
        if self.format == TOKENS:
            return self.token_source()
        return self.call(policy).open()

    def token_source(self, on_bad: OnBad | None = None, paths: Sequence[str] = ()) -> Files:
        """Open token files. `paths` narrows them to some of the location's files."""
        locations, context = self.located()
        how = (self.tokens, self.columns, self.options, None if paths else self.split)
        return open_tokens(paths or locations, context, *how, self.revision, on_bad)


def _read_arguments(
    location: Annotated[
        str,
        typer.Argument(
            help="A file, a folder, a glob or a URL, as fl.read takes it. Quote a glob, so that "
            "the shell leaves it alone. peek and check also take a pipeline, as "
            "package.module:name or path/to/file.py:name."
        ),
    ],
    config: Annotated[
        _Text, _where("The config of a data set on the Hub, or of a folder laid out like one.")
    ] = None,
    split: Annotated[
        _Text,
        _where(
            "The split of such a data set. Without it, peek shows train or else the first split, "
            "and check reads all splits of one config."
        ),
    ] = None,
    revision: Annotated[
        _Text,
        _where("A branch, tag or commit on the Hub, or the version of a Delta or Lance table."),
    ] = None,
    storage_option: Annotated[
        _Texts,
        _where(
            "An entry of read's storage_options, such as a credential, an endpoint, timeout or "
            "retries. May be repeated.",
            metavar="NAME=VALUE",
        ),
    ] = None,
    format: Annotated[
        _Text,
        _how("The format, such as json, csv, coco or tokens. By default the extensions tell it."),
    ] = None,
    column: Annotated[
        _Texts, _how("A column to keep. May be repeated. By default all are kept.", metavar="NAME")
    ] = None,
    type: Annotated[
        _Texts,
        _how(
            "The type to convert a column to, as in price=float32. May be repeated.",
            metavar="NAME=TYPE",
        ),
    ] = None,
    encoding: Annotated[
        _Text,
        _how(
            "The encoding of a text format, such as cp1252. By default UTF-8, or what a "
            "byte-order mark says."
        ),
    ] = None,
    delimiter: Annotated[
        _Text,
        _csv(r"The mark between cells. \t stands for a tab. By default the first lines tell it."),
    ] = None,
    decimal: Annotated[
        _Text, _csv("The decimal mark, a point or a comma. By default the first lines tell it.")
    ] = None,
    header: Annotated[
        _Text,
        _csv(
            "The number of the header's line, from 1. For a file without a header, the names of "
            "its columns, with commas between them.",
            metavar="LINE|A,B",
        ),
    ] = None,
    no_header: Annotated[
        bool,
        _csv("The file has no header. Its columns are named column_1 and so on.", "--no-header"),
    ] = False,
    first_row: Annotated[
        int | None, _csv("The number of the line on which the rows start.", metavar="LINE")
    ] = None,
    footer: Annotated[
        int | None, _csv("How many rows to leave out at the end of each file.")
    ] = None,
    quote: Annotated[_Text, _csv("The mark that encloses a cell.")] = None,
    no_quote: Annotated[
        bool, _csv("No mark encloses a cell, so quotes are plain text.", "--no-quote")
    ] = False,
    escape: Annotated[
        _Text, _csv("The mark before a quote within a cell. In Spark's files it is a backslash.")
    ] = None,
    null: Annotated[
        _Texts,
        _csv("A cell that means None, unless it is quoted. May be repeated.", metavar="TEXT"),
    ] = None,
    multiline: Annotated[
        bool,
        _csv("Whether a cell may hold a line break. If none does, a file can be entered midway."),
    ] = True,
    field: Annotated[
        _Text, _how("The key of a JSON file's outermost object that holds the rows.", metavar="KEY")
    ] = None,
    orient: Annotated[
        _Text, _how("The layout of a JSON file as pandas names it, such as columns or split.")
    ] = None,
    pandas_index: Annotated[
        _Text,
        _how(
            "Whether to drop or keep the unnamed index that pandas writes. By default CSV keeps "
            "it with a warning, and --orient drops it.",
            metavar="drop|keep",
        ),
    ] = None,
    max_record_bytes: Annotated[
        int, _how("A record of more bytes than this is bad.")
    ] = Options.max_record_bytes,
    max_depth: Annotated[
        int, _how("A JSON record that is nested more deeply than this is bad.")
    ] = Options.max_depth,
    dtype: Annotated[
        _Text, _tokens("The type of the ids, such as uint16, where the files do not state it.")
    ] = None,
    length: Annotated[
        int | None,
        _tokens("Make each row a window of this many tokens. Without it, a row is a document."),
    ] = None,
    eos: Annotated[int | None, _tokens("The id that ends a document.", metavar="ID")] = None,
    shift: Annotated[
        bool, _tokens("With --length, make each label the next token.", "--shift")
    ] = False,
    tail: Annotated[
        str,
        _tokens("With --length, pad or drop a file's short last window.", metavar="pad|drop"),
    ] = "pad",
) -> ReadArguments:
    tokens = TokenOptions(dtype, length, eos, shift, tail)
    tokens.check_use(format, config=config)
    for name, value, negated in (("header", header, no_header), ("quote", quote, no_quote)):
        if negated and value is not None:
            raise ArgumentError(f"--{name} and --no-{name} are both given. Leave one out.")
    options = Options(
        declared_types(_pairs("--type", type)),
        encoding,
        "\t" if delimiter == r"\t" else delimiter,
        decimal,
        False if no_header else _header(header),
        multiline=multiline,
        max_record_bytes=max_record_bytes,
        max_depth=max_depth,
        quote=False if no_quote else quote,
        escape=escape,
        first_row=first_row,
        footer=footer,
        nulls=tuple(null) if null else None,
        pandas_index=pandas_index,
        field=field,
        orient=orient,
    )
    if format == TOKENS and options.added():
        check_text_options(options, TOKENS)
    pairs = _pairs("--storage-option", storage_option)
    storage = {name: _setting(name, value) for name, value in pairs.items()} or None
    columns = tuple(dict.fromkeys(column or ())) or None
    where = (location, config, split, revision, storage)
    return ReadArguments(*where, format, columns, options, tokens)


def with_read_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command of a function whose first arguments are an `Output` and a `ReadArguments`.

    Typer finds a command's options in its signature, so the shared ones are spliced in.
    """
    location, *shared = signature(_read_arguments).parameters.values()
    own = list(signature(command).parameters.values())[2:]
    as_json = Parameter("as_json", Parameter.POSITIONAL_OR_KEYWORD, default=False, annotation=Json)

    def run(as_json: bool, **given: Any) -> None:
        with Output(as_json).reporting_errors() as output:
            arguments = _read_arguments(
                **{each.name: given.pop(each.name) for each in (location, *shared)}
            )
            command(output, arguments, **given)

    parameters = [location, *own, as_json, *shared]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run


def _header(text: str | None) -> int | tuple[str, ...] | None:
    return None if text is None else int(text) if text.isdecimal() else tuple(text.split(","))


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise ArgumentError(f"{flag} takes NAME=VALUE, but one has no name or no equals sign.")
    return {name: value for name, _, value in pairs}


def _setting(name: str, text: str) -> object:
    if name in ("timeout", "retries") and text.isdecimal():
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def is_target(text: str) -> bool:
    """Whether a command's argument names a pipeline, and not a location."""
    return _TARGET.fullmatch(text) is not None and not os.path.exists(text)


def load_target(target: str) -> Pipeline | Loader:
    """Import `package.module:name` or `path/to/file.py:name`. A function is called."""
    match = _TARGET.fullmatch(target)
    if match is None:
        raise ArgumentError(f"Expected module:name or file.py:name, but got {target!r}.")
    where, name = match.groups()
    folder, module = (
        (Path(where).parent, Path(where).stem) if where.endswith(".py") else (".", where)
    )
    sys.path.insert(0, os.path.abspath(folder))  # Worker processes inherit it.
    try:
        names = vars(importlib.import_module(module))
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # One of the module's own imports, whose traceback is the best help.
        raise ArgumentError(f"There is no module {module!r} in {sys.path[0]}.") from error
    if name not in names:
        known = [each for each, value in names.items() if isinstance(value, Pipeline | Loader)]
        raise ArgumentError(
            f"{where} has no {name!r}. Its pipelines are {listed(known) or 'none'}."
        )
    found = names[name]() if callable(names[name]) else names[name]
    if not isinstance(found, Pipeline | Loader):
        raise ArgumentError(
            f"{target} must be a Pipeline, a Loader or a function that returns one, but it gives "
            f"{type(found).__name__}."
        )
    return found
