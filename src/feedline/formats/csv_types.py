"""Which CSV columns are numbers or booleans. Whatever would lose by converting stays text."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.column import is_number, is_text
from feedline.core.errors import DataError
from feedline.formats.types import cast

_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N"])
"""These mean "missing" among numbers. In a column of text they are words."""
_INTEGER = r"^-?(0|[1-9]\d*)$"
_FLOAT = r"^-?(((0|[1-9]\d*)(POINT\d*)?|POINT\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))$"
_NO_NUMBER = r"^(\+|-?0[\dxX])"
"""Arrow would convert these, but 007 is a code and +4912 is a telephone number."""
_BEYOND_FLOAT = r"^-?\d{16,}$"


class CellType(NamedTuple):
    arrow: pa.DataType
    decimal: str = "."
    inferred: bool = True


def infer(name: str, cells: pa.Array, delimiter: str, decimal: str | None) -> CellType:
    cells = _present(cells).drop_null()
    if not len(cells):
        return CellType(pa.string())
    if _all_match(cells, "^(?i:true|false)$"):
        return CellType(pa.bool_())
    if _all_match(cells, _INTEGER):
        too_large = cast(name, cells, pa.int64())[1]
        return CellType(pa.string() if too_large else pa.int64(), decimal or ".")
    if pc.any(pc.match_substring_regex(cells, _BEYOND_FLOAT)).as_py():
        return CellType(pa.string())
    if decimal != "," and _all_match(cells, _FLOAT.replace("POINT", r"\.")):
        return CellType(pa.float64())
    commas = decimal == "," or (decimal is None and delimiter != ",")
    if commas and _all_match(cells, _FLOAT.replace("POINT", ",")):
        if decimal is None and _all_match(cells, r"^-?([1-9]\d{0,2},\d{3}|\d{1,3})$"):
            example = cells.filter(pc.match_substring(cells, ","))[0]
            raise DataError(
                f"read: column {name!r} holds values such as {example}, whose comma may mark "
                'decimals or thousands. Pass decimal="," for decimals, or decimal="." to keep '
                "them as text."
            )
        return CellType(pa.float64(), ",")
    return CellType(pa.string())


def convert(name: str, cells: pa.Array, to: CellType) -> tuple[pa.Array, dict[int, str]]:
    """The cells as their type, and the reason for each row that does not fit."""
    if is_text(to.arrow):
        return cells, {}
    values = _present(cells)
    if to.decimal == "," and is_number(to.arrow):
        values = pc.replace_substring(pc.replace_substring(values, ".", "?"), ",", ".")
    if to.inferred:
        pattern = {pa.bool_(): "^[01]$", pa.int64(): _NO_NUMBER}.get(to.arrow)
        suspect = pc.match_substring_regex(values, pattern or f"{_NO_NUMBER}|{_BEYOND_FLOAT}")
        if pc.any(suspect).as_py():
            values = pc.if_else(suspect, "?", values)
    array, misfits = cast(name, values, to.arrow)
    if not to.inferred:
        return array, misfits
    return array, {
        row: f"column {name!r} holds {cells[row].as_py()!r:.60}, but its first rows made it "
        f"{to.arrow}. To allow that, pass types={{{name!r}: str}}, or float for any number"
        for row in misfits
    }


def _present(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    missing = pc.is_in(cells, _MISSING)
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())
