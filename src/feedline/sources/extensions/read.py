"""From the arguments of `read` or `source` to the source of an extension."""

from collections.abc import Sequence
from dataclasses import replace

from feedline import ext
from feedline.errors import ArgumentError, NotFoundError, listed, warn
from feedline.ext import registry
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.io.stores.patterns import Listing, is_about_the_data
from feedline.io.stores.urls import is_url, on_hub
from feedline.sources.discovery.data_files import files_of, named_together, partitions_of
from feedline.sources.discovery.split_names import splits_by_name
from feedline.sources.extensions.counted import CountedShards
from feedline.sources.extensions.cursor import blamed_on
from feedline.sources.extensions.shards import (
    OfFiles,
    Setting,
    ShardFiles,
    at_revision,
    checked_shards,
)
from feedline.sources.extensions.streamed import StreamedShards


def open_source(source: ext.Source, setting: Setting) -> ShardFiles:
    shards = checked_shards(source, setting.root)
    counted = all(shard.rows is not None for shard in shards)
    if (counted and setting.policy.on_error == "raise") or all(s.rows == 0 for s in shards):
        return CountedShards(source, shards, setting)
    return StreamedShards(source, shards, setting)


def open_folder(
    kind: type[ext.Source],
    locations: Sequence[str],
    context: StorageContext,
    setting: Setting,
    split: str | None,
    revision: int | str | None,
) -> ShardFiles:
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
        source, setting = at_revision(source, revision, folder.path), replace(setting, pinned=True)
    setting = replace(
        setting, root=folder.path, context=context, remote=is_url(location), stored=folder
    )
    opened = open_source(source, setting)
    _warn_of_several_splits(folder.path, [shard.name for shard in opened.shards])
    return opened


def open_format(format: ext.Format, listings: Sequence[Listing], setting: Setting) -> ShardFiles:
    named = named_together([found._replace(files=_files_of(format, found)) for found in listings])
    files = files_of(named)
    setting = replace(
        setting,
        root=files[0].path.removesuffix(files[0].name).removesuffix("/"),
        context=files[0].store.context,
        remote=any(file.store.remote for file in files),
        stored=files,
        partitions=partitions_of(named),
    )
    return open_source(OfFiles(format, files), setting)


def _files_of(format: ext.Format, found: Listing) -> list[File]:
    """All of a glob is meant, as is a file that is named."""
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
    _warn_of_several_splits(found.root, [file.path[len(found.root) + 1 :] for file in files])
    return files


def _warn_of_several_splits(root: str, names: Sequence[str]) -> None:
    """A `key=value` folder is a column, which a filter can choose by."""
    if len(splits := splits_by_name([name for name in names if "=" not in name])) > 1:
        warn(
            f"read: by their names, the files in {root} are of the splits {listed(splits)}, and "
            "all are read. Name the folder or the files of one."
        )
