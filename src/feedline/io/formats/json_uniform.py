"""JSON Lines whose rows all have one shape, parsed by Arrow, which does not hold the GIL.

Left to itself, Arrow's reader guesses timestamps, merges integers with floats, and takes some text
that is not JSON. So it is given the schema of a few rows, and its result is used only where that
is certain to equal Python's. Whether it was used never shows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.column import Column
from feedline.data.schema import Projection
from feedline.io.formats.records import arrow_source
from feedline.order.indices import Indices

_EXACT = {str: pa.large_string(), int: pa.int64(), bool: pa.bool_()}
"""Not float: Arrow cannot tell 1 from 1.0."""
_MOST_BLOCK_BYTES = 1 << 30


def parse_uniform(
    data: bytes, bounds: Indices, probes: Sequence[dict[str, Any]], projection: Projection
) -> dict[str, Column] | None:
    """The wanted columns of the lines, if they all are sound and shaped like the `probes`."""
    from pyarrow import json  # `pyarrow.json` may be unbound while another thread imports it.

    names = [name for name in probes[0] if projection is None or name in projection]
    try:
        schema = _schema(probes, names)
        if schema is None or not _has_braces_at_line_ends(data, bounds):
            return None
        table = json.read_json(
            arrow_source(data),
            json.ReadOptions(use_threads=False, block_size=_MOST_BLOCK_BYTES),
            json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # Of UTF-8.
    except (pa.ArrowException, OverflowError):
        return None
    if len(table) != len(bounds) - 1 or table[0].num_chunks != 1:
        return None
    columns = {name: table[name].chunk(0) for name in schema.names}
    # A null may stand for a key that is absent, and Arrow takes Inf and -NaN for numbers.
    if any(columns[name].null_count for name in names) or not all(map(_finite, columns.values())):
        return None
    return {name: columns[name] for name in names}


def _schema(probes: Sequence[dict[str, Any]], names: list[str]) -> pa.Schema | None:
    """Of all the fields, since the ones that nobody wants must be sound too."""
    first = probes[0]
    if not first or any([*row] != [*first] for row in probes):
        return None
    fields = {}
    for name in first:
        values = [row[name] for row in probes]
        kinds = set(map(type, values))
        exact = _EXACT.get(kinds.pop()) if len(kinds) == 1 else None
        if exact is None and name in names:
            return None
        fields[name] = exact or pa.infer_type(values)
    return pa.schema(fields)


def _has_braces_at_line_ends(data: bytes, bounds: Indices) -> bool:
    """No value can hold `}` and then `{`, so each such line holds whole objects."""
    codes, last = np.frombuffer(data, np.uint8), bounds[1:] - 1
    if not (codes[bounds[:-1]] == ord("{")).all() or b"\0" in data:  # Arrow stops at a zero.
        return False
    for terminator in b"\n\r":
        last = last - (codes[last] == terminator)
    return bool((codes[last] == ord("}")).all())


def _finite(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return all(map(_finite, array.flatten()))
    if pa.types.is_list(array.type):
        return _finite(array.flatten())
    return not pa.types.is_floating(array.type) or not pc.is_finite(array).false_count
