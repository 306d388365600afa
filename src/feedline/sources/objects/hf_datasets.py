"""The sources for the datasets of Hugging Face's `datasets` library, which is not imported."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from feedline.data.block import Columns
from feedline.data.schema import ColumnNames, Projection
from feedline.errors import ArgumentError, check_columns, listed
from feedline.order.indices import Indices, is_run
from feedline.order.spec import OrderSpec
from feedline.sources.class_names import of_features
from feedline.sources.objects.base import PythonSource, RandomAccessObject
from feedline.sources.objects.frames import frame_columns
from feedline.sources.objects.iterables import Replayed
from feedline.sources.objects.map_style import MapStyle
from feedline.sources.objects.values import is_a, mean_bytes

_TABLE_FORMATS = ("arrow", "pandas", "polars")


def open_hugging_face(dataset: Any, selected: ColumnNames) -> PythonSource | None:
    """The source for such a dataset, or None if the object is something else."""
    if (source := _source(dataset, selected)) is not None and dataset.features:
        source.classes = of_features(dataset.features.to_dict())
        if is_a(dataset, "datasets", "Dataset") and dataset.format["type"] == "custom":
            doubt = (
                "the dataset's transform may have changed the labels, and these are the names in "
                "its features"
            )
            source.classes = {path: c._replace(doubt=doubt) for path, c in source.classes.items()}
    return source


def _source(dataset: Any, selected: ColumnNames) -> PythonSource | None:
    if is_a(dataset, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise ArgumentError(
            f"source takes one split, but got all of {listed(dataset)}. "
            f"Pass dataset[{next(iter(dataset), 'train')!r}]."
        )
    if is_a(dataset, "datasets", "IterableDataset"):
        if getattr(dataset, "_distributed", None):
            raise ArgumentError(
                "source: the dataset is already split by node, and a Loader would share that out "
                "again. Pass the whole dataset on every rank."
            )
        check_columns("source", selected or (), dataset.column_names)
        return Replayed(dataset.__iter__, "IterableDataset", selected)
    if not is_a(dataset, "datasets", "Dataset"):
        return None
    form = dataset.format
    if form["type"] == "custom":
        return MapStyle(dataset, selected)
    shown = dataset.column_names if form["output_all_columns"] else form["columns"]
    names = tuple(name for name in dataset.column_names if name in shown)
    check_columns("source", selected or (), names)
    names = selected or names
    features = dataset.features
    if form["type"] in _TABLE_FORMATS or (
        form["type"] is None and all(_is_stored_as_is(features[name]) for name in names)
    ):
        return _ArrowDataset(dataset, names)
    return MapStyle(dataset.select_columns(list(names)), None, names)


def _is_stored_as_is(feature: Any) -> bool:
    """Whether the dataset gives the values as Arrow holds them. An image, for one, is decoded."""
    if isinstance(feature, Mapping):
        return all(map(_is_stored_as_is, feature.values()))
    if is_a(feature, "datasets", "List", "LargeList", "Sequence"):
        return _is_stored_as_is(feature.feature)
    return is_a(feature, "datasets", "Value", "ClassLabel") or not getattr(feature, "decode", True)


class _ArrowDataset(RandomAccessObject):
    """Rows that need no Python: they go from the dataset's Arrow table straight into blocks."""

    kind = "stored dataset"
    data_lies = "behind code"

    def __init__(self, dataset: Any, names: tuple[str, ...]) -> None:
        self._dataset = dataset.with_format("arrow").select_columns(list(names))
        super().__init__(len(dataset), names)

    def content(self) -> object:
        return self._dataset

    def row_bytes(self, order: OrderSpec) -> int:
        return mean_bytes(self._dataset[: order.sample_rows].to_pylist())

    def fetch(self, index: Indices, projection: Projection) -> Columns:
        names = [name for name in self._names or () if projection is None or name in projection]
        if not names:
            return {}
        rows = slice(int(index[0]), int(index[-1]) + 1) if is_run(index) else index.tolist()
        table: pa.Table = self._dataset[rows]
        # It comes as a chunk a row, which makes every later call on it slow.
        return frame_columns(table.select(names).combine_chunks())[0]
