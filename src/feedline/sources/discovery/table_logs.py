"""Parquet files that belong to a table with a log: Delta Lake, Iceberg or Hudi.

Such a folder keeps the files of deleted and replaced rows, and only the log says which those are.
"""

import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from feedline import ext
from feedline.errors import DeniedError, FeedlineError, MissingExtraError, listed, warn
from feedline.io.formats import FORMATS
from feedline.io.stores.file import File
from feedline.io.stores.patterns import Listing
from feedline.io.stores.remote import RemoteStore
from feedline.readers.delta import Delta
from feedline.sources.extensions.cursor import blamed_on

_DELTA_LOG, _HUDI_LOG, _ICEBERG_LOG = "_delta_log", ".hoodie", "metadata"
_ICEBERG_VERSION = ".metadata.json"
_PARQUET = FORMATS["parquet"].extensions
_LOOKED_AT = 1000
_STALE = "rows that were deleted or replaced"


def check_table_logs(
    listings: Sequence[Listing], asked: str | None, *, may_switch: bool
) -> tuple[ext.Folder, Delta] | None:
    """Warn wherever Parquet files may hold stale rows, or switch to reading a Delta table's log.

    With `may_switch`, it returns the opened table if the only location is one that has stale
    files. A table that was only appended to stays a folder of Parquet files, so that its order and
    its states hold.
    """
    for found in listings if asked in (None, "parquet") else ():
        files = [file for file in found.files if file.path.lower().endswith(_PARQUET)]
        if found.how == "file" or not files:
            continue
        root = _above_partitions(found.root)
        if _has_log(found, root, _DELTA_LOG):
            whole = root == found.root and found.how == "folder" and not found.split
            switches = may_switch and whole and len(listings) == 1 and asked is None
            if opened := _check_delta(root, files, asked, switches):
                return opened
        elif name := "Hudi" if _has_log(found, root, _HUDI_LOG) else _iceberg(found, root):
            warn(
                f"read: {found.root} belongs to an Apache {name} table. All its Parquet files are "
                f"read, also those with {_STALE}. Pass the list of the current files, or a query "
                "of the table to fl.source."
            )
    return None


def _check_delta(
    root: str, files: Sequence[File], asked: str | None, may_switch: bool
) -> tuple[ext.Folder, Delta] | None:
    try:
        with blamed_on(root):
            folder = ext.Folder(root, files[0].store.context, None)
            table = Delta(folder)
    except FeedlineError as error:
        if asked is None:
            cause = error if isinstance(error, MissingExtraError) else f"Its log is unread: {error}"
            warn(
                f"read: {root} is a Delta Lake table, but all its Parquet files are read, also any "
                f'with {_STALE}. Pass format="parquet" to confirm that. {cause}'
            )
        return None
    current = table.whole_files()
    found = {file.path[len(root) + 1 :] for file in files}
    if current is not None and found.issubset(current):
        if may_switch and (missing := sorted(set(current) - found)):
            warn(
                f"read: the Delta Lake table {root} also has {listed(missing, 3)}, which the "
                'folder lacks. Pass format="parquet" to confirm that those rows are left out.'
            )
        return None
    if may_switch:
        warn(
            f"read: {root} is a Delta Lake table, so only the rows of its current version are "
            'read. Pass format="delta" to confirm that.'
        )
        return folder, table
    warn(
        f"read: these Parquet files do not give the rows of the Delta Lake table {root}. They may "
        f'have {_STALE}. Read that folder by itself, with format="delta".'
    )
    return None


def _above_partitions(folder: str) -> str:
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder


def _has_log(found: Listing, root: str, name: str) -> bool:
    if root == found.root and found.files[0].store.remote:  # The listing has seen it.
        return name in found.hidden
    return bool(_some_under(found, f"{root}/{name}"))


def _iceberg(found: Listing, root: str) -> str | None:
    """The word "Iceberg" for the files of such a table, whose folder has `metadata` and `data`."""
    paths = [file.path for file in found.files]
    if posixpath.basename(root) == "data":
        paths += _some_under(found, f"{posixpath.dirname(root)}/{_ICEBERG_LOG}")
    return "Iceberg" if any(path.endswith(_ICEBERG_VERSION) for path in paths) else None


def _some_under(found: Listing, folder: str) -> list[str]:
    """The first names in a folder that listings pass over. Empty if it cannot be listed."""
    store = found.files[0].store
    with suppress(DeniedError, OSError):
        if isinstance(store, RemoteStore):
            return [entry.path for entry in islice(store.client.list(folder), _LOOKED_AT)]
        return os.listdir(folder)
    return []
