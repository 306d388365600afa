"""Where pickles that 0.1.0 made of a `Model` look for its layout."""

from feedline.trees.matrices.layout import Feature
from feedline.trees.matrices.layout import FeatureLayout as Layout

__all__ = ["Feature", "Layout"]
