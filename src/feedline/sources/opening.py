"""Who reads a location: an extension, or one of feedline's own readers of files."""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline import ext
from feedline.data.schema import ColumnNames
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError
from feedline.ext import registry
from feedline.io.formats.base import Options
from feedline.io.stores.context import StorageContext
from feedline.io.stores.patterns import Listing
from feedline.readers.delta import Delta
from feedline.sources.choice import files_of, in_no_format
from feedline.sources.extensions.read import open_folder, open_format
from feedline.sources.extensions.shards import Setting
from feedline.sources.files import Files
from feedline.sources.hub import find_data
from feedline.sources.read import check_options, open_files
from feedline.sources.table_formats import needs_delta


@dataclass(frozen=True)
class ReadCall:
    """The arguments of `read`, checked as far as that takes no file."""

    locations: Sequence[str]
    context: StorageContext
    config: str | None
    split: str | None
    revision: int | str | None
    format: str | registry.Reader | type[ext.Format] | None
    selected: ColumnNames
    options: Options
    policy: ErrorPolicy
    classes: Sequence[str] | None = None

    def open(self) -> Files:
        if isinstance(found := self.extension_or_files(), Files):
            return found
        assert self.format is None or isinstance(self.format, str)
        return open_files(
            found, self.format, self.selected, self.options, self.policy, self.classes
        )

    def extension_or_files(self) -> Files | list[Listing]:
        """The source of an extension, or else the files that the location has."""
        reader = registry.reader_of(self.format)
        if isinstance(reader, type):
            return self._of_folder(reader)
        # Only the Hub has revisions here, and `find_data` says so of any other.
        revision = None if self.revision is None else str(self.revision)
        listings = find_data(self.locations, self.context, self.config, self.split, revision)
        if self.format is None and in_no_format(listings):
            reader = registry.by_extension([file.path for file in files_of(listings)])
        if isinstance(reader, ext.Format):
            return open_format(reader, listings, self._setting(reader.name))
        if reader is not None:
            return self._of_folder(reader)
        assert self.format is None or isinstance(self.format, str)
        if needs_delta(listings, self.format, may_switch=True):
            return self._of_folder(Delta)
        return listings

    def _of_folder(self, kind: type[ext.Source]) -> Files:
        if self.config is not None:
            raise ArgumentError(f"read: config is not for format={kind.name!r}. Name its folder.")
        setting = self._setting(kind.name)
        return open_folder(kind, self.locations, self.context, setting, self.split, self.revision)

    def _setting(self, name: str) -> Setting:
        check_options(self.options, name, self.classes)
        if self.options.encoding is not None:
            raise ArgumentError(f"read: encoding is not for format={name!r}.")
        return Setting(self.selected, self.policy, self.options.types, guessed=self.format is None)
