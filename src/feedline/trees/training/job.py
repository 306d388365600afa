"""What every worker does, be it alone or one of many: read its shard, join the others, train."""

import enum
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import xgboost

from feedline.errors import ArgumentError, DataError, FeedlineError
from feedline.plan.logical import Op
from feedline.runtime.workers import ExecutorChoice
from feedline.trees.matrices.build import PendingMatrix, ScratchOptions, layout_of
from feedline.trees.matrices.builders import Settings
from feedline.trees.matrices.columns import Roles
from feedline.trees.matrices.cut_queries import warn_of_shared_queries
from feedline.trees.model import Model
from feedline.trees.training.boosting import BoostingPlan, Reporter, Share, boost


class Placeholder(enum.Enum):
    """Stands for data that is not in the job itself."""

    STREAMED = "the executor sends each worker its rows"
    TRAINING = "the training data, as an evaluation set"


Data: TypeAlias = Op | xgboost.DMatrix | Callable[[Share], xgboost.DMatrix] | Placeholder


class WorkerSlot(NamedTuple):
    """One worker's place in the job."""

    rank: int = 0
    threads: int | None = None
    gpu: str | None = None
    batches: Iterable[tuple[str | None, pa.RecordBatch]] = ()
    """Rows for the data that is `Placeholder.STREAMED`, each time with its name."""


def operation(name: str | None) -> str:
    """How an error names the training data, which is None, or an evaluation set."""
    return "train" if name is None else f"train, evals[{name!r}]"


@dataclass(frozen=True)
class TrainingJob:
    plan: BoostingPlan
    data: Mapping[str | None, Data]
    """The training data under None, and then the evaluation sets."""
    roles: Roles
    storage: ScratchOptions
    device: str
    seed: int
    start: Model | None
    world_size: int = 1
    executor: ExecutorChoice = "threads"
    workers: int | None = None

    def run(
        self,
        slot: WorkerSlot,
        reporter: Reporter,
        communicator: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Model | None:
        """Matrices are built in `communicator`: outside it each worker would find its own bins."""
        device = f"cuda:{slot.gpu}" if slot.gpu and self.device == "cuda" else self.device
        params = {"nthread": slot.threads or 0, **self.plan.params}
        settings = Settings(device, int(params.get("max_bin", Settings.max_bin)), params["nthread"])
        with ExitStack() as stack:
            pending = self._read(slot, device, stack)
            with communicator():
                train = self._matrix(None, pending, slot, settings)
                settings = replace(settings, ref=train)
                names = [name for name in self.data if name is not None]
                evals = {name: self._matrix(name, pending, slot, settings) for name in names}
                # XGBoost's name for the device, with the ordinal that was asked for.
                kind, _, ordinal = device.partition(":")
                kind = getattr(train, "device", kind)
                params["device"] = f"{kind}:{ordinal}" if ordinal else kind
                return boost(replace(self.plan, params=params), train, evals, self.start, reporter)

    def _read(
        self, slot: WorkerSlot, device: str, stack: ExitStack
    ) -> dict[str | None, PendingMatrix]:
        pending = {}
        for name, data in self.data.items():
            if isinstance(data, Op) or data is Placeholder.STREAMED:
                roles = self.start.layout.follow(self.roles) if self.start else self.roles
                matrix = PendingMatrix(operation(name), roles, self.storage, device)
                pending[name] = stack.enter_context(closing(matrix))
            if isinstance(data, Op):
                workers = slot.threads or self.workers
                matrix.read(data, self.seed, self.executor, workers, slot.rank, self.world_size)
        for name, table in slot.batches:
            pending[name].receive(table)
        ops = {name: data for name, data in self.data.items() if isinstance(data, Op)}
        for name in filter(None, ops) if None in ops and self.roles.group else ():
            shared = pending[name].query_ids & pending[None].query_ids
            warn_of_shared_queries(operation(name), ops[None], ops[name], self.roles.group, shared)
        return pending

    def _matrix(
        self,
        name: str | None,
        pending: Mapping[str | None, PendingMatrix],
        slot: WorkerSlot,
        settings: Settings,
    ) -> xgboost.DMatrix:
        data: Any = self.data[name]
        if name in pending and settings.ref is None:
            return pending[name].build(settings, self.start.layout if self.start else None)
        if name in pending:
            return pending[name].build(settings, layout_of(settings.ref, "The training matrix"))
        if data is Placeholder.TRAINING:
            data = settings.ref
        elif callable(data):
            try:
                data = data(Share(slot.rank, self.world_size, settings.ref))
            except FeedlineError:
                raise
            except Exception as error:
                problem = f"the function raised {type(error).__name__}: {error}"
                raise DataError(f"{operation(name)}: {problem}") from error
        if not isinstance(data, xgboost.DMatrix):
            raise ArgumentError(
                f"{operation(name)}: the function must give a DMatrix, but it gave {data!r:.60}. "
                "A worker without rows gives one of no rows."
            )
        self._check_ready_made(name, data, settings.ref)
        return data

    def _check_ready_made(
        self, name: str | None, data: xgboost.DMatrix, ref: xgboost.DMatrix | None
    ) -> None:
        if ref is None:
            earlier, layout = self.start and self.start._layout, getattr(data, "layout", None)
            if earlier and layout and not layout.extends(earlier):
                raise ArgumentError(
                    "train: the matrix has other features or categories than the model that is "
                    "continued. Pass the pipeline, which is then encoded as the model needs."
                )
        elif data is not ref and hasattr(data, "ref") and (data.ref and data.ref()) is not ref:
            raise ArgumentError(
                f"{operation(name)}: the matrix has bins of its own. Build it with ref= the "
                "training matrix."
            )
