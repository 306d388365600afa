"""Writes finished pixels into a batch: with channels first or last, as bytes or as floats."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.media.image.geometry import Pixels
from feedline.media.image.options import PixelOptions, mean_and_std


@dataclass(frozen=True)
class PixelLayout:
    channels: int
    channels_first: bool
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    @classmethod
    def checked(cls, options: PixelOptions, *, gray: bool) -> "PixelLayout":
        channels, channels_first = 1 if gray else 3, options["channels_first"]
        normalize: Any = options["normalize"]
        if normalize is False or normalize is None:
            return cls(channels, channels_first, None, None)
        mean, std = mean_and_std("normalize", normalize, channels)
        return cls(channels, channels_first, tuple(mean.tolist()), tuple(std.tolist()))

    def empty(self, size: tuple[int, ...], *rows: int) -> NDArray[Any]:
        """Allocate an image of this height and width. `rows` are further axes in front."""
        shape = (self.channels, *size) if self.channels_first else (*size, self.channels)
        return np.empty((*rows, *shape), np.uint8 if self.mean is None else np.float32)

    def write(self, pixels: Pixels, out: NDArray[Any]) -> None:
        planes = out if self.channels_first else out.transpose(2, 0, 1)
        # NumPy is several times faster along a line of one channel than across a pixel's three.
        if self.mean is not None:
            for channel, table in enumerate(self._tables):
                planes[channel] = table.take(pixels[..., channel])
        elif self.channels_first or pixels.strides[1] == self.channels:
            planes[...] = pixels.transpose(2, 0, 1)
        elif pixels[:, ::-1, ::-1].flags.c_contiguous and not pixels[0].size % 8:
            # Each line runs backwards in memory, so eight bytes can be turned round at a time.
            words = pixels[:, ::-1, ::-1].reshape(len(out), -1).view(">u8")
            out.reshape(len(out), -1).view("<u8")[...] = words[:, ::-1]
        else:
            for channel in range(self.channels):
                planes[channel] = pixels[..., channel]

    @cached_property
    def _tables(self) -> NDArray[np.float32]:
        """What each of the 256 levels becomes, by channel."""
        mean, std = np.array([self.mean, self.std])[..., None]
        tables: NDArray[np.float32] = ((np.arange(256) / 255 - mean) / std).astype(np.float32)
        return tables
