"""Gradient-boosted trees: columns straight into XGBoost, locally, on Ray and on Spark."""

from feedline.errors import require

require("xgboost", extra="trees", purpose="fl.trees")

from feedline.trees.batch import Batch  # noqa: E402
from feedline.trees.boosting import Share  # noqa: E402
from feedline.trees.builders import Builder, Settings  # noqa: E402
from feedline.trees.matrices import matrix  # noqa: E402
from feedline.trees.model import Model  # noqa: E402
from feedline.trees.training import train  # noqa: E402

__all__ = ["Batch", "Builder", "Model", "Settings", "Share", "matrix", "train"]
