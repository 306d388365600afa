"""What all sources of Python objects have in common."""

from collections.abc import Sequence
from typing import ClassVar, Literal, TypeAlias

from feedline.core.node import Node
from feedline.core.origin import Origin
from feedline.core.transform import Chain

Whereabouts: TypeAlias = Literal["here", "behind code", "in an engine"]

NAME = "<source>"


class InPython(Node):
    data_lies: ClassVar[Whereabouts] = "here"
    """Whether the source holds its data, which decides how a cache can notice a change in it."""

    @property
    def pending(self) -> list[Chain]:
        return [()]

    def origin(self, file: int, offset: int) -> Origin:
        return Origin(NAME, offset)

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"row {offset} of the source" for offset in offsets]
