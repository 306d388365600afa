"""Calls a torchvision transform, or any function that takes what one does."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline.errors import ArgumentError, warn
from feedline.media.augment.sample import (
    PICTURES,
    Augmented,
    AugmentSample,
    as_cell,
    is_albumentations,
    is_pil,
)
from feedline.ops.map import WrongResult

_NUMBERS = {"boxes": "box labels", "keypoints": "keypoint numbers"}
"""The keys under which objects are numbered, to tell which of them a transform has removed.
Torchvision looks for labels under any key that has "label" in it."""
_SANITIZERS = {"SanitizeBoundingBoxes": "boxes", "SanitizeKeyPoints": "keypoints"}


class Torchvision:
    """Passes one image to the transform as it is, and several columns as a dict of `tv_tensors`."""

    def __init__(self, transform: Any, roles: Mapping[str, str]) -> None:
        if "metadata" in roles.values():
            raise ArgumentError('The role "metadata" is for albumentations. Leave that column out.')
        parts = list(_parts(transform))
        for part in parts:
            _check(part, roles)
        if any(map(_uses_albumentations, parts)):
            warn(
                "augment cannot seed an albumentations transform that other code calls, so the "
                "results will not repeat. Pass it to an augment of its own."
            )
        self.moves_pixels = any(map(_moves_pixels, parts))
        self._given = transform
        if any(map(_sanitizes, parts)):
            transform = copy.deepcopy(transform)
            whole = [name for name, role in roles.items() if role == "mask"]
            for part in filter(_sanitizes, _parts(transform)):
                _follow_numbers(part)
                part.register_forward_hook(partial(_with_masks_uncut, whole))
        self._transform = transform
        # These would pass a tensor on as it is, where the user counts on floats from 0 to 1.
        converts = (v1.ToTensor, v2.ToTensor, v1.ToPILImage, v2.ToPILImage, v2.ToImage)
        first = next((part for part in parts if isinstance(part, converts)), None)
        self._wants_pil = isinstance(first, v1.ToTensor | v2.ToTensor)

    def identity(self) -> Any:
        return self._given

    def __call__(self, sample: AugmentSample, rng: np.random.Generator) -> Augmented:
        """The caller has seeded torch, so `rng` is not needed."""
        inputs = {name: self._wrapped(sample, name) for name in sample.cells}
        if len(inputs) == 1:
            ((name, picture),) = inputs.items()
            return Augmented({name: as_cell(self._transform(picture))}, {})

        counted = {sample.roles[name]: name for name in sample.named(*_NUMBERS)}
        for role, name in counted.items():
            inputs[_NUMBERS[role]] = torch.arange(len(sample.cells[name]))
        outputs = self._transform(dict(inputs))
        if not isinstance(outputs, Mapping) or not outputs.keys() >= inputs.keys():
            raise WrongResult(
                f"the transform must give a dict with the keys that it got, {list(inputs)}, but it "
                f"gave {outputs!r:.60}"
            )
        cells = {name: as_cell(outputs[name]) for name in sample.cells}
        kept = {role: as_cell(outputs[_NUMBERS[role]]).astype(np.int64) for role in counted}
        for role, name in counted.items():
            if len(kept[role]) != len(cells[name]):
                raise WrongResult(
                    f"the transform removed some of {name!r}, and must remove the same rows of "
                    f"{_NUMBERS[role]!r}, which numbers them"
                )
        return Augmented(cells, kept)

    def _wrapped(self, sample: AugmentSample, name: str) -> Any:
        role, cell = sample.roles[name], sample.cells[name]
        if is_pil(cell):
            return cell
        if role in PICTURES:
            if self._wants_pil:
                return _as_pil(name, cell)
            planes = torch.from_numpy(cell[None] if cell.ndim == 2 else np.moveaxis(cell, -1, -3))
            return tv_tensors.Video(planes) if cell.ndim == 4 else tv_tensors.Image(planes)
        if role == "boxes":
            return tv_tensors.BoundingBoxes(cell, format="XYXY", canvas_size=sample.size)
        if role == "keypoints":
            return tv_tensors.KeyPoints(cell, canvas_size=sample.size)
        return tv_tensors.Mask(cell)


def _as_pil(name: str, pixels: Any) -> Any:
    if pixels.dtype != np.uint8 or pixels.ndim == 4:
        raise WrongResult(
            f"ToTensor takes uint8 images, but column {name!r} holds {pixels.dtype} "
            f"{pixels.shape}. Use ToDtype(torch.float32, scale=True) in its place"
        )
    return v2.functional.to_pil_image(pixels)


def _parts(transform: Any) -> Iterator[Any]:
    """Yield the transform and all that it is composed of, in order."""
    yield transform
    inner = getattr(transform, "transforms", None)
    if not isinstance(inner, list | tuple):
        inner = transform.children() if isinstance(transform, torch.nn.Module) else ()
    for part in inner:
        yield from _parts(part)


def _check(part: Any, roles: Mapping[str, str]) -> None:
    kind = type(part)
    if isinstance(part, v2.MixUp | v2.CutMix):
        raise ArgumentError(
            f"augment takes one row at a time, but {kind.__name__} mixes the rows of a batch. "
            "Call it in Loader(transform=)."
        )
    if _sanitizes(part) and (role := _SANITIZERS[kind.__name__]) not in roles.values():
        raise ArgumentError(
            f"The transform has {kind.__name__}, but columns has no {role}. Name their column, "
            f'as in {{"image": "image", "found": "{role}"}}.'
        )
    if len(roles) > 1 and kind.__module__ == v1.Compose.__module__ and kind is not v1.Compose:
        raise ArgumentError(
            f"augment has {len(roles)} columns, but torchvision.transforms.{kind.__name__} takes "
            "only an image. Import it from torchvision.transforms.v2."
        )


def _uses_albumentations(part: Any) -> bool:
    """Whether the part wraps an albumentations transform, or has a function that uses one."""
    held = [part, *getattr(part, "__dict__", {}).values()]
    for function in filter(inspect.isfunction, held.copy()):
        with suppress(ValueError):  # A variable has no value yet.
            used = inspect.getclosurevars(function)
            held += [*used.nonlocals.values(), *used.globals.values()]
    return any(map(is_albumentations, held))


def _moves_pixels(part: Any) -> bool:
    """Whether the part is geometric. It goes by name, so that classes from before v2 count too."""
    kind = getattr(v2, type(part).__name__, None)
    return getattr(kind, "__module__", None) in (v2.Resize.__module__, v2.RandAugment.__module__)


def _sanitizes(part: Any) -> bool:
    return type(part).__name__ in _SANITIZERS


def _follow_numbers(part: Any) -> None:
    """Make a sanitizer filter the objects' numbers, in place of any labels that it was given."""
    if isinstance(part, v2.SanitizeBoundingBoxes):
        part.__init__(part.min_size, part.min_area, labels_getter=_box_numbers)
    else:
        part.__init__(labels_getter=_keypoint_numbers)


def _with_masks_uncut(names: list[str], part: Any, inputs: tuple[Any, ...], outputs: Any) -> Any:
    """Restore whole masks, which SanitizeBoundingBoxes cuts if they have a line for each box."""
    return {**outputs, **{name: inputs[0][name] for name in names}}


def _box_numbers(inputs: Mapping[str, Any]) -> Any:
    return inputs[_NUMBERS["boxes"]]


def _keypoint_numbers(inputs: Mapping[str, Any]) -> Any:
    return inputs[_NUMBERS["keypoints"]]
