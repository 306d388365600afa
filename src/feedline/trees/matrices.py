"""`matrix`: a pipeline as an XGBoost matrix."""

from collections.abc import Iterable
from contextlib import closing

import xgboost

from feedline.errors import ArgumentError, check_int, check_rank
from feedline.io.stores.local import LocalPath, local_path
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import check_whole_pass
from feedline.runtime.workers import ExecutorChoice, check_workers
from feedline.trees.builders import Settings
from feedline.trees.intake import Intake, Storage
from feedline.trees.layout import Layout
from feedline.trees.roles import SPARSE, Roles


def matrix(
    pipeline: Pipeline,
    *,
    label: str,
    features: Iterable[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    ref: xgboost.DMatrix | None = None,
    device: str = "cpu",
    base_margin: str | None = None,
    categorical: Iterable[str] = (),
    sparse: Iterable[str] = SPARSE,
    missing: float | None = None,
    max_bin: int | None = None,
    external_memory: bool = False,
    scratch: LocalPath | None = None,
    batch_rows: int | None = None,
    seed: int = 0,
    executor: ExecutorChoice = "threads",
    workers: int | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> xgboost.DMatrix:
    """Run the pipeline once, and bin its rows into a `QuantileDMatrix` or into external memory.

    The table is never whole in memory. `features` are by default all other columns. With `group`,
    every query is whole. An evaluation set takes the training matrix as `ref`, and gets its
    features, vocabularies and bins. Within XGBoost's communicator, all workers must call this.

    >>> import feedline as fl
    >>> cars = fl.source([{"make": "Fiat", "age": 2, "price": 9}, {"make": "Audi", "price": 30}])
    >>> built = fl.trees.matrix(cars, label="price")
    >>> built.num_row(), built.feature_names, built.feature_types
    (2, ['make', 'age'], ['c', 'q'])
    """
    op = op_of(pipeline, "matrix")
    roles = Roles.checked(label, features, weight, group, base_margin, categorical, sparse, missing)
    check_whole_pass("matrix", op)
    check_workers(executor, workers)
    check_int("seed", seed, least=0)
    check_rank(rank, world_size)
    if max_bin is None:
        max_bin = getattr(ref, "max_bin", None) or Settings.max_bin
    settings = Settings(max_bin=check_int("max_bin", max_bin, least=2), ref=ref)
    storage = checked_storage(external_memory, scratch, batch_rows)
    roles.check("matrix", op.columns)
    layout = None if ref is None else layout_of(ref, "ref")
    followed = roles if layout is None else layout.follow(roles)
    with closing(Intake("matrix", followed, storage, device)) as intake:
        intake.read(op, seed, executor, workers, rank, world_size)
        return intake.build(settings, layout)


def checked_storage(
    external_memory: bool, scratch: LocalPath | None, batch_rows: int | None
) -> Storage:
    if not isinstance(external_memory, bool):
        raise ArgumentError(
            f"external_memory must be True or False, but it is {external_memory!r}. "
            "Name its folder with scratch."
        )
    return Storage(
        external_memory,
        None if scratch is None else local_path("scratch", scratch),
        None if batch_rows is None else check_int("batch_rows", batch_rows, least=1),
    )


def layout_of(built: object, argument: str) -> Layout:
    layout = getattr(built, "layout", None) or Layout.of_names(built)
    if layout is None:
        raise ArgumentError(
            f"{argument} must come from fl.trees, or be XGBoost's own with named numeric features, "
            f"but it is {built!r:.80}. Columns cannot be matched to it."
        )
    return layout
