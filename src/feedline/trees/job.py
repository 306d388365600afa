"""What every worker does, be it alone or one of many: read its share, join the others, train."""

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
from feedline.trees.boosting import Plan, Reports, Share, boost
from feedline.trees.builders import Settings
from feedline.trees.intake import Intake, Storage
from feedline.trees.matrices import layout_of
from feedline.trees.model import Model
from feedline.trees.roles import Roles


class Given(enum.Enum):
    FED = "the executor hands each worker its rows"
    TRAINING = "the training data, as an evaluation set"


Data: TypeAlias = Op | xgboost.DMatrix | Callable[[Share], xgboost.DMatrix] | Given


class Seat(NamedTuple):
    """One worker's place in the job."""

    rank: int = 0
    threads: int | None = None
    gpu: str | None = None
    fed: Iterable[tuple[str | None, pa.RecordBatch]] = ()
    """Rows for the data that is `Given.FED`, each time with its name."""


def operation(name: str | None) -> str:
    return "train" if name is None else f"train, evals[{name!r}]"


@dataclass(frozen=True)
class Job:
    plan: Plan
    data: Mapping[str | None, Data]
    """The training data under None, and then the evaluation sets."""
    roles: Roles
    storage: Storage
    device: str
    seed: int
    start: Model | None
    world_size: int = 1
    executor: ExecutorChoice = "threads"
    workers: int | None = None

    def run(
        self,
        seat: Seat,
        reports: Reports,
        together: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Model | None:
        """Matrices are built within `together`: outside it each worker would find its own bins."""
        device = f"cuda:{seat.gpu}" if seat.gpu and self.device == "cuda" else self.device
        params = {"nthread": seat.threads or 0, **self.plan.params}
        settings = Settings(device, int(params.get("max_bin", Settings.max_bin)), params["nthread"])
        with ExitStack() as stack:
            intakes = self._read(seat, device, stack)
            with together():
                train = self._matrix(None, intakes, seat, settings)
                settings = replace(settings, ref=train)
                names = [name for name in self.data if name is not None]
                evals = {name: self._matrix(name, intakes, seat, settings) for name in names}
                # XGBoost's name for the device, with the ordinal that was asked for.
                kind, _, ordinal = device.partition(":")
                kind = getattr(train, "device", kind)
                params["device"] = f"{kind}:{ordinal}" if ordinal else kind
                return boost(replace(self.plan, params=params), train, evals, self.start, reports)

    def _read(self, seat: Seat, device: str, stack: ExitStack) -> dict[str | None, Intake]:
        intakes = {}
        for name, data in self.data.items():
            if isinstance(data, Op) or data is Given.FED:
                roles = self.start.layout.follow(self.roles) if self.start else self.roles
                intake = Intake(operation(name), roles, self.storage, device)
                intakes[name] = stack.enter_context(closing(intake))
            if isinstance(data, Op):
                workers = seat.threads or self.workers
                intake.read(data, self.seed, self.executor, workers, seat.rank, self.world_size)
        for name, table in seat.fed:
            intakes[name].receive(table)
        return intakes

    def _matrix(
        self, name: str | None, intakes: Mapping[str | None, Intake], seat: Seat, settings: Settings
    ) -> xgboost.DMatrix:
        data: Any = self.data[name]
        if name in intakes and settings.ref is None:
            return intakes[name].build(settings, self.start.layout if self.start else None)
        if name in intakes:
            return intakes[name].build(settings, layout_of(settings.ref, "The training matrix"))
        if data is Given.TRAINING:
            data = settings.ref
        elif callable(data):
            try:
                data = data(Share(seat.rank, self.world_size, settings.ref))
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
