"""The options that say what to read and how, which are those of `fl.read`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import typer

from feedline.core.errors import ArgumentError
from feedline.formats.base import Options
from feedline.formats.types import arrow_types
from feedline.sources.hub import find_data
from feedline.storage.access import Access
from feedline.storage.listing import spelled_out
from feedline.storage.patterns import Found


def _option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


_WHERE, _HOW = "Where to read", "How to read"
_Text: TypeAlias = str | None
_Texts: TypeAlias = list[str] | None

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Config = Annotated[_Text, _option(_WHERE, "A data set's config.")]
Split = Annotated[_Text, _option(_WHERE, "A data set's split.")]
Revision = Annotated[_Text, _option(_WHERE, "A branch, tag or commit on the Hub.")]
Storage = Annotated[
    _Texts, _option(_WHERE, "One of storage_options.", "--storage-option", metavar="NAME=VALUE")
]
Format = Annotated[_Text, _option(_HOW, "The format, if not the extension's.")]
Columns = Annotated[_Texts, _option(_HOW, "A column to keep.", "--column", metavar="NAME")]
Types = Annotated[_Texts, _option(_HOW, "A column's type.", "--type", metavar="NAME=TYPE")]
Encoding = Annotated[_Text, _option(_HOW, "Of text formats, such as cp1252.")]
Delimiter = Annotated[_Text, _option(_HOW, r"Of CSV. \t stands for a tab.")]
Decimal = Annotated[_Text, _option(_HOW, "Of CSV: the decimal mark.")]
Header = Annotated[_Text, _option(_HOW, "Of CSV: its line, or the names.", metavar="LINE|A,B,C")]
MaxRecordBytes = Annotated[int, _option(_HOW, "The limit on the size of one record.")]
MaxDepth = Annotated[int, _option(_HOW, "The limit on JSON's nesting.")]


@dataclass(frozen=True)
class Reading:
    location: str
    config: str | None
    split: str | None
    revision: str | None
    storage_options: dict[str, Any]
    format: str | None
    columns: tuple[str, ...] | None
    options: Options

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Reading":
        """From the parameters of a command that declares all the options above."""
        header = given["header"]
        options = Options(
            arrow_types(_pairs("--type", given["types"])),
            given["encoding"],
            "\t" if given["delimiter"] == r"\t" else given["delimiter"],
            given["decimal"],
            header and (int(header) if header.isdecimal() else tuple(header.split(","))),
            max_record_bytes=given["max_record_bytes"],
            max_depth=given["max_depth"],
        )
        storage = _pairs("--storage-option", given["storage"])
        return cls(
            location=given["location"],
            config=given["config"],
            split=given["split"],
            revision=given["revision"],
            storage_options={name: _setting(name, value) for name, value in storage.items()},
            format=given["format"],
            columns=tuple(dict.fromkeys(given["columns"] or ())) or None,
            options=options,
        )

    def listings(self) -> list[Found]:
        locations = spelled_out(self.location)
        access = Access(self.storage_options or None, sites=locations)
        return find_data(locations, access, self.config, self.split, self.revision)


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise ArgumentError(f"{option} takes NAME=VALUE, but one has no name or no equals sign.")
    return {name: value for name, _, value in pairs}


def _setting(name: str, text: str) -> object:
    if name in ("timeout", "retries") and text.isdecimal():
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)
