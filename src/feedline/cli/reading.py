"""The options that say what to read and how, which are those of `fl.read`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TypeAlias

import typer

from feedline.cli.output import Json, Output
from feedline.errors import ArgumentError
from feedline.io.formats.base import Options
from feedline.io.formats.types import arrow_types
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import spelled_out
from feedline.io.stores.patterns import Listing
from feedline.sources.hub import find_data, splits_of

_Text: TypeAlias = str | None
_Texts: TypeAlias = list[str] | None
_where = partial(typer.Option, rich_help_panel="Where to read")
_how = partial(typer.Option, rich_help_panel="How to read")


@dataclass(frozen=True)
class Reading:
    location: str
    config: str | None
    split: str | None
    revision: str | None
    storage_options: dict[str, Any] | None
    format: str | None
    columns: tuple[str, ...] | None
    options: Options

    def splits(self) -> dict[str, list[str]]:
        return splits_of(self.location, self.revision, self.storage_options)

    def listings(self) -> list[Listing]:
        locations = spelled_out(self.location)
        context = StorageContext(self.storage_options, sites=locations)
        return find_data(locations, context, self.config, self.split, self.revision)


def _reading(
    location: Annotated[str, typer.Argument(help="A file, a folder, a glob or a URL.")],
    config: Annotated[_Text, _where(help="A data set's config.")] = None,
    split: Annotated[_Text, _where(help="A data set's split.")] = None,
    revision: Annotated[_Text, _where(help="A branch, tag or commit on the Hub.")] = None,
    storage_option: Annotated[_Texts, _where(metavar="NAME=VALUE", help="As for read.")] = None,
    format: Annotated[_Text, _how(help="The format, if not the extension's.")] = None,
    column: Annotated[_Texts, _how(metavar="NAME", help="A column to keep.")] = None,
    type: Annotated[_Texts, _how(metavar="NAME=TYPE", help="A column's type.")] = None,
    encoding: Annotated[_Text, _how(help="Of text formats, such as cp1252.")] = None,
    delimiter: Annotated[_Text, _how(help=r"Of CSV. \t stands for a tab.")] = None,
    decimal: Annotated[_Text, _how(help="Of CSV: the decimal mark.")] = None,
    header: Annotated[_Text, _how(metavar="LINE|A,B", help="Of CSV: its line, or names.")] = None,
    max_record_bytes: Annotated[int, _how(help="Of one record.")] = Options.max_record_bytes,
    max_depth: Annotated[int, _how(help="Of nesting in JSON.")] = Options.max_depth,
) -> Reading:
    options = Options(
        arrow_types(_pairs("--type", type)),
        encoding,
        "\t" if delimiter == r"\t" else delimiter,
        decimal,
        None if header is None else int(header) if header.isdecimal() else tuple(header.split(",")),
        max_record_bytes=max_record_bytes,
        max_depth=max_depth,
    )
    pairs = _pairs("--storage-option", storage_option)
    storage = {name: _setting(name, value) for name, value in pairs.items()} or None
    columns = tuple(dict.fromkeys(column or ())) or None
    return Reading(location, config, split, revision, storage, format, columns, options)


def reads(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command of a function whose first arguments are an `Output` and a `Reading`.

    Typer finds a command's options in its signature, so the shared ones are spliced in.
    """
    location, *shared = signature(_reading).parameters.values()
    own = list(signature(command).parameters.values())[2:]
    as_json = Parameter("as_json", Parameter.POSITIONAL_OR_KEYWORD, default=False, annotation=Json)

    def run(as_json: bool, **given: Any) -> None:
        with Output(as_json).guarding() as output:
            reading = _reading(**{each.name: given.pop(each.name) for each in (location, *shared)})
            command(output, reading, **given)

    parameters = [location, *own, as_json, *shared]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise ArgumentError(f"{option} takes NAME=VALUE, but one has no name or no equals sign.")
    return {name: value for name, _, value in pairs}


def _setting(name: str, text: str) -> object:
    if name in ("timeout", "retries") and text.isdecimal():
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
