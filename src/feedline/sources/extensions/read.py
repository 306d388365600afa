"""Opening an extension's format or source with the arguments of `fl.read` or `fl.source`."""

from collections.abc import Sequence
from dataclasses import replace

from feedline import ext
from feedline.errors import ArgumentError, NotFoundError, listed
from feedline.ext import registry
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.io.stores.patterns import Listing, is_about_the_data
from feedline.io.stores.urls import is_url, on_hub
from feedline.sources.discovery.data_files import files_of, named_together, partitions_of
from feedline.sources.discovery.split_names import splits_by_name, warn_of_several_splits
from feedline.sources.extensions.counted import CountedShards
from feedline.sources.extensions.cursor import blamed_on
from feedline.sources.extensions.shards import (
    FormatSource,
    ReadSettings,
    ShardFiles,
    at_revision,
    checked_shards,
)
from feedline.sources.extensions.streamed import StreamedShards


def open_source(source: ext.Source, settings: ReadSettings) -> ShardFiles:
    """The shards are counted if all state their rows, unless bad rows are to be skipped."""
    shards = checked_shards(source, settings.root)
    counted = all(shard.rows is not None for shard in shards)
    if (counted and settings.policy.on_error == "raise") or all(s.rows == 0 for s in shards):
        return CountedShards(source, shards, settings)
    return StreamedShards(source, shards, settings)


def open_folder(
    kind: type[ext.Source],
    locations: Sequence[str],
    context: StorageContext,
    settings: ReadSettings,
    split: str | None,
    revision: int | str | None,
) -> ShardFiles:
    """Construct a source from the one folder that `read` was given, and open it."""
    if len(locations) > 1:
        raise ArgumentError(
            f"read: format={kind.name!r} takes one folder, but there are {len(locations)} "
            "locations. Read each, and join them with fl.concat or fl.sample."
        )
    location = locations[0] if split is None else f"{locations[0].rstrip('/')}/{split}"
    of_hub = on_hub(location) and revision is not None
    folder = ext.Folder(location, context, str(revision) if of_hub else None)
    with blamed_on(folder.path):
        source = kind(folder)  # type: ignore[call-arg]
    if revision is not None and not of_hub:
        source, settings = (
            at_revision(source, revision, folder.path),
            replace(settings, pinned=True),
        )
    return open_in_folder(source, folder, context, settings)


def open_in_folder(
    source: ext.Source, folder: ext.Folder, context: StorageContext, settings: ReadSettings
) -> ShardFiles:
    """Open a source that has already been constructed from this folder."""
    remote = is_url(folder.path)
    settings = replace(settings, root=folder.path, context=context, remote=remote, stored=folder)
    opened = open_source(source, settings)
    _warn_of_splits(folder.path, [shard.name for shard in opened.shards])
    return opened


def open_format(
    format: ext.Format, listings: Sequence[Listing], settings: ReadSettings
) -> ShardFiles:
    named = named_together([found._replace(files=_files_of(format, found)) for found in listings])
    files = files_of(named)
    settings = replace(
        settings,
        root=files[0].path.removesuffix(files[0].name).removesuffix("/"),
        context=files[0].store.context,
        remote=any(file.store.remote for file in files),
        stored=files,
        partitions=partitions_of(named),
    )
    return open_source(FormatSource(format, files), settings)


def _files_of(format: ext.Format, found: Listing) -> list[File]:
    """In a folder, the format's extensions choose the files. A glob or a name is taken as it is."""
    if found.how != "folder":
        return found.files
    files = [file for file in found.files if not is_about_the_data(file.name)]
    if suffixes := registry.suffixes(format):
        files = [file for file in found.files if file.path.lower().endswith(suffixes)]
    if not files:
        raise NotFoundError(
            f"read: {found.root} has no {format.name} file, but "
            f"{listed([file.name for file in found.files], 3)}. Name the files with a glob."
        )
    _warn_of_splits(found.root, [file.path[len(found.root) + 1 :] for file in files])
    return files


def _warn_of_splits(root: str, names: Sequence[str]) -> None:
    # A `key=value` folder becomes a column, by which a filter can choose the split.
    warn_of_several_splits(root, splits_by_name([name for name in names if "=" not in name]))
