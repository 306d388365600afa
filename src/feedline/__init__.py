"""feedline turns raw files into training batches: one stream, on any number of ranks, resumable."""

from typing import TYPE_CHECKING

from feedline.api import concat, read, round_robin, sample, source, zip
from feedline.data.origin import Origin
from feedline.errors import (
    ArgumentError,
    DataError,
    DeniedError,
    FeedlineError,
    FeedlineWarning,
    LengthError,
    MissingExtraError,
    NotFoundError,
    StateError,
    StorageError,
    WorkerError,
)
from feedline.loader.loader import Loader
from feedline.loader.padding import Pad
from feedline.loader.source_rows import SourceRow
from feedline.loader.stats import Stats
from feedline.ops.mix.schedule import Schedule
from feedline.pipeline import Pipeline
from feedline.tabular.categories import Categories
from feedline.tabular.encoder import Encoder
from feedline.tabular.scale import Scale
from feedline.tabular.stateless import Hash, Log1p, Stack

if TYPE_CHECKING:
    from feedline import trees as trees
else:

    def __getattr__(name: str) -> object:
        """`fl.trees` loads XGBoost, so it is imported on first use."""
        if name == "trees":
            import feedline.trees

            return feedline.trees
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")


__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "Categories",
    "DataError",
    "DeniedError",
    "Encoder",
    "FeedlineError",
    "FeedlineWarning",
    "Hash",
    "LengthError",
    "Loader",
    "Log1p",
    "MissingExtraError",
    "NotFoundError",
    "Origin",
    "Pad",
    "Pipeline",
    "Scale",
    "Schedule",
    "SourceRow",
    "Stack",
    "StateError",
    "Stats",
    "StorageError",
    "WorkerError",
    "concat",
    "read",
    "round_robin",
    "sample",
    "source",
    "zip",
]
