"""Gradient-boosted trees: a pipeline's columns go straight into XGBoost, here, on Ray or on Spark.

This module needs the extra `trees`.
"""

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
