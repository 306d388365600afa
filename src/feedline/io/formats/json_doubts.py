"""Signs that a JSON file which is read as one row holds a whole table."""

from collections.abc import Mapping
from typing import Any

_USUAL_FIELDS = ("data", "rows", "records", "examples", "instances", "train")
_CHATS = ("messages", "conversations", "conversation")


def table_options(row: Mapping[str, Any], *, alone: bool) -> str | None:
    """The options of `read` that would give the table.

    Unless the file is `alone`, one row a file is likely to be meant, so it takes more to doubt it.
    """
    if "images" in row and row.keys() & {"annotations", "categories"}:  # COCO has its own warning.
        return None
    match row:
        case {"columns": list(), "data": [list(), *_]}:
            return 'orient="split"'
        case {"schema": {"fields": list()}, "data": list()}:
            return 'orient="table"'
    values = list(row.values())
    if values and all(type(value) is dict and value.keys() == values[0].keys() for value in values):
        if values[0] and all(map(str.isdecimal, values[0])):
            return 'orient="columns"'
        if values[0] and all(map(str.isdecimal, row)):
            return 'orient="index"'
        if alone and len(values) > 1 and len(values[0]) > 1:
            return 'orient="columns" if its keys are columns, or orient="index" if they are rows,'
    tables = {
        key: len(value)
        for key, value in row.items()
        if type(value) is list and value and all(type(item) is dict for item in value)
        if key in _USUAL_FIELDS or (alone and len(value) > 1 and key not in _CHATS)
    }
    if tables:
        return f'field="{max(tables, key=tables.__getitem__)}"'
    lengths = {len(value) if type(value) is list else 0 for value in values}
    is_table = alone and len(values) > 1 and len(lengths) == 1 and min(lengths) > 1
    return 'orient="columns"' if is_table else None
