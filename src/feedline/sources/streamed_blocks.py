"""From a chunk of a streamed file to a block: its origins, its folders' columns and its types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from feedline.core.block import Block, by_name
from feedline.core.order import Indices
from feedline.core.origin import Origins
from feedline.core.transform import Names
from feedline.formats.base import Chunk, Parsed
from feedline.formats.types import cast


class Read(NamedTuple):
    turn: int
    file: int
    block: Block
    offsets: Indices
    bad: Sequence[tuple[int, str]]


@dataclass(frozen=True)
class Finish:
    """Turns the chunks of one piece into blocks, on whichever worker parses them."""

    turn: int
    file: int
    base: int
    name: str
    salt: int
    types: Mapping[str, pa.DataType]
    constants: Mapping[str, pa.Scalar]

    def __call__(self, chunk: Chunk, needed: Names, always: tuple[str, ...]) -> Read:
        parsed = self._typed(self._with_constants(chunk()))
        origins = Origins.of(self.base + self.file, self.name, parsed.offsets, self.salt)
        block = Block(parsed.data, origins).only(needed)
        if always:
            block = block.select(always)
        return Read(self.turn, self.file, block, parsed.offsets, parsed.bad)

    def _with_constants(self, parsed: Parsed) -> Parsed:
        if not self.constants:
            return parsed
        columns = dict(by_name(parsed.data))
        for name, value in self.constants.items():
            columns.setdefault(name, pa.repeat(value, len(parsed.offsets)))
        return parsed._replace(data=columns)

    def _typed(self, parsed: Parsed) -> Parsed:
        if not isinstance(parsed.data, dict):  # The format has applied the types itself.
            return parsed
        columns = dict(parsed.data)
        misfits: dict[int, str] = {}
        for name, arrow_type in self.types.items():
            values = columns.get(name, [None] * len(parsed.offsets))
            columns[name], reasons = cast(name, values, arrow_type)
            misfits = reasons | misfits
        return parsed._replace(data=columns).without(misfits)
