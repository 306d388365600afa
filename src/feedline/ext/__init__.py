"""The classes with which you add a file format, a sharded source or a media decoder.

An extension only says how to get rows, as dicts or as Arrow or NumPy arrays. feedline adds ranks,
shuffling, resuming and `on_error`. Test the result with `feedline.testing.check_contract`.
"""

from feedline.ext.files import File, Folder
from feedline.ext.protocols import BadRow, Columns, Decoder, Format, Rows, Shard, Source
from feedline.ext.registry import register

__all__ = [
    "BadRow",
    "Columns",
    "Decoder",
    "File",
    "Folder",
    "Format",
    "Rows",
    "Shard",
    "Source",
    "register",
]
