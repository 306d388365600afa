"""The file beside a LibSVM file that gives the number of rows in each query, one a line."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline.io.formats.encoding import open_text
from feedline.io.stores.file import File, for_each
from feedline.order.indices import Indices

SUFFIXES = (".query", ".group")
"""As LightGBM and XGBoost name it."""


class Queries(NamedTuple):
    file: File
    first: int = 0
    """The id of the first query. Ids count on from file to file, so that no two queries merge."""

    def ends(self) -> Indices:
        """0, and then the row at which each query ends."""
        text, data = open_text(self.file, None), b""
        text.skip_to(text.first)
        while more := text.read(1 << 20):
            data += more
        sizes = [0]
        for number, line in enumerate(map(bytes.strip, data.splitlines()), 1):
            if line.isdigit() and len(line) < 12:
                sizes.append(int(line))
            elif line:
                raise DataError(
                    f"read: {self.file.path}, line {number}: a query's size must be a whole "
                    f"number, but it is {line[:40].decode(errors='replace')!r}."
                )
        return np.cumsum(sizes)

    def mismatch(self, data: File, ends: Indices, found: str) -> DataError:
        return DataError(
            f"read: the queries in {self.file.path} add up to {ends[-1]:,} rows, but {data.path} "
            f"has {found}. Write the two files again, or remove the first."
        )


def find_queries(sample: Sequence[File], files: Sequence[File]) -> dict[str, Queries]:
    """For the path of each file, its queries. Empty if the `sample` shows that there are none."""
    if not any(for_each(_beside, sample)):
        return {}
    found, first = {}, 0
    for file, counted in zip(files, for_each(_counted, files), strict=True):
        found[file.path] = Queries(counted[0], first)
        first += counted[1]
    return found


def _beside(file: File) -> File | None:
    return next(filter(None, map(file.beside, SUFFIXES)), None)


def _counted(file: File) -> tuple[File, int]:
    if (sizes := _beside(file)) is None:
        raise DataError(
            f"read: {file.path}{SUFFIXES[0]} does not exist, but other files have their queries "
            "beside them. Add it, or read the files apart."
        )
    return sizes, len(Queries(sizes).ends()) - 1
