"""Gradient-boosted trees: columns straight into XGBoost, locally, on Ray and on Spark."""

from feedline.errors import require

require("xgboost", extra="trees", purpose="fl.trees")

from feedline.trees.api import train  # noqa: E402
from feedline.trees.matrices.build import matrix  # noqa: E402
from feedline.trees.matrices.builders import (  # noqa: E402
    Batch,
    Builder,
    Settings,
)
from feedline.trees.model import Model  # noqa: E402
from feedline.trees.training.boosting import Share  # noqa: E402

__all__ = ["Batch", "Builder", "Model", "Settings", "Share", "matrix", "train"]
