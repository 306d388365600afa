"""Infers which CSV columns are numbers or booleans, and converts them.

A column that would lose anything by converting, such as leading zeros, stays text.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data.column import is_number, is_text
from feedline.errors import DataError, warn
from feedline.io.formats.types import cast
from feedline.order.indices import Indices, ramps

Mask: TypeAlias = NDArray[np.bool_]

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N")
"""These mean "missing" among numbers. In a column of text they are words."""
_INTEGER = r"-?(0|[1-9]\d*)"
_CODE = r"\+.*|-?0[\dxX].*"
"""Arrow would convert these, but 007 is a code and +4912 is a telephone number."""
_BEYOND_FLOAT = r"-?\d{16,}"
_OTHER_MARK = {".": ",", ",": "."}
_MOSTLY = 0.9
_LEAST_NUMBERS = 4
_FEW = 8
_CELLS_A_CALL = 4096


class CellType(NamedTuple):
    arrow: pa.DataType
    decimal: str = "."
    grouped: bool = False
    """Whether thousands may be set apart, as in 1,234.5."""
    inferred: bool = True


class _SampledCells:
    """The cells of all columns in one array, so that a wide table costs no call for each column.

    The methods take a mask of the columns to look at, `among`, and answer for every column.
    """

    def __init__(self, columns: Sequence[pa.Array]) -> None:
        cells = _present(pa.concat_arrays(list(columns)))
        owners = np.repeat(np.arange(len(columns)), list(map(len, columns)))
        self.cells = cells.drop_null()
        self.owners = owners[cells.is_valid().to_numpy(zero_copy_only=False)]
        self.lengths = np.bincount(self.owners, minlength=len(columns))
        self._starts = np.cumsum(self.lengths) - self.lengths

    def of(self, column: int) -> pa.Array:
        return self.cells.slice(self._starts[column], self.lengths[column])

    def places(self, among: Mask, most: int | None = None) -> Indices:
        lengths = np.minimum(self.lengths, most or len(self.cells)) * among
        return np.repeat(self._starts, lengths) + ramps(lengths)

    def count(self, pattern: str, among: Mask, most: int | None = None) -> Indices:
        """How many cells of each column match, among its first `most`."""
        places = self.places(among, most)
        found = _matches(self.cells.take(places), pattern).to_numpy(zero_copy_only=False)
        return np.bincount(self.owners[places[found]], minlength=len(among))

    def all(self, pattern: str, among: Mask) -> Mask:
        """Whether a column has cells and all of them match. The first few rule most columns out."""
        likely = self.count(pattern, among, _FEW) == np.clip(self.lengths, 1, _FEW)
        found: Mask = likely & (self.count(pattern, likely) == self.lengths)
        return found

    def any(self, pattern: str, among: Mask) -> Mask:
        return self.count(pattern, among) > 0


def infer(
    samples: Mapping[str, pa.Array],
    chosen: Collection[str],
    delimiter: str,
    decimal: str | None,
    explained: Collection[str] = (),
) -> dict[str, CellType]:
    """The types of the `chosen` columns. How one column writes its numbers holds for all.

    Words among the numbers of the `explained` columns have drawn a warning already.
    """
    if not chosen:
        return {}
    names, sample = list(samples), _SampledCells(list(samples.values()))
    every, among = np.ones(len(names), bool), np.array([name in chosen for name in names])
    marks = "." if delimiter == "," else ".,"
    mark = decimal or next((each for each in marks if _shows(sample, each)), None)
    if mark is None:
        _refuse_if_ambiguous(sample, names, among, {",": "", ";": ",."}.get(delimiter, ","))
    # "100,200" may be a list, unless something says that this file groups its digits.
    both = _grouped(mark or ".") + r"[.,]\d+"
    grouped = bool(decimal) or mark == "," or bool(sample.any(both, every).any())
    types = _types(sample, names, among, CellType(pa.float64(), mark or ".", grouped), explained)
    return {name: each for name, each in zip(names, types, strict=True) if name in chosen}


def _float(mark: str) -> str:
    point = re.escape(mark)
    return rf"-?(((0|[1-9]\d*)({point}\d*)?|{point}\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))"


def _separator(mark: str) -> str:
    return f"[{_OTHER_MARK[mark]}'\xa0\u202f]"


def _grouped(mark: str) -> str:
    return rf"-?[1-9]\d{{0,2}}({_separator(mark)}\d{{3}})+"


def _number(mark: str) -> str:
    return rf"{_float(mark)}|{_grouped(mark)}({re.escape(mark)}\d+)?"


def _shows(sample: _SampledCells, mark: str) -> bool:
    """Whether a column is numbers with this decimal mark, and none with the other."""
    numbers = sample.all(_number(mark), sample.lengths > 0)
    return bool((numbers & ~sample.all(_number(_OTHER_MARK[mark]), numbers)).any())


def _refuse_if_ambiguous(sample: _SampledCells, names: list[str], among: Mask, marks: str) -> None:
    for mark in marks:
        unclear = sample.any(f".*[{mark}].*", sample.all(_float(mark), among))
        for column in np.flatnonzero(unclear).tolist():
            example = next(cell for cell in sample.of(column).to_pylist() if mark in cell)
            raise DataError(
                f"read: column {names[column]!r} holds values such as {example}, whose "
                f"{'comma' if mark == ',' else 'point'} may mark decimals or thousands. Pass "
                f'decimal="{mark}" for decimals, or decimal="{_OTHER_MARK[mark]}" for thousands.'
            )


def _types(
    sample: _SampledCells, names: list[str], among: Mask, real: CellType, explained: Collection[str]
) -> list[CellType]:
    """The type of each column. `real` is that of floats, and says how all numbers are written."""
    whole, mark = real._replace(arrow=pa.int64()), real.decimal
    booleans = sample.all("(?i:true|false)", among)
    integers = sample.all(f"{_INTEGER}|{_grouped(mark)}" if real.grouped else _INTEGER, among)
    rest = among & ~booleans & ~integers
    long = sample.places(sample.any(".{19,}", integers))
    integers[sample.owners[long[list(_converted(sample.cells.take(long), whole)[1])]]] = False

    number = _number(mark) if real.grouped else _float(mark)
    numbers = sample.count(number, rest)
    floats = (numbers == sample.lengths) & (numbers > 0)
    floats &= ~sample.any(_BEYOND_FLOAT, floats)
    mostly = (numbers < sample.lengths) & (numbers >= _MOSTLY * sample.lengths)
    # In a short column, it takes a lone cell that is a number written otherwise, or #DIV/0!.
    all_but_one = (numbers == sample.lengths - 1) & (numbers >= _LEAST_NUMBERS) & ~mostly
    mostly |= sample.all(rf"{number}|#.*|.*\pN.*", all_but_one)
    for column in np.flatnonzero(mostly).tolist():
        name, cells = names[column], sample.of(column)
        words = cells.filter(pc.invert(_matches(cells, number)))
        if name not in explained and not _matches(words, _CODE).true_count:
            warn(
                f"read: column {name!r} is mostly numbers, but is read as text, since it also "
                f"holds {words[0].as_py()!r:.60}. Pass types={{{name!r}: str}} to confirm that, "
                "float to have such rows refused, or nulls=[...] if that stands for no value."
            )
    types = [CellType(pa.string()), CellType(pa.bool_()), whole, real]
    return [types[code] for code in (booleans + 2 * integers + 3 * floats).tolist()]


def convert(
    cells: Mapping[str, pa.Array], types: Mapping[str, CellType]
) -> tuple[list[pa.Array], dict[int, str]]:
    """Each column as its type, and the reason for each row that does not fit.

    Short columns of one type are converted together, since a call costs as much as many cells.
    """
    rows = max(map(len, cells.values()), default=0)
    by_type: dict[int, list[str]] = defaultdict(list)
    for name in cells:
        by_type[id(types[name])].append(name)  # Arrow is slow to hash a type.
    arrays, invalid, together = dict(cells), defaultdict(set), max(1, _CELLS_A_CALL // max(1, rows))
    for alike in by_type.values():
        to = types[alike[0]]
        for start in range(0, len(alike) if to.arrow != pa.string() else 0, together):
            names = alike[start : start + together]
            joined = pa.concat_arrays([cells[n] for n in names]) if names[1:] else cells[names[0]]
            array, unfit = _converted(joined, to)
            arrays.update((name, array.slice(n * rows, rows)) for n, name in enumerate(names))
            for place in unfit:
                invalid[place % rows].add(names[place // rows])
    first = {row: next(name for name in cells if name in own) for row, own in invalid.items()}
    reasons = {row: _reason(name, cells[name][row], types[name]) for row, name in first.items()}
    return list(arrays.values()), reasons


def _reason(name: str, cell: pa.Scalar, to: CellType) -> str:
    holds = f"column {name!r} holds {cell.as_py()!r:.60}"
    if not to.inferred:
        return f"{holds}, which is not {to.arrow}"
    return (
        f"{holds}, but its first rows made it {to.arrow}. To allow that, pass "
        f"types={{{name!r}: str}}, or float for any number"
    )


def _converted(cells: pa.Array, to: CellType) -> tuple[pa.Array, Collection[int]]:
    """The cells as their type, and those that do not fit."""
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
    return cast("", values, to.arrow)


def _plain_numbers(cells: pa.Array, to: pa.DataType) -> pa.Array | None:
    """Convert without regular expressions. None if a cell is missing, padded or may be a code."""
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
    """The cells without spaces around them, and with null for those that mean "missing"."""
    cells = pc.ascii_trim_whitespace(cells)
    missing = pc.is_in(cells, pa.array(MISSING))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")
