"""Which CSV columns are numbers or booleans. Whatever would lose by converting stays text."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.column import is_number, is_text
from feedline.errors import DataError, warn
from feedline.io.formats.types import cast

_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N")
"""These mean "missing" among numbers. In a column of text they are words."""
_INTEGER = r"-?(0|[1-9]\d*)"
_CODE = r"\+.*|-?0[\dxX].*"
"""Arrow would convert these, but 007 is a code and +4912 is a telephone number."""
_BEYOND_FLOAT = r"-?\d{16,}"
_OTHER_MARK = {".": ",", ",": "."}
_MOSTLY = 0.9


class CellType(NamedTuple):
    arrow: pa.DataType
    decimal: str = "."
    grouped: bool = False
    """Thousands may be set apart, as in 1,234.5."""
    inferred: bool = True


def infer(
    samples: Mapping[str, pa.Array], names: Collection[str], delimiter: str, decimal: str | None
) -> dict[str, CellType]:
    """The types of the columns `names`. How one column writes its numbers holds for all."""
    columns = {name: _present(cells).drop_null() for name, cells in samples.items()}
    marks = "." if delimiter == "," else ".,"
    mark = decimal or next((m for m in marks if any(_shows(c, m) for c in columns.values())), None)
    for name in names if mark is None else ():
        _refuse_if_ambiguous(name, columns[name], {",": "", ";": ",."}.get(delimiter, ","))
    # "100,200" may be a list, unless something says that this file groups its digits.
    both = _grouped(mark or ".") + r"[.,]\d+"
    grouped = bool(decimal) or mark == "," or any(_any(cells, both) for cells in columns.values())
    return {name: _infer(name, columns[name], mark or ".", grouped) for name in names}


def _float(mark: str) -> str:
    point = re.escape(mark)
    return rf"-?(((0|[1-9]\d*)({point}\d*)?|{point}\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))"


def _separator(mark: str) -> str:
    return f"[{_OTHER_MARK[mark]}'\xa0\u202f]"


def _grouped(mark: str) -> str:
    return rf"-?[1-9]\d{{0,2}}({_separator(mark)}\d{{3}})+"


def _number(mark: str) -> str:
    return rf"{_float(mark)}|{_grouped(mark)}({re.escape(mark)}\d+)?"


def _shows(cells: pa.Array, mark: str) -> bool:
    """Whether the cells are numbers with this decimal mark, and none with the other."""
    return _all(cells, _number(mark)) and not _all(cells, _number(_OTHER_MARK[mark]))


def _refuse_if_ambiguous(name: str, cells: pa.Array, marks: str) -> None:
    for mark in marks:
        marked = cells.filter(pc.match_substring(cells, mark))
        if len(marked) and _all(cells, _float(mark)):
            raise DataError(
                f"read: column {name!r} holds values such as {marked[0]}, whose "
                f"{'comma' if mark == ',' else 'point'} may mark decimals or thousands. Pass "
                f'decimal="{mark}" for decimals, or decimal="{_OTHER_MARK[mark]}" for thousands.'
            )


def _infer(name: str, cells: pa.Array, mark: str, grouped: bool) -> CellType:
    if _all(cells, "(?i:true|false)"):
        return CellType(pa.bool_())
    if _all(cells, f"{_INTEGER}|{_grouped(mark)}" if grouped else _INTEGER):
        whole = CellType(pa.int64(), mark, grouped)
        return CellType(pa.string()) if convert(name, cells, whole)[1] else whole
    numbers = _matches(cells, _number(mark) if grouped else _float(mark))
    if len(cells) and not numbers.false_count and not _any(cells, _BEYOND_FLOAT):
        return CellType(pa.float64(), mark, grouped)
    words = cells.filter(pc.invert(numbers))
    if len(words) and numbers.true_count >= _MOSTLY * len(cells) and not _any(words, _CODE):
        warn(
            f"read: column {name!r} is mostly numbers, but is read as text, since it also holds "
            f"{words[0].as_py()!r:.60}. Pass types={{{name!r}: str}} to confirm that, or float "
            "to have such rows refused."
        )
    return CellType(pa.string())


def convert(name: str, cells: pa.Array, to: CellType) -> tuple[pa.Array, dict[int, str]]:
    """The cells as their type, and the reason for each row that does not fit."""
    if is_text(to.arrow) or pa.types.is_large_binary(to.arrow) or pa.types.is_binary(to.arrow):
        return cells.cast(to.arrow), {}
    if to.inferred and to.decimal == "." and (plain := _plain_numbers(cells, to.arrow)) is not None:
        return plain, {}
    values = _present(cells)
    if to.grouped and is_number(to.arrow):
        digits = pc.replace_substring_regex(values, _separator(to.decimal), "")
        values = pc.if_else(_matches(values, _number(to.decimal)), digits, values)
    if to.decimal == "," and is_number(to.arrow):
        values = pc.replace_substring(pc.replace_substring(values, ".", "?"), ",", ".")
    if to.inferred:
        lossy = {pa.bool_(): "[01]", pa.int64(): _CODE}.get(to.arrow, f"{_CODE}|{_BEYOND_FLOAT}")
        values = pc.if_else(_matches(values, lossy), "?", values)
    array, misfits = cast(name, values, to.arrow)
    if to.inferred:
        why = (
            f"but its first rows made it {to.arrow}. To allow that, pass "
            f"types={{{name!r}: str}}, or float for any number"
        )
    else:
        why = f"which is not {to.arrow}"
    return array, {
        row: f"column {name!r} holds {cells[row].as_py()!r:.60}, {why}" for row in misfits
    }


def _plain_numbers(cells: pa.Array, to: pa.DataType) -> pa.Array | None:
    """The usual case, without patterns: no cell is missing, padded, or could be a code."""
    if to == pa.bool_() or not len(cells):
        return None
    _, edges, text = cells.buffers()
    offsets = np.frombuffer(edges, np.int32, len(cells) + 1, 4 * cells.offset)
    lengths = np.diff(offsets)
    if not lengths.all():
        return None
    codes = np.frombuffer(text, np.uint8)
    signed = codes[offsets[:-1]] == ord("-")
    first, second = (codes.take(offsets[:-1] + signed + n, mode="clip") for n in (0, 1))
    padded = (first == ord("0")) & (lengths - signed > 1) & (second != ord("."))
    if (padded | (first < ord("0")) | (first > ord("9"))).any():
        return None
    try:
        numbers = cells.cast(to)
    except pa.ArrowInvalid:
        return None
    return numbers if to == pa.int64() or np.abs(numbers.to_numpy()).max() < 1e15 else None


def _present(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    missing = pc.is_in(cells, pa.array(_MISSING))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _all(cells: pa.Array, pattern: str) -> bool:
    """There are cells, and all match. The first few mostly tell that they do not."""
    return len(cells) > 0 and not any(_matches(c, pattern).false_count for c in (cells[:8], cells))


def _any(cells: pa.Array, pattern: str) -> bool:
    return bool(_matches(cells, pattern).true_count)
