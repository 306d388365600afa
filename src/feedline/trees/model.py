"""A trained model: the booster, and all that is needed to feed it as it was fed in training."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import xgboost
from numpy.typing import NDArray

from feedline.data.transform import Identity, Transform
from feedline.errors import ArgumentError, StateError, check_int, unknown_format, warn
from feedline.io.stores.local import LocalPath, local_path, read_whole, write_whole
from feedline.runtime.run import RunOptions
from feedline.runtime.workers import ExecutorChoice, check_workers
from feedline.tabular.conversion import Category
from feedline.trees.errors import short_message, translate_errors
from feedline.trees.matrices.layout import FeatureLayout
from feedline.trees.prediction import Predict, model_identity, predictions

FORMAT = 2
"""It adds sparse vectors. A model without them is still written as format 1."""
_KINDS_OF_FORMAT_1 = {"number", "vector", "category", "sparse"}
_ATTRIBUTE = "feedline"

History: TypeAlias = dict[str, dict[str, list[float]]]


class Model:
    """A trained model. `train` returns one, and `Model.load` reads one from a file.

    Call `predict` for an array of predictions. To add the column `prediction` instead, call the
    model on a batch, or give it to `map_batches` with `rowwise=True`. Features are always matched
    by name.

    Attributes:
        booster: XGBoost's own model.
        history: The evaluation scores, as `history[name][metric][round]`.
    """

    def __init__(
        self,
        booster: xgboost.Booster,
        history: History | None = None,
        layout: FeatureLayout | None = None,
    ) -> None:
        self.booster = booster
        self.history = history or {}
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
        """The rounds that the booster holds. After early stopping, these end with the best."""
        return int(self.booster.num_boosted_rounds())

    @property
    def features(self) -> list[str]:
        """The names of the columns that the model reads."""
        return [feature.name for feature in self.layout.features]

    @property
    def categories(self) -> dict[str, list[Category]]:
        """For each categorical feature, its values in the order of their codes."""
        features = self.layout.features
        return {f.name: list(f.vocabulary.values) for f in features if f.kind == "category"}

    @property
    def classes(self) -> list[Category] | None:
        """The classes in the order of their predicted probabilities, or None for a number."""
        label = self._layout and self._layout.label
        return list(label.vocabulary.values) if label and label.kind == "category" else None

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Return a batch as a dict of columns, with `prediction` added.

        Args:
            batch: A dict of columns, a data frame or an Arrow table.
        """
        return Predict(self.booster, self.layout, alone=True).call(batch)

    def predict(
        self,
        data: Any,
        *,
        rounds: int | None = None,
        seed: int = 0,
        executor: ExecutorChoice = "threads",
        workers: int | None = None,
    ) -> NDArray[Any]:
        """Return the prediction for each row, in the order of the rows, as one NumPy array.

        A pipeline's rows are never all in memory at once.

        Args:
            data: A pipeline, a data frame, an Arrow table, a dict of columns such as a Loader's
                batch, or a list of dicts.
            rounds: Use only the first so many rounds. None uses all.
            seed: The pipeline's seed.
            executor: Where the pipeline's steps run, as for `Loader`.
            workers: How many of those steps run at once, as for `Loader`.

        Example:
            >>> import feedline as fl
            >>> rows = fl.source([{"x": x, "size": "big" if x > 20 else "tiny"} for x in range(40)])
            >>> model = fl.trees.train({}, rows, label="size", rounds=5)
            >>> model.classes, model.predict({"x": [3, 37]}).round().tolist()
            (['big', 'tiny'], [1.0, 0.0])
        """
        check_int("seed", seed, least=0)
        check_workers(executor, workers)
        with translate_errors("predict"):
            booster = self._up_to(rounds)
            return predictions(booster, self.layout, data, RunOptions(executor, workers), seed)

    def _up_to(self, rounds: int | None) -> xgboost.Booster:
        if rounds is None:
            # The mark stays on a booster that is trained further, so it may be out of date.
            best = int(self.booster.attr("best_iteration") or self.rounds) + 1
            if best < self.rounds:
                warn(
                    f"predict: all {self.rounds} rounds are used, but XGBoost's early stopping "
                    f"found the first {best} best. Pass rounds={best}, or rounds={self.rounds}."
                )
            return self.booster
        if check_int("rounds", rounds, least=1) > self.rounds:
            raise ArgumentError(f"rounds is {rounds}, but the model has only {self.rounds}.")
        return self.booster if rounds == self.rounds else self.booster[:rounds]

    def __repr__(self) -> str:
        return f"<Model: {self.rounds} rounds, {self.booster.num_features()} features>"

    def save(self, path: LocalPath) -> None:
        """Write the model to one file, atomically.

        The file is an XGBoost model, with the vocabularies and the history in an attribute.

        Args:
            path: A local file. It is JSON, or XGBoost's binary JSON if the name ends in `.ubj`.
        """
        write_model("save", local_path("path", path), self, {})

    @classmethod
    def load(cls, path: LocalPath) -> "Model":
        """Read a saved model or a checkpoint.

        Args:
            path: A local file.
        """
        return read_model("load", local_path("path", path))[0]

    def _identity(self) -> Identity:
        """For the fingerprint of a function that uses the model."""
        return model_identity(self.booster, self.history, self._layout)

    def _as_transform(self) -> Transform:
        return Predict(self.booster, self.layout, alone=False)


def write_model(operation: str, path: Path, model: Model, identity: Mapping[str, str]) -> None:
    """`identity` describes the run that a checkpoint belongs to."""
    layout = model._layout and model._layout.to_json()
    kinds = {feature.kind for feature in model._layout.features} if model._layout else set()
    number = 1 if kinds <= _KINDS_OF_FORMAT_1 else FORMAT
    saved = {"format": number, "layout": layout, "history": model.history, "origin": identity}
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
        if (found := saved["format"]) in (1, FORMAT):
            layout = saved["layout"] and FeatureLayout.from_json(saved["layout"])
            return Model(booster, saved["history"], layout), saved["origin"]
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(
            f"{operation}: {path} holds no model ({short_message(error):.200})."
        ) from error
    raise StateError(unknown_format(f"{operation}: {path}", found, FORMAT))
