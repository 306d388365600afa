"""Boosting on finished matrices, with their history, early stopping and checkpoints."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import xgboost

from feedline.errors import ArgumentError, DataError, listed
from feedline.trees import collective
from feedline.trees.errors import translate_errors
from feedline.trees.matrices.layout import FeatureLayout
from feedline.trees.model import History, Model

_HIGHER_IS_BETTER = re.compile(r"(auc|aucpr|pre|map|ndcg|ams|interval-regression-accuracy)\b")


class Share(NamedTuple):
    """What `train` passes to a function that makes one worker's matrix."""

    rank: int
    """This worker's number, from 0."""
    world_size: int
    """The number of workers."""
    ref: xgboost.DMatrix | None = None
    """For an evaluation set, this worker's training matrix. None for the training data."""


class Reporter(Protocol):
    """Receives the progress and the checkpoints of training, from one of the workers."""

    def round(self, done: int, scores: Mapping[str, float]) -> None: ...

    def checkpoint(self, model: Model) -> None: ...


@dataclass(frozen=True)
class BoostingPlan:
    params: Mapping[str, Any]
    first: int
    """The rounds of the model that is continued."""
    rounds: int
    early_stopping: int | None = None
    maximize: bool | None = None
    objective: Callable[..., Any] | None = None
    metric: Callable[..., Any] | None = None
    callbacks: Sequence[xgboost.callback.TrainingCallback] = ()
    checkpoint_every: int | None = None

    def best(self, history: History) -> tuple[int, int]:
        """The rounds up to the best score, and the rounds since.

        It goes by the history alone, so that a resumed run stops where an unbroken one does.
        """
        metric, scores = list(list(history.values())[-1].items())[-1]
        higher = bool(_HIGHER_IS_BETTER.match(metric)) if self.maximize is None else self.maximize
        best = 1 + scores.index((max if higher else min)(scores))
        return best, len(scores) - best

    def stops(self, history: History) -> bool:
        return bool(
            self.early_stopping and history and self.best(history)[1] >= self.early_stopping
        )

    def remaining(self, start: Model | None) -> int:
        if start is None:
            return self.rounds
        return 0 if self.stops(start.history) else max(0, self.first + self.rounds - start.rounds)

    def result(self, model: Model) -> Model:
        """The model without the rounds after the best, set to predict on this machine's CPUs."""
        history = {
            name: {metric: scores[: self.rounds] for metric, scores in metrics.items()}
            for name, metrics in model.history.items()
        }
        last = self.first + (self.best(history)[0] if self.early_stopping else self.rounds)
        with translate_errors("train"):
            booster = model.booster[:last] if last < model.rounds else model.booster
            booster.set_param({"nthread": self.params.get("nthread", 0), "device": "cpu"})
        return Model(booster, history, model._layout)


def boost(
    plan: BoostingPlan,
    train: xgboost.DMatrix,
    evals: Mapping[str, xgboost.DMatrix],
    start: Model | None,
    reporter: Reporter,
) -> Model | None:
    """Every worker calls this. One of them reports, and gets the model."""
    rows = collective.gather(train.num_row())
    if not any(rows):
        raise DataError("train: there are no rows.")
    # The booster of a worker without rows may lack the feature names.
    is_reporter = collective.rank() == next(rank for rank, count in enumerate(rows) if count)
    layout: FeatureLayout | None = getattr(train, "layout", None)
    classes = layout.label.vocabulary.values if layout and layout.label else []
    params = _completed(plan, train, classes)
    watch = _HistoryCallback(plan, list(evals), start, layout, reporter if is_reporter else None)
    with translate_errors("train"):
        booster = xgboost.train(
            params,
            train,
            plan.remaining(start),
            evals=[(each, plain_name(name)) for name, each in evals.items()],
            obj=plan.objective,
            custom_metric=plan.metric,
            xgb_model=start and start.booster,
            callbacks=[watch, *copy.deepcopy(plan.callbacks)],
            verbose_eval=False,
        )
    return Model(booster, watch.history, layout) if is_reporter else None


def plain_name(name: str) -> str:
    """XGBoost parses its own log, and splits it at dashes, colons and spaces."""
    return re.sub(r"[-:\s]", "_", name)


def _completed(
    plan: BoostingPlan, train: xgboost.DMatrix, classes: Sequence[object]
) -> dict[str, Any]:
    """The parameters, with those that the label implies."""
    params = dict(plan.params)
    if classes and plan.objective is None:
        usual = "binary:logistic" if len(classes) == 2 else "multi:softprob"
        family = params.setdefault("objective", usual).partition(":")[0]
        if family != "multi" and (family != "binary" or len(classes) != 2):
            raise ArgumentError(
                f"train: the label has {len(classes)} classes ({listed(classes, 5)}), but the "
                f"objective is {params['objective']!r}. Use {usual!r}, or make the label a number."
            )
    if params.get("objective", "").startswith("multi:") and "num_class" not in params:
        largest = max(collective.gather(float(train.get_label().max(initial=1))))
        params["num_class"] = max(len(classes), int(largest) + 1)
    return params


class _HistoryCallback(xgboost.callback.TrainingCallback):
    def __init__(
        self,
        plan: BoostingPlan,
        names: list[str],
        start: Model | None,
        layout: FeatureLayout | None,
        reporter: Reporter | None,
    ) -> None:
        super().__init__()
        self._plan, self._names, self._layout, self._reporter = plan, names, layout, reporter
        self.history: History = copy.deepcopy(start.history) if start else {}

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        latest = {}
        for name in self._names:
            for metric, scores in evals_log.get(plain_name(name), {}).items():
                self.history.setdefault(name, {}).setdefault(metric, []).append(float(scores[-1]))
                latest[f"{name} {metric}"] = float(scores[-1])
        if self._plan.early_stopping and not self.history:
            raise ArgumentError('train: early_stopping has no metric. Set params["eval_metric"].')
        if self._reporter is not None:
            done, every = model.num_boosted_rounds() - self._plan.first, self._plan.checkpoint_every
            self._reporter.round(done, latest)
            if every and done % every == 0:
                self._reporter.checkpoint(Model(model, self.history, self._layout))
        return self._plan.stops(self.history)
