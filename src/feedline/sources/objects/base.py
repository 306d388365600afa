"""The base classes of the sources that read Python objects."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from feedline.data.origin import Origin
from feedline.data.schema import ColumnNames
from feedline.data.transform import Identity
from feedline.order.spec import PYTHON_FILE
from feedline.plan.read import Source
from feedline.sources.class_names import ClassNames

DataLocation: TypeAlias = Literal["here", "behind code", "in an engine"]


class PythonSource(Source):
    kind: str
    """What it reads, as `cache/format1.py` knows it."""
    selected: ColumnNames = None
    """The `columns` argument, where that does more than choose among the data's columns."""
    data_lies: DataLocation = "here"
    """Whether the source holds its data, which decides how a cache can notice a change in it."""
    classes: ClassNames | None = None
    """Those that the object states."""

    @abstractmethod
    def content(self) -> object:
        """What the user gave: the data, or the code that makes it."""

    @abstractmethod
    def signature(self) -> str: ...

    def identity(self) -> Identity:
        arguments = {"obj": Content(self), "columns": self.schema.names, "selected": self.selected}
        return Identity("source", arguments, self.signature(), {"kind": self.kind})

    def class_names(self) -> ClassNames:
        return dict(self.classes or {})

    def describe(self) -> str:
        return self.signature()

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(PYTHON_FILE, offset) for offset in offsets]

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"row {offset} of the source" for offset in offsets]


class Content(NamedTuple):
    """Stands for `source.content()` in an identity, since getting that may run the user's code."""

    source: PythonSource
