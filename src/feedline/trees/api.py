"""`train`: checks its arguments, and runs one job here, on Ray or on Spark."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xgboost

from feedline.errors import ArgumentError, check_int, listed
from feedline.io.stores.local import LocalPath, local_path
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import check_whole_pass
from feedline.plan.logical import Op
from feedline.runtime.workers import check_workers
from feedline.sources.objects.values import is_a
from feedline.trees.cluster.driver import Launcher, train_on
from feedline.trees.matrices.build import ScratchOptions
from feedline.trees.matrices.builders import builder_for
from feedline.trees.matrices.columns import SPARSE, Roles
from feedline.trees.matrices.cut_queries import warn_of_split_by_row
from feedline.trees.model import Model
from feedline.trees.training.boosting import BoostingPlan, plain_name
from feedline.trees.training.job import Data, Placeholder, TrainingJob, WorkerSlot, operation
from feedline.trees.training.monitor import Monitor, in_checkpoint_order, run_identity


def train(
    params: Mapping[str, Any],
    pipeline: Any,
    *,
    label: str | None = None,
    features: Iterable[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    evals: Mapping[str, Any] | None = None,
    rounds: int = 100,
    executor: Any = None,
    workers: int = 1,
    base_margin: str | None = None,
    categorical: Iterable[str] = (),
    sparse: Iterable[str] = SPARSE,
    missing: float | None = None,
    early_stopping: int | None = None,
    maximize: bool | None = None,
    objective: Callable[..., Any] | None = None,
    metric: Callable[..., Any] | None = None,
    callbacks: Sequence[xgboost.callback.TrainingCallback] = (),
    start_from: Model | xgboost.Booster | None = None,
    checkpoint: LocalPath | None = None,
    checkpoint_every: int = 10,
    max_restarts: int = 2,
    timeout: float = 300,
    device: str | None = None,
    external_memory: bool = False,
    scratch: LocalPath | None = None,
    batch_rows: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Model:
    """Train XGBoost for regression, classification or ranking, here or on a cluster.

    The pipeline runs once, and its table is never whole in memory.

    Args:
        params: XGBoost's parameters.
        pipeline: The training data: a pipeline or a Spark DataFrame. Without `label`, it may also
            be a `DMatrix`, or a function that takes a `Share` and returns that worker's `DMatrix`.
        label: The column to predict. Strings become classes.
        features: The columns to learn from. None is all columns that have no other role.
        weight: The column of weights. For ranking, all rows of a query must have the same.
        group: The column of query ids, for ranking. Each query is kept whole, in whatever order its
            rows come.
        evals: Evaluation sets by name, each of a kind that `pipeline` takes.
        rounds: The number of boosting rounds.
        executor: `"ray"` or a Spark session distributes the training itself. Other executors run
            only the pipeline's steps. None trains in this process, or on a DataFrame's session.
        workers: The number of workers of that executor.
        base_margin: The column of base margins.
        categorical: Columns of numbers that are to be categories. Strings always are.
        sparse: The two columns of sparse features: their indices, and their values.
        missing: A number that stands for a missing value, besides null and NaN.
        early_stopping: Stop after this many rounds in which the last metric of the last
            evaluation set has not improved. The model keeps the rounds up to the best.
        maximize: Whether a higher value of that metric is better. None goes by its name.
        objective: A function for XGBoost's `obj`.
        metric: A function for XGBoost's `custom_metric`.
        callbacks: XGBoost's `callbacks`.
        start_from: A model to which `rounds` more are added.
        checkpoint: A local file that is written during training. A rerun goes on from it.
        checkpoint_every: The rounds between two checkpoints.
        max_restarts: How often all workers start again from the last checkpoint, after one of
            them is lost.
        timeout: The seconds of silence after which a worker counts as lost.
        device: The device to train on. None is that of `params`, or else `"cpu"`.
        external_memory: Whether the matrix stays on disk.
        scratch: The folder for temporary files. None is the system's.
        batch_rows: The rows that XGBoost gets at a time, which make a page in external memory.
            None chooses them by their size.
        seed: The pipeline's seed. XGBoost's own is in `params`.
        progress: Whether to show a progress bar. None shows it on a terminal.

    Example:
        >>> import feedline as fl
        >>> rows = fl.source([{"x": x, "size": "big" if x > 20 else "small"} for x in range(40)])
        >>> model = fl.trees.train({"objective": "multi:softmax"}, rows, label="size", rounds=5)
        >>> model({"x": [3, 37]})["prediction"]
        ['small', 'big']
    """
    given: dict[str | None, Any] = {None: pipeline}
    given.update(_checked_evals(evals, pipeline).items())
    frames = {name: data for name, data in given.items() if is_a(data, "pyspark", "DataFrame")}
    data = {
        name: Placeholder.STREAMED if name in frames else _data(name, d)
        for name, d in given.items()
    }
    roles = Roles()
    if frames or any(isinstance(each, Op) for each in data.values()):
        roles = Roles.checked(
            label, features, weight, group, base_margin, categorical, sparse, missing
        )
    for name, each in data.items():
        if isinstance(each, Op):
            roles.check(operation(name), each.columns)
    warn_of_split_by_row("train", [d for d in data.values() if isinstance(d, Op)], roles.group)
    params = _checked_params(params, roles, converted=not _ready_made(data[None]))
    if early_stopping is not None and not evals:
        raise ArgumentError("early_stopping needs an evaluation set to watch. Pass evals.")
    if not (isinstance(timeout, numbers.Real) and timeout >= 2):
        raise ArgumentError(f"timeout must be at least 2 seconds, but it is {timeout!r}.")
    check_int("max_restarts", max_restarts, least=0)
    check_int("checkpoint_every", checkpoint_every, least=1)

    start = _checked_start(start_from)
    if isinstance(training := data[None], Op):  # Here, since nobody sees a remote worker's warning.
        followed = start.layout.follow(roles) if start else roles
        followed.warn_of_indexes(training.properties.schema)
    path = None if checkpoint is None else local_path("checkpoint", checkpoint)
    if executor is None and frames:
        executor = next(iter(frames.values())).sparkSession
    remote = executor == "ray" or is_a(executor, "pyspark", "SparkSession")
    plan = BoostingPlan(
        params,
        start.rounds if start else 0,
        check_int("rounds", rounds, least=1),
        None if early_stopping is None else check_int("early_stopping", early_stopping, least=1),
        maximize,
        objective,
        metric,
        tuple(callbacks),
        checkpoint_every if path or (remote and max_restarts) else None,
    )
    storage = ScratchOptions.checked(external_memory, scratch, batch_rows)
    device = device or params.get("device", "cpu")
    device = device.replace("gpu", "cuda", 1) if str(device).startswith("gpu") else device
    job = TrainingJob(plan, data, roles, storage, device, check_int("seed", seed, least=0), start)
    job = _placed(job, executor, check_int("workers", workers, least=1), remote, bool(frames))

    job = in_checkpoint_order(job, path)
    monitor = Monitor(path, run_identity(job) if path else {}, start)
    model = monitor.latest
    if plan.remaining(model):
        with monitor.progress_bar(rounds, progress):
            if remote:
                launcher = _launcher(executor, job, frames, timeout)
                model = train_on(launcher, job, monitor, max_restarts, timeout)
            else:
                model = replace(job, start=model).run(WorkerSlot(), monitor)
        assert model is not None
        monitor.checkpoint(model)
    assert model is not None
    return plan.result(model)


def _placed(
    job: TrainingJob, executor: Any, workers: int, remote: bool, frames: bool
) -> TrainingJob:
    if frames and not is_a(executor, "pyspark", "SparkSession"):
        raise ArgumentError(
            f"train: a Spark DataFrame is trained on by Spark, but executor is {executor!r}. "
            "Leave it out, or pass fl.source(frame)."
        )
    if remote:
        if any(isinstance(each, xgboost.DMatrix) for each in job.data.values()):
            raise ArgumentError(
                "train: a DMatrix cannot be shared out. Pass a function that makes each worker's."
            )
        return replace(job, world_size=workers)
    builder_for(job.device)
    if executor is None and workers > 1:
        raise ArgumentError(
            f'workers is {workers}, but there is no executor. Pass executor="ray" or a Spark '
            "session. On one machine, one worker already uses every core."
        )
    if executor is None:
        return job
    check_workers(executor, workers)
    return replace(job, executor=executor, workers=workers)


def _launcher(
    executor: Any, job: TrainingJob, frames: Mapping[Any, Any], timeout: float
) -> Launcher:
    """Each module imports its engine, which is optional."""
    if executor == "ray":
        from feedline.trees.cluster.ray import RayLauncher

        return RayLauncher(job, timeout)
    from feedline.trees.cluster.spark import SparkLauncher

    return SparkLauncher(executor, job, frames)


def _ready_made(data: Data) -> bool:
    return isinstance(data, xgboost.DMatrix) or callable(data)


def _data(name: str | None, given: Any) -> Data:
    if isinstance(given, Pipeline):
        op = op_of(given, "train")
        check_whole_pass(operation(name), op)
        return op
    if given is not Placeholder.TRAINING and not _ready_made(given):
        raise ArgumentError(
            f"{operation(name)}: the data must be a pipeline, a Spark DataFrame, a DMatrix or a "
            f"function that makes one, but it is a {type(given).__name__}. Wrap it in fl.source."
        )
    data: Data = given
    return data


def _checked_evals(evals: object, training: object) -> dict[str, Any]:
    evals = {} if evals is None else evals
    if not isinstance(evals, Mapping) or not all(isinstance(n, str) and n for n in evals):
        raise ArgumentError(
            f'evals must be a dict by name, as in {{"valid": pipeline}}, but it is {evals!r:.60}.'
        )
    if len(set(map(plain_name, evals))) < len(evals):
        raise ArgumentError(f"evals has names that differ only in punctuation: {listed(evals)}.")
    if callable(training):  # One function may make both, and tell them apart by `ref`.
        return dict(evals)
    return {
        name: Placeholder.TRAINING if data is training else data for name, data in evals.items()
    }


def _checked_params(params: object, roles: Roles, *, converted: bool) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise ArgumentError(f"params must be a dict for XGBoost, but it is {params!r:.60}.")
    params = {"objective": "rank:ndcg", **params} if roles.group else dict(params)
    if not isinstance(params.get("objective", ""), str):
        raise ArgumentError('params["objective"] must be a name. Pass a function as objective=.')
    if converted and params.get("objective", "").startswith("rank:") and roles.group is None:
        raise ArgumentError(
            f"The objective is {params['objective']!r}, but there is no group, so all rows would "
            "be one query. Name the column of query ids as group."
        )
    for key, values in {"tree_method": ("exact", "approx"), "booster": ("gblinear",)}.items():
        if converted and params.get(key) in values:
            raise ArgumentError(
                f"params[{key!r}] is {params[key]!r}, which needs raw values, but rows are binned "
                "as they are read. Leave it out, or pass a ready-made DMatrix."
            )
    return params


def _checked_start(start_from: object) -> Model | None:
    """Without its history: that of the new run starts at its own first round."""
    if isinstance(start_from, Model):
        return Model(start_from.booster, None, start_from._layout)
    if isinstance(start_from, xgboost.Booster):
        return Model(start_from)
    if start_from is not None:
        raise ArgumentError(
            f"start_from must be a model, but it is {start_from!r:.60}. "
            "Read a file with fl.trees.Model.load."
        )
    return None
