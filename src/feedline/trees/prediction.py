"""Predictions, as a step of a pipeline or as one array."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import xgboost
from numpy.typing import NDArray

from feedline import scan
from feedline.api import source
from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import Identity
from feedline.errors import ArgumentError
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import apply, check_whole_pass
from feedline.runtime.run import RunOptions
from feedline.sources.objects.frames import is_frame
from feedline.sources.objects.values import is_a
from feedline.tabular.conversion import Category, Conversion, columns_in
from feedline.trees.matrices.builders import CPU
from feedline.trees.matrices.columns import (
    PrepareColumns,
    PreparedBlock,
    Roles,
    prepare_device_columns,
)
from feedline.trees.matrices.layout import FeatureLayout

PREDICTION = "prediction"
_PICKS_A_CLASS = ("multi:softmax", "binary:hinge")
_SLICE_VALUES = 1 << 21
_SPARSE_VALUES_A_ROW = 256
"""A guess, which only sizes the slices."""

_copying = threading.Lock()


def model_identity(
    booster: xgboost.Booster, history: Mapping[str, Any], layout: FeatureLayout | None
) -> Identity:
    saved = bytes(booster.save_raw("ubj"))
    arguments = {"booster": saved, "history": history, "layout": layout and layout.to_json()}
    return Identity("model", arguments, None, {"booster": booster})


class Predict(Conversion):
    """The step that adds the column `prediction`.

    `alone` says that the user calls it on a batch, and not a pipeline's workers.
    """

    name = "map_batches(Model)"
    writes: Projection = frozenset([PREDICTION])

    def __init__(self, booster: xgboost.Booster, layout: FeatureLayout, *, alone: bool) -> None:
        self._layout = layout
        names = tuple(feature.name for feature in layout.features)
        self._roles = layout.follow(Roles(None, names, base_margin=layout.base_margin))
        needed = [feature.name for feature in layout.features if not feature.optional]
        self.reads = frozenset([*needed, *self._roles.others])
        self.classes = _picked_classes(booster, layout)
        self._booster, self._alone = booster, alone
        self._copies: dict[str, xgboost.Booster] = {}
        # To XGBoost, the zeros with which a Loader pads sparse rows would be values.
        sparse = [feature.name for feature in layout.features if feature.kind == "sparse"]
        self._lengths = {n: f"{n}_length" for n in sparse if alone and f"{n}_length" not in names}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_copies": {}}

    def identity(self) -> Identity:
        model = model_identity(self._booster, {}, self._layout)
        return Identity("map_batches", {"model": model}, None, {"classes": self.classes})

    def needs(self, projection: Projection) -> Projection:
        read = {*(self._roles.features or ()), *self._roles.others, *self._lengths.values()}
        return None if projection is None else (projection - {PREDICTION}) | read

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, PREDICTION]))

    def convert(self, block: Block) -> dict[str, Column]:
        predicted = self._scores(block)
        if self.classes is not None:
            picks = column.cells(predicted)
            predicted = column.compact([self.classes[int(pick)] for pick in picks])
        return block.columns_with({PREDICTION: predicted})

    def _scores(self, block: Block) -> Any:
        columns = PrepareColumns(self.name, self._roles).convert(self._unpadded(block))
        builder = prepare_device_columns(columns, self._roles, CPU)
        prepared = PreparedBlock.packed(len(block), columns, self._roles.others)
        table = self._layout.stack([prepared], builder)
        margin = columns.get(self._layout.base_margin or "")
        if not column.on_device(table):  # Categories and sparse features are on the host.
            margin, builder = None if margin is None else builder.host(margin), CPU
        booster = self._on(builder.device)
        scores = booster.inplace_predict(table, base_margin=margin, validate_features=False)
        return scores if self.classes is None else builder.host(scores)

    def _unpadded(self, block: Block) -> Block:
        lists = {}
        for name, counts in self._lengths.items():
            padded, lengths = (column.dense(block.get(each)) for each in (name, counts))
            if padded is not None and padded.ndim == 2 and lengths is not None:
                real = np.arange(padded.shape[1]) < lengths[:, None]
                offsets = np.append(0, np.cumsum(real.sum(axis=1)))
                lists[name] = pa.LargeListArray.from_arrays(offsets, padded[real])
        return Block(block.columns_with(lists), block.origins) if lists else block

    def _on(self, device: str) -> xgboost.Booster:
        """The booster for a device. In a pipeline it gets one thread, as each core has a worker."""
        if self._alone and device == "cpu":
            return self._booster
        with _copying:
            if device not in self._copies:
                self._copies[device] = self._booster.copy()
                self._copies[device].set_param({"nthread": 1, "device": device})
            return self._copies[device]


def _picked_classes(booster: xgboost.Booster, layout: FeatureLayout) -> list[Category] | None:
    """The label's values, if what XGBoost predicts is the place of one among them."""
    if layout.label is None or layout.label.kind != "category":
        return None
    objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
    return list(layout.label.vocabulary.values) if objective in _PICKS_A_CLASS else None


class _Scores(Predict):
    """Gives XGBoost's numbers, on the host, and no other column."""

    name = "predict"

    def convert(self, block: Block) -> dict[str, Column]:
        return {PREDICTION: np.asarray(column.dense(self._scores(block)))}

    def needs(self, projection: Projection) -> Projection:
        return super().needs(frozenset())

    def columns(self, known: ColumnNames) -> ColumnNames:
        return (PREDICTION,)

    def of_no_rows(self) -> NDArray[Any]:
        """XGBoost gives one shape for no rows, however many outputs a row has."""
        one = self._layout.stack([PreparedBlock(1, {})], CPU)
        scores: NDArray[Any] = self._booster.inplace_predict(one, validate_features=False)
        return scores[:0]


def predictions(
    booster: xgboost.Booster, layout: FeatureLayout, data: Any, options: RunOptions, seed: int
) -> NDArray[Any]:
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        data = source(data)
    step = _Scores(booster, layout, alone=not isinstance(data, Pipeline))
    if isinstance(data, Pipeline):
        op = op_of(data, "predict")
        check_whole_pass("predict", op)
        with closing(scan.blocks(apply(op, step), options, seed)) as blocks:
            parts = [block.columns[PREDICTION] for block in blocks]
    else:
        parts = [block.columns[PREDICTION] for block in _in_slices(step, layout, data)]
    scores = np.concatenate(parts) if parts else step.of_no_rows()
    if step.classes is None:
        return scores
    classes = column.to_numpy(step.classes)
    if classes is None:
        classes = np.array(step.classes, object)
    predicted: NDArray[Any] = classes[scores.astype(np.intp)]
    return predicted


def _in_slices(step: Predict, layout: FeatureLayout, data: Any) -> Iterator[Block]:
    if isinstance(data, list | tuple) and not data:
        return
    if not (is_frame(data) or isinstance(data, Mapping) or hasattr(data, "iloc")):
        raise ArgumentError(
            "predict takes a pipeline, a data frame, an Arrow table, a dict of columns or a list "
            f"of dicts, but got a {type(data).__name__}. Features are matched by name: name an "
            "array's columns with fl.source(array, columns=[...]), and of a Loader pass its "
            "pipeline or a batch."
        )
    given = {str(name): values for name, values in columns_in(data).items()}
    if is_a(data, "pandas", "DataFrame"):  # `source` makes columns of these, and so features.
        named = [name for name in data.index.names if name is not None]
        given = {str(name): data.index.get_level_values(name) for name in named} | given
    width = sum(
        _SPARSE_VALUES_A_ROW if f.kind.startswith("sparse") else f.width for f in layout.features
    )
    rows = max(1, _SLICE_VALUES // max(width, 32))
    for start in range(0, step.count_rows(given), rows):
        yield step.on_rows(given, slice(start, start + rows))
