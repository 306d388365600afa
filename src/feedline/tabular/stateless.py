"""The encoders that learn nothing, and so need no `fit`."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Literal

from feedline.errors import ArgumentError, check_int, listed
from feedline.tabular.conversion import names_of
from feedline.tabular.encoder import Encoder
from feedline.tabular.hashing import Hashing
from feedline.tabular.numeric import Logarithm, Stacking
from feedline.tabular.scalars import checked_fill


class Log1p(Encoder):
    """Replaces each number with `log(1 + x)`. A missing one comes out as `fill`, by default NaN.

    A negative number is an error. With `negative="zero"` it counts as 0, and with "signed" it gives
    `-log(1 - x)`.

    >>> import feedline as fl
    >>> fl.Log1p("clicks", negative="zero", fill=0)({"clicks": [-2, None, 9]})["clicks"].tolist()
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
        super().__init__(dict.fromkeys(_some("Log1p", columns), rule))


class Hash(Encoder):
    """Replaces each string or number with an id below `buckets`, which may be a dict by column.

    The id is the MurmurHash3 of the value's text, modulo `buckets`, in every process and version.
    A null or NaN gets the id `buckets`. With `lists=True`, lists give lists of ids.

    >>> import feedline as fl
    >>> users = fl.Hash("user", 1000)
    >>> users({"user": [7, 7.0, "7", None]})["user"].tolist(), users.sizes
    ([328, 328, 328, 1000], {'user': 1001})
    """

    def __init__(
        self, columns: str | Iterable[str], buckets: int | Mapping[str, int], *, lists: bool = False
    ) -> None:
        names = _some("Hash", columns)
        by_name = buckets if isinstance(buckets, Mapping) else dict.fromkeys(names, buckets)
        if by_name.keys() != set(names):
            raise ArgumentError(
                f"buckets must have a number for each of the columns {listed(names)}, but it has "
                f"them for {listed(by_name) or 'none'}."
            )
        sizes = {name: check_int("buckets", by_name[name], least=1) for name in names}
        super().__init__({name: Hashing(size, lists) for name, size in sizes.items()})


class Stack(Encoder):
    """Replaces columns of numbers with the one column `into`, which a batch holds as a matrix.

    Floats are rounded to `dtype`, but an integer that would change is an error. A missing value
    comes out as `fill`. Without one it is NaN, or among integers an error.

    >>> import feedline as fl
    >>> fl.Stack(["a", "b"], into="x", dtype="int64")({"a": [1, 2], "b": [3, 4]})["x"].tolist()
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
        names, rounded = _some("Stack", columns), checked_fill(fill)
        exact = int(fill) if isinstance(fill, numbers.Integral) else rounded
        super().__init__(Stacking(names, into, dtype, exact))


def _some(encoder: str, columns: str | Iterable[str]) -> tuple[str, ...]:
    if isinstance(columns, set | frozenset):
        if encoder == "Stack":
            raise ArgumentError("A set's order differs between processes. Give Stack a list.")
        columns = sorted(columns, key=str)
    if not (names := names_of("columns", columns)):
        raise ArgumentError(f"{encoder} needs at least one column.")
    return names
