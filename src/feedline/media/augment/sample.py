"""Brings a row's cells into the one layout that transforms get, and their results back.

Cells are copied, since a transform may work in place, while a cell may belong to the user's data or
to another view.
"""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Row
from feedline.media.image.geometry import PendingJpeg
from feedline.ops.map import WrongResult
from feedline.order.indices import Indices
from feedline.sources.objects.values import is_a

ROLES = ("image", "video", "mask", "masks", "boxes", "labels", "keypoints", "metadata")
PICTURES = ("image", "video")
_MOST_CHANNELS = 4
"""Unless the user says where the channels are, only an axis this short is taken for them."""


class Augmented(NamedTuple):
    """What a library made of an `AugmentSample`."""

    cells: dict[str, Any]
    """All columns but the labels. Keypoints have only x and y."""
    kept: dict[str, Indices]
    """For "boxes" and "keypoints", which of those that went in have come out."""


@dataclass
class AugmentSample:
    """One row's cells, checked and copied. `roles` says what each column holds."""

    roles: Mapping[str, str]
    cells: dict[str, Any] = field(default_factory=dict)
    """Pictures are PIL images, or have their channels last. Masks have height and width last.
    Boxes and keypoints are float32, and keypoints have only x and y. Labels are not here."""
    metadata: dict[str, Any] = field(default_factory=dict)
    size: tuple[int, int] = (0, 0)
    _given: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, row: Row, roles: Mapping[str, str], channels_first: Mapping[str, bool | None]
    ) -> "AugmentSample":
        sample = cls(roles)
        for name in roles:
            if row.get(name) is None:
                raise ValueError(f"column {name!r} is null or absent")
        pictures = sample.named(*PICTURES)
        for name in pictures:
            sample.cells[name] = _picture(name, roles[name], row[name], channels_first[name])
        sample.size = _size(sample.cells[pictures[0]])
        for name in sample.named("mask", "masks"):
            sample._add_mask(name, row[name])
        for name in sample.named("boxes", "keypoints"):
            sample._add_coordinates(name, row[name])
        for name in sample.named("labels"):
            sample._given[name] = row[name]
        sample.metadata = {name: copy.deepcopy(row[name]) for name in sample.named("metadata")}
        sample._check_counts()
        return sample

    def named(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def _add_mask(self, name: str, cell: Any) -> None:
        role, mask = self.roles[name], _array(cell)
        if role == "masks" and not mask.size:
            mask = np.zeros((0, *self.size), mask.dtype if mask.ndim == 3 else np.uint8)
        self._given[name] = mask
        if self._has_channels_last(name):
            mask = np.moveaxis(mask, -1, 0)
        if mask.shape[-2:] != self.size or mask.ndim not in ((2, 3) if role == "mask" else (3,)):
            raise ValueError(
                f"column {name!r} has the shape {self._given[name].shape}, which does not fit "
                f"{'a mask' if role == 'mask' else 'a stack of masks'} for an image of "
                f"{self.size[0]} x {self.size[1]}"
            )
        # Neither library has kernels for bool, and for most types of integer.
        usual = mask.dtype in (np.uint8, np.float32, np.float64)
        dtype = {"b": np.uint8, "f": np.float32}.get(mask.dtype.kind, np.int32)
        self.cells[name] = mask.astype(mask.dtype if usual else dtype, order="C")
        if mask.dtype.kind in "iu" and mask.itemsize >= 4 and (self.cells[name] != mask).any():
            raise ValueError(f"column {name!r} has ids that do not fit int32")

    def _has_channels_last(self, name: str) -> bool:
        shape = self._given[name].shape
        return self.roles[name] == "mask" and len(shape) == 3 and shape[:2] == self.size

    def _add_coordinates(self, name: str, cell: Any) -> None:
        if is_a(cell, "torchvision", "BoundingBoxes") and cell.format.name != "XYXY":
            raise WrongResult(
                f"column {name!r} must hold x1, y1, x2, y2, but its format is {cell.format.name}. "
                'Convert it first, with ConvertBoundingBoxFormat("XYXY")'
            )
        values, boxes = np.array(as_cell(cell), np.float32), self.roles[name] == "boxes"
        if values.shape == (0,):
            values = values.reshape(0, 4 if boxes else 2)
        if boxes and (values.shape[1:] != (4,) or not (values[:, 2:] >= values[:, :2]).all()):
            raise ValueError(
                f"column {name!r} must hold rows of x1, y1, x2, y2, but it holds "
                f"{values.tolist()!r:.80}"
            )
        if not boxes and (values.ndim not in (2, 3) or values.shape[-1] < 2):
            raise ValueError(
                f"column {name!r} must hold points x 2, or objects x points x 2, but its shape is "
                f"{values.shape}"
            )
        self._given[name] = values
        self.cells[name] = values[..., : 4 if boxes else 2].copy()

    def _object_column(self) -> str | None:
        """The column that says which objects there are: the boxes, or else the keypoints."""
        return next(iter(self.named("boxes") or self.named("keypoints")), None)

    def _per_object_columns(self) -> list[str]:
        """The other columns that have an item for each object."""
        if (leader := self._object_column()) is None:
            return []
        grouped = [name for name in self.named("keypoints") if self._given[name].ndim == 3]
        if self.roles[leader] == "keypoints":
            return self.named("labels", "masks") if grouped else self.named("labels")
        return self.named("labels", "masks") + grouped

    def _check_counts(self) -> None:
        leader = self._object_column()
        for name in self._per_object_columns():
            items, count = self._given[name], len(self._given[str(leader)])
            if not isinstance(items, list | tuple) and not getattr(items, "ndim", 0):
                raise WrongResult(
                    f"column {name!r} must have a label for each row of {leader!r}, but it holds "
                    f"{items!r:.60}. Leave a label of the whole image out of columns"
                )
            if len(items) != count:
                raise ValueError(f"{leader!r} has {count} rows, but {name!r} has {len(items)}")

    def restored(self, augmented: Augmented) -> Row:
        """Give the new cells the form that they came in. Pictures stay as the library made them."""
        cells, kept = dict(augmented.cells), augmented.kept
        for name in self.named("keypoints"):  # Further values, such as visibility, are carried.
            rest = self._given[name][kept["keypoints"], ..., 2:]
            cells[name] = np.concatenate([cells[name], rest], axis=-1)
        for name in self._per_object_columns():
            objects = kept[self.roles[str(self._object_column())]]
            count = len(self._given[name])
            if self.roles[name] == "labels":
                cells[name] = _taken(self._given[name], objects)
            elif len(cells[name]) == count:
                cells[name] = cells[name][objects]
            elif not np.array_equal(kept.get(self.roles[name], objects), objects):
                raise WrongResult(
                    f"the transform removed some of {name!r} but not their boxes. Take "
                    "SanitizeKeyPoints out of it"
                )
        for name in self.named("mask", "masks"):
            if cells[name].dtype == self.cells[name].dtype:
                cells[name] = cells[name].astype(self._given[name].dtype, copy=False)
            if self._has_channels_last(name):
                cells[name] = np.ascontiguousarray(np.moveaxis(cells[name], 0, -1))
        return cells


def is_pil(cell: Any) -> bool:
    return is_a(cell, "PIL", "Image")


def is_albumentations(transform: Any) -> bool:
    return is_a(transform, "albumentations", "BasicTransform", "BaseCompose")


def as_cell(result: Any) -> Any:
    """Convert tensors to arrays in C order, so that a batch does not depend on what made it."""
    if isinstance(result, list | tuple):
        return [as_cell(each) for each in result]
    if is_a(result, "torch", "Tensor"):
        torch = sys.modules["torch"]
        tensor = result.as_subclass(torch.Tensor).contiguous()
        return tensor if tensor.dtype == torch.bfloat16 else tensor.numpy(force=True)
    return np.asarray(result, order="C") if isinstance(result, np.ndarray) else result


def _array(cell: Any) -> NDArray[Any]:
    array: NDArray[Any] = np.asarray(as_cell(cell))
    if array.dtype.kind not in "biuf":
        raise WrongResult(
            f"it takes decoded arrays, but a cell holds {cell!r:.60}. Decode it first"
        )
    return array


def _picture(name: str, role: str, cell: Any, channels_first: bool | None) -> Any:
    if isinstance(cell, PendingJpeg):
        raise WrongResult(f'column {name!r} has no pixels yet. Decode it with decoder="cpu"')
    if is_pil(cell):
        return cell.convert("RGB") if cell.mode == "P" else cell.copy()
    pixels = _array(cell)
    if pixels.ndim == 2 and role == "image":
        return pixels.copy()
    if pixels.ndim not in ((3, 4) if role == "image" else (4,)):
        raise WrongResult(f"column {name!r} has the shape {pixels.shape}, which is no {role}'s")
    if channels_first is None:
        channels_first = pixels.shape[-3] <= _MOST_CHANNELS
        if channels_first == (pixels.shape[-1] <= _MOST_CHANNELS):
            raise WrongResult(
                f"the shape of column {name!r}, {pixels.shape}, does not show where its channels "
                "are. Pass channels_first=True or False"
            )
    # The copy keeps the order in memory, since turning it round would cost more than most steps.
    return np.moveaxis(pixels.copy(), -3, -1) if channels_first else pixels.copy()


def _size(picture: Any) -> tuple[int, int]:
    if is_pil(picture):
        return picture.height, picture.width
    height, width = picture.shape if picture.ndim == 2 else picture.shape[-3:-1]
    return height, width


def _taken(labels: Any, index: Indices) -> Any:
    if isinstance(labels, list | tuple):
        return [labels[each] for each in index.tolist()]
    return as_cell(labels)[index]
