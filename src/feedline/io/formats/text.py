"""Plain text: a row a line, blank lines included, in the column `text`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from feedline.data.schema import Projection
from feedline.io.formats.base import Chunk, Fragment, Parsed
from feedline.io.formats.encoding import NOT_UTF8
from feedline.io.formats.records import TextFormat, line_bounds, slices, to_parse, undecodable


class Text(TextFormat):
    same_columns = True

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        yield from to_parse(_parse, self.cut(fragment, sizes)[1])


def _parse(offset: int, data: bytes) -> Parsed:
    bounds = line_bounds(data)
    starts, ends, codes = bounds[:-1], bounds[1:], np.frombuffer(data, np.uint8)
    for terminator in b"\n\r":
        ends = ends - ((ends > starts) & (codes[ends - 1] == terminator))
    bad = undecodable(data, bounds)
    good = np.delete(np.arange(len(starts)), bad)
    lines = slices(data, starts[good], ends[good], pa.large_string())
    row_errors = [(offset + int(starts[line]), NOT_UTF8) for line in bad]
    return Parsed({"text": lines}, offset + starts[good], row_errors)
