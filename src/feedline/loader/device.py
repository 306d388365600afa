"""Batches on a device. Workers send them ahead, so that copying overlaps the model's work."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ArgumentError, DataError, no_such_column, require, warn
from feedline.loader.device_jpeg import decoded
from feedline.media.image.geometry import PendingJpeg
from feedline.media.image.options import Normalize, mean_and_std

_MOST_CHANNELS = 4
"""With one mean for all channels, an axis this short is taken for them."""


def torch_module() -> Any:
    return require("torch", extra="torch", purpose="A batch of tensors")


class _Sent(NamedTuple):
    batch: Any
    arrived: Any
    """The CUDA event after the last copy."""


@dataclass(frozen=True)
class Device:
    target: Any
    affine: Mapping[str, tuple[Any, Any]]
    """For each column to normalize, the scale and the shift of its channels."""
    stream: Any = None

    @classmethod
    def checked(cls, device: Any, normalize: Mapping[str, Normalize] | None) -> "Device":
        torch = torch_module()
        try:
            target = torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise ArgumentError(
                f'device must be a torch device such as "cuda", but it is {device!r}.'
            ) from error
        if target.type == "cuda" and (target.index or 0) >= (found := torch.cuda.device_count()):
            raise ArgumentError(f"device is {device!r}, but torch finds {found} CUDA devices.")
        if not isinstance(normalize, Mapping | None):
            raise ArgumentError(
                f"normalize must be a dict from column to (mean, std), but it is {normalize!r}."
            )
        return cls(target, {name: _affine(name, pair) for name, pair in (normalize or {}).items()})

    def here(self) -> "Device":
        """Each thread has a current GPU of its own, so "cuda" is resolved before workers run."""
        torch, target, stream = torch_module(), self.target, None
        if target.type == "cuda":
            index = torch.cuda.current_device() if target.index is None else target.index
            target = torch.device("cuda", index)
            stream = torch.cuda.Stream(target)
        tensor = partial(torch.tensor, dtype=torch.float32, device=target)
        affine = {
            name: tuple(tensor(each).view(-1, 1, 1) for each in pair)
            for name, pair in self.affine.items()
        }
        return replace(self, target=target, affine=affine, stream=stream)

    def send(self, batch: Any) -> _Sent:
        """Start the copies, from pinned memory and on the side stream."""
        if self.stream is None:
            return _Sent(_each_leaf(batch, self._copied), None)
        cuda = torch_module().cuda
        maker = cuda.current_stream(self.target)

        def copied(leaf: Any) -> Any:
            # Wait only for a tensor made on the GPU, or all copies would queue behind the model.
            if getattr(leaf, "is_cuda", False):
                self.stream.wait_stream(maker)
            return self._copied(leaf)

        with cuda.stream(self.stream):
            batch = _each_leaf(batch, copied)
        return _Sent(batch, self.stream.record_event())

    def receive(self, sent: _Sent) -> Any:
        """Make the caller's stream wait for the copies. The caller itself does not wait.

        Images become floats only now, so that those in the queue take a quarter of the memory.
        """
        batch = sent.batch
        if sent.arrived is not None:
            stream = torch_module().cuda.current_stream(self.target)
            stream.wait_event(sent.arrived)
            batch = _each_leaf(batch, lambda leaf: _used_on(stream, leaf))
        for name, (scale, shift) in self.affine.items():
            if not isinstance(batch, MutableMapping) or name not in batch:
                known = list(batch) if isinstance(batch, Mapping) else []
                raise DataError(f"normalize: {no_such_column(name, known)}")
            batch[name] = _normalised(name, batch[name], scale, shift)
        return batch

    def _copied(self, leaf: Any) -> Any:
        torch = torch_module()
        if has_jpegs(leaf):
            return decoded(leaf, self.target, self._copied)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if self.stream is None:
            return leaf.to(self.target)
        # Torch keeps a pool of pinned buffers, and reuses one only after its copy has finished.
        return (leaf.pin_memory() if leaf.is_cpu else leaf).to(self.target, non_blocking=True)


def _each_leaf(value: Any, change: Callable[[Any], Any]) -> Any:
    """`collate` may return tensors in any nest of dicts, lists and tuples."""
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = _each_leaf(item, change)
        return changed
    if isinstance(value, list | tuple) and not has_jpegs(value):
        items = [item if isinstance(item, str) else _each_leaf(item, change) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return change(value)


def _used_on(stream: Any, leaf: Any) -> Any:
    """Without this, the side stream could reuse the memory while the model still reads it."""
    if getattr(leaf, "is_cuda", False):
        leaf.record_stream(stream)
    return leaf


def _affine(name: str, pair: Any) -> tuple[list[float], list[float]]:
    mean, std = mean_and_std(f"normalize[{name!r}]", pair)
    return (1 / (255 * std)).tolist(), (-mean / std).tolist()


def _normalised(name: str, images: Any, scale: Any, shift: Any, *, stacked: bool = True) -> Any:
    """Images or videos as normalized floats, with their channels first."""
    if isinstance(images, list):  # They differ in size.
        return [_normalised(name, image, scale, shift, stacked=False) for image in images]
    torch = torch_module()
    shape, dtype = tuple(getattr(images, "shape", ())), getattr(images, "dtype", type(images))
    axis = _channel_axis(shape, len(scale)) if len(shape) >= 3 else None
    guessed = axis is not None and len(scale) == 1 and shape[axis] > _MOST_CHANNELS
    if stacked and len(shape) == 3 and (guessed or axis == -3):  # Rows of height x width.
        axis = None
    if dtype != torch.uint8 or axis is None:
        raise DataError(
            f"normalize: column {name!r} must hold uint8 images, with an axis of as many channels "
            f"as there are means ({len(scale)}), first or last, but it holds {dtype} {shape}."
        )
    if guessed:
        warn(
            f"normalize: the shape of column {name!r} does not show where its channels are, so the "
            "last axis is taken for them. Give a mean and a std for each channel."
        )
    return torch.addcmul(shift, images.movedim(axis, -3), scale)


def _channel_axis(shape: tuple[int, ...], means: int) -> int | None:
    """Where both ends would fit, the channels are last, as the decoders give them."""
    if means > 1:
        return next((axis for axis in (-1, -3) if shape[axis] == means), None)
    return -3 if shape[-3] <= _MOST_CHANNELS < shape[-1] else -1


def has_jpegs(value: Any) -> bool:
    """Whether it is a column of JPEGs that are yet to be decoded on the device."""
    return isinstance(value, list) and any(isinstance(cell, PendingJpeg) for cell in value)
