"""`filter` by a `pyarrow.compute` expression."""

import re
from collections.abc import Hashable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.block import Block
from feedline.data.column import to_arrow
from feedline.data.schema import Projection
from feedline.data.transform import Identity, Outcome, Transform

_INDEX = "\0index"


class Where(Transform):
    """Keeps the rows for which the expression is true. Null is not true."""

    one_to_one = False
    drops_only = True
    writes: Projection = frozenset()

    def __init__(self, expression: pc.Expression) -> None:
        self.name = f"filter({' '.join(str(expression).split()):.60})"
        self._expression = expression
        self.reads = _fields(expression)

    def identity(self) -> Identity:
        return Identity("filter", {"expression": self._expression}, None)

    @property
    def code(self) -> Hashable:
        return Where

    def apply(self, block: Block) -> Outcome:
        try:
            tested = block if self.reads is None else block.select(sorted(self.reads))
            columns = {name: to_arrow(values) for name, values in tested.columns.items()}
            table = pa.table({**columns, _INDEX: np.arange(len(block))})
            kept = np.sort(table.filter(self._expression)[_INDEX].to_numpy())
        except pa.ArrowException as error:
            return self.stop_at(block, 0, str(error).splitlines()[0], error)
        return Outcome(block.take(kept), kept, events={"filtered": len(block) - len(kept)})


def _fields(expression: pc.Expression) -> Projection:
    """The columns that an expression uses, or None if that cannot be told.

    Arrow has no call for this, but lists them in the metadata of a pickled expression.
    """
    try:
        schema = pa.ipc.open_file(expression.__reduce__()[1][0]).schema
    except (pa.ArrowException, IndexError, TypeError):
        return None
    text = schema.to_string(truncate_metadata=False)
    names = re.findall(r"^field_ref: '(.*)'$", text, re.MULTILINE)
    return frozenset(names) if names and len(names) == text.count("field_ref: ") else None
