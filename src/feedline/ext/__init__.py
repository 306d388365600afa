"""What it takes to add a format, a sharded source or a media decoder.

An extension says how to get rows, in Arrow's and NumPy's terms. Ranks, shuffling, resuming and
`on_error` come from feedline, and `feedline.testing.check_contract` shows that they hold.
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
