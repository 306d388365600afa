"""feedline turns raw files into training batches: one stream, on any number of ranks, resumable."""

from feedline.core.errors import (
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
from feedline.core.origin import Origin
from feedline.loader.loader import Loader
from feedline.loader.stats import Stats
from feedline.pipeline import Pipeline
from feedline.starts import concat, read, round_robin, sample, source, zip

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "DataError",
    "DeniedError",
    "FeedlineError",
    "FeedlineWarning",
    "LengthError",
    "Loader",
    "MissingExtraError",
    "NotFoundError",
    "Origin",
    "Pipeline",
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
