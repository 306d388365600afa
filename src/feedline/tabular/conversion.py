"""The base of the transforms that encoders and models are, and of those that feed them."""

from abc import abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.block import Block, by_name
from feedline.data.column import Column
from feedline.data.origin import Origins
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import ArgumentError, DataError, no_such_column
from feedline.ops.map_batches import batch_columns
from feedline.tabular.values import Misfit


class Conversion(Transform):
    """A one-to-one transform whose misfits become row errors, which name the file and the row."""

    def identity(self) -> Identity:
        raise AssertionError(f"{self.name} ends a run, so its rows are never stored")

    @abstractmethod
    def convert(self, block: Block) -> dict[str, Column]: ...

    def apply(self, block: Block) -> Outcome:
        try:
            return Outcome(Block(self.convert(block), block.origins))
        except Misfit as misfit:
            return self.stop_at(block, misfit.row, str(misfit))

    def call(self, batch: Any) -> dict[str, Any]:
        """Convert a user's own batch. Columns that are not written come back untouched."""
        if isinstance(batch, pa.Table | pa.RecordBatch):
            batch = by_name(batch)
        if not hasattr(batch, "keys"):
            raise ArgumentError(
                f"A batch must be a dict of columns or a table, but it is {batch!r:.60}."
            )
        given = dict(batch)
        needed = self.needs(self.writes) or ()
        read = {name: cells for name, cells in given.items() if name in needed}
        try:
            data, rows = batch_columns(read)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{self.name}: {error}.") from None
        for name in sorted(set(self.reads or ()) - given.keys()):
            raise DataError(f"{self.name}: {no_such_column(name, list(map(str, given)))}")
        outcome = self.apply(Block(data, Origins.of(0, "", np.arange(rows), 0)))
        for row_error in outcome.row_errors:
            raise DataError(f"{self.name}: row {row_error.row}: {row_error.reason}.")
        for name, values in outcome.block.only(self.writes).columns.items():
            given[name] = values.to_pylist() if isinstance(values, pa.Array) else values
        return given
