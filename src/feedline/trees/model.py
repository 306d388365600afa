"""A trained model: the booster, and all that is needed to feed it as it was fed in training."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xgboost

from feedline.data.block import Block
from feedline.data.column import Column, compact
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import Identity, Transform
from feedline.errors import ArgumentError, StateError, unknown_format
from feedline.io.stores.local import LocalPath, local_path, read_whole, write_whole
from feedline.tabular.conversion import Category, Conversion
from feedline.trees.errors import short_message
from feedline.trees.matrices.builders import CPU
from feedline.trees.matrices.columns import (
    PrepareColumns,
    PreparedBlock,
    Roles,
    prepare_device_columns,
)
from feedline.trees.matrices.layout import FeatureLayout

FORMAT = 1
PREDICTION = "prediction"
_ATTRIBUTE = "feedline"
_PICKS_A_CLASS = ("multi:softmax", "binary:hinge")

History: TypeAlias = dict[str, dict[str, list[float]]]


class Model:
    """Give it to `map_batches` to add the column "prediction". Features are matched by name."""

    def __init__(
        self,
        booster: xgboost.Booster,
        history: History | None = None,
        layout: FeatureLayout | None = None,
    ) -> None:
        self.booster = booster
        self.history = history or {}
        """The score after each round, by evaluation set and metric."""
        self._layout = layout or FeatureLayout.of_names(booster)

    @property
    def layout(self) -> FeatureLayout:
        if self._layout is None:
            raise ArgumentError(
                "The model was trained on a ready-made matrix that has no feature names, or has "
                "categories of its own, so columns cannot be matched to it. Use its booster."
            )
        return self._layout

    @property
    def rounds(self) -> int:
        """The rounds that the booster holds. After early stopping, those up to the best."""
        return int(self.booster.num_boosted_rounds())

    @property
    def features(self) -> list[str]:
        """The columns that it reads."""
        return [feature.name for feature in self.layout.features]

    @property
    def categories(self) -> dict[str, list[Category]]:
        """For each categorical feature, its values in the order of their codes."""
        features = self.layout.features
        return {f.name: list(f.vocabulary.values) for f in features if f.kind == "category"}

    @property
    def classes(self) -> list[Category] | None:
        """If the label was categorical, its values in the order of the predicted probabilities."""
        label = self._layout and self._layout.label
        return list(label.vocabulary.values) if label and label.kind == "category" else None

    def __call__(self, batch: Any) -> dict[str, Any]:
        """A dict of columns, a data frame or an Arrow table, as a dict with "prediction" added."""
        return _Predict(self, alone=True).call(batch)

    def __repr__(self) -> str:
        return f"<Model: {self.rounds} rounds, {self.booster.num_features()} features>"

    def save(self, path: LocalPath) -> None:
        """Write one file, atomically: JSON, or XGBoost's binary JSON if the name ends in ".ubj".

        It is an XGBoost model, with the vocabularies and the history in an attribute.
        """
        write_model("save", local_path("path", path), self, {})

    @classmethod
    def load(cls, path: LocalPath) -> "Model":
        """Read a saved model or a checkpoint."""
        return read_model("load", local_path("path", path))[0]

    def _identity(self) -> Identity:
        """For the fingerprint of a function that uses the model."""
        layout = self._layout and self._layout.to_json()
        saved = bytes(self.booster.save_raw("ubj"))
        arguments = {"booster": saved, "history": self.history, "layout": layout}
        return Identity("model", arguments, None, {"booster": self.booster})

    def _as_transform(self) -> Transform:
        return _Predict(self, alone=False)


def write_model(operation: str, path: Path, model: Model, identity: Mapping[str, str]) -> None:
    """`identity` describes the run that a checkpoint belongs to."""
    layout = model._layout and model._layout.to_json()
    saved = {"format": FORMAT, "layout": layout, "history": model.history, "origin": identity}
    booster = model.booster.copy()
    booster.set_attr(**{_ATTRIBUTE: json.dumps(saved)})
    write_whole(operation, path, booster.save_raw("ubj" if path.suffix == ".ubj" else "json"))


def read_model(operation: str, path: Path) -> tuple[Model, dict[str, str]]:
    content = read_whole(operation, path)
    try:
        if not (content.startswith(b"{") and content.rstrip().endswith(b"}")):
            raise ValueError("it is cut short, or of another format")
        booster = xgboost.Booster(model_file=bytearray(content))
        if (text := booster.attr(_ATTRIBUTE)) is None:
            return Model(booster), {}
        booster.set_attr(**{_ATTRIBUTE: None})
        saved = json.loads(text)
        if (found := saved["format"]) == FORMAT:
            layout = saved["layout"] and FeatureLayout.from_json(saved["layout"])
            return Model(booster, saved["history"], layout), saved["origin"]
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(
            f"{operation}: {path} holds no model ({short_message(error):.200})."
        ) from error
    raise StateError(unknown_format(f"{operation}: {path}", found, FORMAT))


class _Predict(Conversion):
    name = "map_batches(Model)"
    writes: Projection = frozenset([PREDICTION])

    def __init__(self, model: Model, *, alone: bool) -> None:
        layout = self._layout = model.layout
        self._roles = layout.follow(
            Roles(None, tuple(model.features), base_margin=layout.base_margin)
        )
        needed = [feature.name for feature in layout.features if not feature.optional]
        self.reads = frozenset([*needed, *self._roles.others])
        self._classes = model.classes
        if self._classes is not None:
            objective = json.loads(model.booster.save_config())["learner"]["objective"]["name"]
            self._classes = self._classes if objective in _PICKS_A_CLASS else None
        self._booster, self._alone = model.booster, alone
        self._copies: dict[str, xgboost.Booster] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_copies": {}}

    def identity(self) -> Identity:
        model = Model(self._booster, None, self._layout)._identity()
        return Identity("map_batches", {"model": model}, None, {"classes": self._classes})

    def needs(self, projection: Projection) -> Projection:
        read = frozenset([*(self._roles.features or ()), *self._roles.others])
        return None if projection is None else (projection - {PREDICTION}) | read

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, PREDICTION]))

    def convert(self, block: Block) -> dict[str, Column]:
        columns = PrepareColumns(self.name, self._roles).convert(block)
        builder = prepare_device_columns(columns, self._roles, CPU)
        predicted = self._on(builder.device).inplace_predict(
            self._layout.stack(
                [PreparedBlock.packed(len(block), columns, self._roles.others)], builder
            ),
            base_margin=columns.get(self._layout.base_margin or ""),
            validate_features=False,
        )
        if self._classes is not None:
            picks = builder.host(predicted).astype(np.int64).tolist()
            predicted = compact([self._classes[pick] for pick in picks])
        return block.columns_with({PREDICTION: predicted})

    def _on(self, device: str) -> xgboost.Booster:
        """The engine has a worker for each core already, so there the booster gets one thread."""
        if self._alone and device == "cpu":
            return self._booster
        with _copying:
            if device not in self._copies:
                self._copies[device] = self._booster.copy()
                self._copies[device].set_param({"nthread": 1, "device": device})
            return self._copies[device]


_copying = threading.Lock()
