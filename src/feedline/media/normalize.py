"""The `normalize` of `decode_image` and of the Loader: a mean and a std for each channel."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError

Normalize: TypeAlias = (
    bool | Literal["imagenet"] | tuple[float | Sequence[float], float | Sequence[float]]
)
"""True gives 0 to 1. A mean and a std, or ImageNet's, go on from there."""

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def mean_and_std(argument: str, given: Any, channels: int | None = None) -> NDArray[np.float64]:
    """Two lines of one number a channel."""
    named = isinstance(given, str) and given == "imagenet"
    try:
        mean, std = (0, 1) if given is True else _IMAGENET if named else given
        pair = np.array(np.broadcast_arrays(mean, std, np.empty(channels or 1))[:2], float)
        fits = pair.ndim == 2 and channels in (None, pair.shape[1])
        if fits and np.isfinite(pair).all() and (pair[1] > 0).all():
            return pair
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        f'{argument} must be True, "imagenet" (for colour) or (mean, std), each one number or one '
        f"a channel, with std above 0, but it is {given!r}."
    )
