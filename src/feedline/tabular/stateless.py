"""`Log1p`, `Hash` and `Stack`: the encoders that learn nothing, and so need no `fit`."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Literal

from feedline.errors import ArgumentError, check_int, listed
from feedline.tabular.conversion import checked_fill, names_of
from feedline.tabular.encoder import Encoder
from feedline.tabular.hashing import Hashing
from feedline.tabular.numeric import Logarithm, Stacking


class Log1p(Encoder):
    """An encoder that replaces each number `x` with `log(1 + x)`.

    It learns nothing, so it needs no `fit`. Give it to `Pipeline.map_batches`, or chain it with
    other encoders in `Pipeline.fit`.

    Args:
        columns: The name of a column that has one number in each row, or several names.
        negative: What becomes of a negative number. With `"raise"` it is an error, with `"zero"` it
            counts as 0, and with `"signed"` it keeps its sign and gives `-log(1 - x)`.
        fill: The number that a missing value, null or NaN, comes out as. None stands for NaN.
        dtype: The type of the result, `"float32"` or `"float64"`.

    Example:
        >>> import feedline as fl
        >>> encoder = fl.Log1p("clicks", negative="zero", fill=0)
        >>> encoder({"clicks": [-2, None, 9]})["clicks"].tolist()
        [0.0, 0.0, 2.3025851249694824]
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        *,
        negative: Literal["raise", "zero", "signed"] = "raise",
        fill: float | None = None,
        dtype: Literal["float32", "float64"] = "float32",
    ) -> None:
        rule = Logarithm(negative, checked_fill(fill), dtype)
        super().__init__(dict.fromkeys(_checked_columns("Log1p", columns), rule))


class Hash(Encoder):
    """An encoder that replaces each string or number with an id, by hashing it.

    It learns nothing, so it needs no `fit`. The id is the unsigned 32-bit MurmurHash3 (x86, seed 0)
    of the value's UTF-8 text, modulo `buckets`. That is the same in every process, and will never
    change. A number is hashed as its decimal digits, so `7`, `7.0` and `"7"` get one id.

    A null or NaN gets the id `buckets`, so an embedding needs `buckets + 1` rows. `Encoder.sizes`
    has that number.

    Args:
        columns: The name of a column, or several names.
        buckets: The number of different ids for values, or a dict with that number for each column.
        lists: Whether the columns hold lists of values, which then give lists of ids.

    Example:
        >>> import feedline as fl
        >>> users = fl.Hash("user", 1000)
        >>> users({"user": [7, 7.0, "7", None]})["user"].tolist()
        [328, 328, 328, 1000]
        >>> users.sizes
        {'user': 1001}
    """

    def __init__(
        self, columns: str | Iterable[str], buckets: int | Mapping[str, int], *, lists: bool = False
    ) -> None:
        names = _checked_columns("Hash", columns)
        by_name = buckets if isinstance(buckets, Mapping) else dict.fromkeys(names, buckets)
        if by_name.keys() != set(names):
            raise ArgumentError(
                f"buckets must have a number for each of the columns {listed(names)}, but it has "
                f"them for {listed(by_name) or 'none'}."
            )
        sizes = {name: check_int("buckets", by_name[name], least=1) for name in names}
        super().__init__({name: Hashing(size, lists) for name, size in sizes.items()})


class Stack(Encoder):
    """An encoder that replaces columns of numbers with one column, which is a matrix in a batch.

    It learns nothing, so it needs no `fit`. Floats are rounded to `dtype`, but an integer that
    `dtype` cannot hold exactly is an error. In `Pipeline.fit`, put it after the other encoders of
    its columns.

    Args:
        columns: The names of columns that have one number in each row, in the order that they are
            to have in the matrix.
        into: The name of the new column.
        dtype: The type of the matrix: `"float32"`, `"float64"`, `"int32"` or `"int64"`.
        fill: The number that a missing value, null or NaN, comes out as. With None it is NaN in a
            matrix of floats, and an error in one of integers.

    Example:
        >>> import feedline as fl
        >>> encoder = fl.Stack(["a", "b"], into="x", dtype="int64")
        >>> encoder({"a": [1, 2], "b": [3, 4]})["x"].tolist()
        [[1, 3], [2, 4]]
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        *,
        into: str,
        dtype: Literal["float32", "float64", "int32", "int64"],
        fill: float | None = None,
    ) -> None:
        names, rounded = _checked_columns("Stack", columns), checked_fill(fill)
        exact = int(fill) if isinstance(fill, numbers.Integral) else rounded
        super().__init__(Stacking(names, into, dtype, exact))


def _checked_columns(encoder: str, columns: str | Iterable[str]) -> tuple[str, ...]:
    if isinstance(columns, set | frozenset):
        if encoder == "Stack":
            raise ArgumentError("A set's order differs between processes. Give Stack a list.")
        columns = sorted(columns, key=str)
    if not (names := names_of("columns", columns)):
        raise ArgumentError(f"{encoder} needs at least one column.")
    return names
