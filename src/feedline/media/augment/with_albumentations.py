"""Calls an albumentations transform.

Such a transform holds its own generators, and keeps the state of the call in progress. So each call
borrows a private copy, and gives it the row's generator.
"""

import copy
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import albumentations as A
import cv2
import numpy as np

from feedline.errors import ArgumentError
from feedline.media.augment.sample import PICTURES, Augmented, AugmentSample, as_cell
from feedline.ops.map import WrongResult

_TRANSFORMS = (A.BasicTransform, A.BaseCompose)
_PROCESSED = {"boxes": "bboxes", "keypoints": "keypoints"}
_GEOMETRY = ("albumentations.augmentations.geometric", "albumentations.augmentations.crops")
_INCIDENTAL = (
    *("random_generator", "py_random", "seed"),
    *("params", "_images_was_list", "_masks_was_list"),
    *("_key2func", "processors", "check_each_transform"),
)
"""Attributes that the row's seed replaces, that a call changes, or that follow from others."""


class Albumentations:
    def __init__(self, transform: Any, roles: Mapping[str, str]) -> None:
        transform = copy.deepcopy(transform)
        self.moves_pixels = any(map(_moves_pixels, _parts(transform)))
        mosaic = any(isinstance(part, A.Mosaic) for part in _parts(transform))
        if mosaic and _PROCESSED.keys() & roles.values():
            raise ArgumentError(
                "augment keeps the objects of one row, but Mosaic brings in those of others. Call "
                "it in map(rng=True), or in Loader(transform=)."
            )
        given = {name: each.params for name, each in transform.processors.items()}
        boxes = keypoints = None
        if "boxes" in roles.values():
            usual = A.BboxParams("pascal_voc", clip=True, filter_invalid_bboxes=True)
            boxes = _checked(given.get("bboxes", usual), "pascal_voc", "boxes are x1, y1, x2, y2")
        if "keypoints" in roles.values():
            usual = A.KeypointParams("xy", remove_invisible=False)
            keypoints = _checked(given.get("keypoints", usual), "xy", "keypoints are x, y")
        kinds = ("image", "images", "mask", "masks")
        further = {_key(kind, number): kind for kind in kinds for number in range(1, len(roles))}
        self._params = {"boxes": boxes, "keypoints": keypoints}
        self._transform = A.Compose(
            [transform],
            bbox_params=boxes,
            keypoint_params=keypoints,
            additional_targets=further,
            is_check_shapes=getattr(transform, "is_check_shapes", True) and len(roles) > 1,
        )
        self._idle: list[tuple[Any, list[Any]]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def identity(self) -> Any:
        return _described(self._transform), _described(self._params)

    def __call__(self, sample: AugmentSample, rng: np.random.Generator) -> Augmented:
        inputs, keys = self._inputs(sample)
        outputs = self._run(sample.metadata | inputs, rng)
        cells = {name: as_cell(outputs[key]) for name, key in keys.items()}
        kept = {}
        for name in sample.named(*PICTURES):  # OpenCV drops the axis of a single channel.
            if cells[name].ndim < inputs[keys[name]].ndim:
                cells[name] = cells[name][..., None]
        for name in sample.named("mask", "masks"):
            if not len(sample.cells[name]):
                cells[name] = np.zeros((0, *cells[name].shape[1:]), cells[name].dtype)
        for name in sample.named(*_PROCESSED):
            role, given = sample.roles[name], sample.cells[name]
            width = given.shape[-1]
            rows = np.asarray(cells[name], np.float32).reshape(-1, width + 1)
            cells[name], kept[role] = rows[:, :width].copy(), rows[:, width].astype(np.int64)
            if given.ndim == 3:
                _check_all_kept(name, kept[role], given.size // width)
                cells[name], kept[role] = cells[name].reshape(given.shape), np.arange(len(given))
        return Augmented(cells, kept)

    def _inputs(self, sample: AugmentSample) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the arguments for the transform, and the key of each column among them."""
        inputs, keys = {}, {}
        counts: Counter[str] = Counter()
        for name, cell in sample.cells.items():
            role = sample.roles[name]
            if role in _PROCESSED:
                # Values after the coordinates are carried along, so a number tells which remain.
                rows = cell.reshape(-1, cell.shape[-1])
                keys[name] = _PROCESSED[role]
                inputs[keys[name]] = np.c_[rows, np.arange(len(rows), dtype=np.float32)]
                continue
            pixels = np.require(cell, requirements=["C", "W"])
            if role in PICTURES:
                kind = "images" if pixels.ndim == 4 else "image"
            else:
                kind = "masks" if pixels.ndim == 3 else "mask"
                if not len(pixels):  # It takes no empty stack, so a blank mask finds the new size.
                    pixels = np.zeros((1, *sample.size), pixels.dtype)
            keys[name] = _key(kind, counts[kind])
            counts[kind] += 1
            inputs[keys[name]] = pixels
        return inputs, keys

    def _run(self, inputs: dict[str, Any], rng: np.random.Generator) -> Any:
        try:
            transform, parts = self._idle.pop()
        except IndexError:
            _stop_opencv_threads()
            transform = copy.deepcopy(self._transform)
            parts = list(_parts(transform))
        # `set_random_seed` would start each part from one seed, so that all would flip together.
        python = random.Random(int(rng.integers(1 << 63)))
        for part in parts:
            part.random_generator, part.py_random = rng, python
        cv2.setRNGSeed(int(rng.integers(1 << 31)))  # Each thread has its own.
        outputs = transform(**inputs)
        for part in parts:
            if isinstance(part, A.BasicTransform):
                part.params = {}  # They may hold arrays as large as the image.
        self._idle.append((transform, parts))
        return outputs


def _moves_pixels(part: Any) -> bool:
    return type(part).__module__.startswith(_GEOMETRY)


def _key(kind: str, number: int) -> str:
    return f"{kind} {number + 1}" if number else kind


def _checked(params: Any, wanted: str, rule: str) -> Any:
    if params.format != wanted:
        raise ArgumentError(
            f"augment: {rule} in pixels, but the transform's {type(params).__name__} has "
            f'format="{params.format}". Pass format="{wanted}", and convert the column if need be.'
        )
    params.label_fields = None  # Labels are taken by their objects' numbers instead.
    return params


def _check_all_kept(name: str, kept: Any, count: int) -> None:
    if not np.array_equal(kept, np.arange(count)):
        raise WrongResult(
            f"each object in {name!r} must keep its points, but the transform removed or repeated "
            'some. Pass KeypointParams("xy", remove_invisible=False)'
        )


@cache
def _stop_opencv_threads() -> None:
    """Turn off OpenCV's threads for the whole process, since the workers fill the cores already."""
    cv2.setNumThreads(1)


def _parts(value: Any) -> Iterator[Any]:
    """Yield every transform within the value, also those that a transform of the user's holds."""
    if isinstance(value, _TRANSFORMS):
        yield value
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parts(each)


def _described(value: Any) -> Any:
    """Reduce a transform to what decides its results, in a form that is equal in every process."""
    if isinstance(value, _TRANSFORMS):
        own = {name: each for name, each in vars(value).items() if name not in _INCIDENTAL}
        return type(value), _described(dict(sorted(own.items())))
    if type(value) is dict:
        return {key: _described(each) for key, each in value.items()}
    return list(map(_described, value)) if type(value) in (list, tuple) else value
