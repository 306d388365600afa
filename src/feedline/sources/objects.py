"""From the argument of `source` to a source."""

import os
from typing import Any

import pyarrow as pa

from feedline.core.errors import ArgumentError
from feedline.core.node import Node
from feedline.core.transform import Known
from feedline.sources.indexed import Dicts, Table


def open_object(data: Any, selected: Known) -> Node:
    if isinstance(data, list | tuple):
        return Dicts(data, selected)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Table(pa.table(data), selected)
    hint = " For files, use fl.read." if isinstance(data, str | os.PathLike) else ""
    raise ArgumentError(
        f"source takes a list of dicts or an Arrow table, but got {type(data).__name__}.{hint}"
    )
