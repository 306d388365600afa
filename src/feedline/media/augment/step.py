"""The step `augment`: checks its columns and roles, and seeds the transform by the row."""

import random
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block, Row
from feedline.data.column import Column
from feedline.data.schema import ColumnNames
from feedline.data.transform import Identity, OnError, Outcome, Transform
from feedline.errors import ArgumentError, check_columns, listed, require, warn
from feedline.media.augment.sample import (
    PICTURES,
    ROLES,
    Augmented,
    AugmentSample,
    is_albumentations,
    is_pil,
)
from feedline.media.image.boxes import entries_left_out
from feedline.media.image.step import DecodeImage
from feedline.media.seeding import seeded
from feedline.media.step import MediaStep, media_policy
from feedline.ops.map import RowFunction, WrongResult, step_name
from feedline.order.indices import Indices
from feedline.plan.logical import Op
from feedline.runtime import task
from feedline.sources.objects.values import is_a

_DECODERS = ("decode_image", "decode_video")
_WATCHED_ROWS = 64
"""The first rows are watched for draws from the global generators, which threads cannot seed."""


class Library(Protocol):
    """An adapter that calls one library's transform."""

    moves_pixels: bool
    """Whether the transform is known to crop, flip, resize or warp."""

    def __call__(self, sample: AugmentSample, rng: np.random.Generator) -> Augmented: ...

    def identity(self) -> Any:
        """The transform, as a cache's fingerprint should see it."""


class Augment(RowFunction):
    step = "augment"

    def __init__(
        self,
        op: Op,
        transform: Any,
        columns: str | Sequence[str] | Mapping[str, str],
        into: str | Sequence[str] | None,
        channels_first: bool | None,
        on_error: OnError,
        max_errors: int | None,
    ) -> None:
        name = step_name(self.step, transform)
        if not isinstance(channels_first, bool | None):
            raise ArgumentError(f"channels_first must be a bool, but it is {channels_first!r}.")
        roles = _roles(columns)
        views = _views(_changed(roles), into, op.columns or ())
        layouts = {
            each: _decoded_layout(op, each) if channels_first is None else channels_first
            for each in roles
        }
        unstated = () if isinstance(columns, Mapping) else sorted(set(roles) - set(ROLES))
        library = _library(transform, roles)
        _check_box_format(op, roles)
        self._views = _Views(library, roles, layouts, views, unstated)
        self._channels_first = channels_first

        super().__init__(self._views, rng=True, on_error="raise", max_errors=None)
        self.name = name
        self.policy = media_policy(on_error, max_errors)
        self.one_to_one = on_error != "skip"
        self._written = [each for view in views for each in view]
        self.reads, self.writes = frozenset(roles), frozenset(self._written)
        check_columns(name, roles, op.columns)
        if library.moves_pixels and into is None:
            _warn_of_annotations_left_out(op, roles)

    @property
    def unpadded(self) -> frozenset[str]:
        roles = self._views.roles
        made_of = zip(self._written, cycle(_changed(roles)))
        return frozenset(new for new, old in made_of if roles[old] != "labels")

    def identity(self) -> Identity:
        arguments = {
            "transform": self._views.library.identity(),
            "columns": dict(self._views.roles),
            "into": self._written,
            "channels_first": self._channels_first,
        }
        return Identity(self.step, arguments | self.policy.arguments, None)

    @property
    def code(self) -> Hashable:
        return self

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, *self._written]))

    def check(self, result: Any) -> Any:
        return result

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        new: dict[str, Column] = {name: [row[name] for row in results] for name in self._written}
        return Outcome(Block(new, block.origins[good]), good)

    def apply(self, block: Block) -> Outcome:
        return self._beside(block, super().apply(self._inputs(block)))

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        if self.policy.on_error == "raise" and self.lacking(block):
            return iter([self.run(block)])  # It names the columns that there are.
        return (self._beside(block, each) for each in super().run_in_slices(self._inputs(block)))

    def _inputs(self, block: Block) -> Block:
        return Block({name: _typed(block.get(name)) for name in self._views.roles}, block.origins)

    def _beside(self, block: Block, outcome: Outcome) -> Outcome:
        """Put the other columns of their rows beside the new columns."""
        assert outcome.parents is not None
        kept = block if len(outcome.parents) == len(block) else block.take(outcome.parents)
        for name, role in self._views.roles.items():
            if role == "boxes" and name in self._written:
                _warn_of_entries_left_out(kept, outcome.block.columns, name)
        return replace(outcome, block=Block(kept.columns_with(outcome.block.columns), kept.origins))


class _Views:
    """The function that is run on each row. It calls the transform once for each view."""

    def __init__(
        self,
        library: Library,
        roles: Mapping[str, str],
        channels_first: Mapping[str, bool | None],
        views: Sequence[Sequence[str]],
        unstated: Sequence[str],
    ) -> None:
        """`unstated` lists the columns that count as images only because no role was given."""
        self.library, self.roles = library, roles
        self._channels_first, self._views, self._unstated = channels_first, views, unstated
        self._to_watch = _WATCHED_ROWS

    def __call__(self, row: Row, rng: np.random.Generator) -> Row:
        new: Row = {}
        for names in self._views:
            seed = int(rng.integers(1 << 63))
            watch = self._to_watch > 0 and not task.owns_generators
            cells = self._watched(row, seed) if watch else self._view(row, seed)
            new.update(zip(names, map(cells.__getitem__, _changed(self.roles)), strict=True))
        return new

    def _view(self, row: Row, seed: int) -> Row:
        if len(self.roles) == 1 and _is_list_of_images(row, self.roles):
            ((name, images),) = row.items()
            seeds = np.random.default_rng(seed).integers(1 << 63, size=len(images)).tolist()
            each = zip(images, seeds, strict=True)
            return {name: [self._view({name: image}, own)[name] for image, own in each]}
        sample = AugmentSample.of(row, self.roles, self._channels_first)
        if len(sample.cells) > 1:
            self._check_no_mask(sample)
        with seeded(seed):
            augmented = self.library(sample, np.random.Generator(np.random.PCG64(seed)))
        return sample.restored(augmented)

    def _check_no_mask(self, sample: AugmentSample) -> None:
        """Refuse what may be a mask: as an image its ids would be blended, and nobody would see."""
        for name in self._unstated:
            cell = sample.cells[name]
            if len(cell.getbands()) == 1 if is_pil(cell) else cell.shape[2:] in ((), (1,)):
                raise WrongResult(
                    f"column {name!r} has one channel, so it may be an image or a mask. Say "
                    f'which, as in columns={{{name!r}: "mask", ...}}'
                )

    def _watched(self, row: Row, seed: int) -> Row:
        """Make a view, and warn if the transform draws from a global generator.

        The trainer may also have moved such a generator, so only a second call can tell.
        """
        self._to_watch -= 1
        before = _global_states()
        cells = self._view(row, seed)
        if _global_states() != before and not _equal(cells, self._view(row, seed)):
            self._to_watch = 0
            warn(
                "augment: the transform draws from a generator that threads share with the "
                "trainer, as random, np.random and TorchScript do, so its results do not repeat. "
                'Call torch\'s functions from Python, or pass executor="processes" to the Loader.'
            )
        return cells


def _library(transform: Any, roles: Mapping[str, str]) -> Library:
    if is_albumentations(transform):
        from feedline.media.augment.with_albumentations import Albumentations

        return Albumentations(transform, roles)
    require("torchvision", extra="augment", purpose="augment")
    from feedline.media.augment.with_torchvision import Torchvision

    return Torchvision(transform, roles)


def _roles(columns: Any) -> dict[str, str]:
    """Find each column's role. In a list, a column is an image unless it is named after a role."""
    names = [columns] if isinstance(columns, str) else columns
    if not isinstance(names, Mapping | list | tuple):
        raise ArgumentError(
            f"columns must be a name, a list of names, or a dict from name to role, but it is "
            f"{columns!r:.60}."
        )
    check_columns("augment", names, None)
    if isinstance(names, Mapping):
        roles = dict(names)
    else:
        roles = {name: name if name in ROLES else "image" for name in names}
    for name, role in roles.items():
        if role not in ROLES:
            raise ArgumentError(
                f"columns maps each column to its role, one of {listed(ROLES)}, but it maps "
                f'{name!r} to {role!r}. Write it as in {{"photo": "image"}}.'
            )
    given = list(roles.values())
    if not set(given) & set(PICTURES):
        raise ArgumentError(f"columns must include an image or a video, but it is {columns!r}.")
    for role in ("boxes", "keypoints"):
        if given.count(role) > 1:
            raise ArgumentError(f"columns may have one column of {role}, but it is {columns!r}.")
    if "labels" in given and not {"boxes", "keypoints"} & set(given):
        raise ArgumentError(
            f"labels belong to boxes or keypoints, but columns is {columns!r}. Leave a label of "
            "the whole image out: it stays as it is."
        )
    return roles


def _changed(roles: Mapping[str, str]) -> list[str]:
    return [name for name, role in roles.items() if role != "metadata"]


def _views(names: list[str], into: Any, known: Sequence[str]) -> list[list[str]]:
    """For each view, list the names of the columns that its results go into."""
    if into is None:
        return [names]
    new = list(into) if isinstance(into, list | tuple) else [into]
    check_columns("augment", new, None)
    if not new or len(new) % len(names) or len(set(new)) < len(new):
        raise ArgumentError(
            f"into must have {len(names)} different names for each view, one for each of "
            f"{listed(names)}, but it is {into!r}."
        )
    for name in new:
        if name in known and name not in names:
            raise ArgumentError(
                f"into has {name!r}, but there is such a column. Choose a new name."
            )
    return [new[start : start + len(names)] for start in range(0, len(new), len(names))]


def _writers(op: Op, name: str) -> list[Transform | None]:
    """Find the last step of each branch that may have written the column, or None for a source."""
    for step in reversed(op.transforms):
        if not step.drops_only and (step.writes is None or name in step.writes):
            return [step]
    return [step for each in op.inputs.values() for step in _writers(each, name)] or [None]


def _decoded_layout(op: Op, name: str) -> bool | None:
    """Whether the column has its channels first, or None unless a decoder has just made it."""
    layouts = {
        bool(step.arguments.get("channels_first"))
        if isinstance(step, MediaStep) and step.step in _DECODERS and step.into == name
        else None
        for step in _writers(op, name)
    }
    return layouts.pop() if len(layouts) == 1 else None


def _check_box_format(op: Op, roles: Mapping[str, str]) -> None:
    for name in (name for name, role in roles.items() if role == "boxes"):
        for step in _writers(op, name):
            found = step.annotations if isinstance(step, DecodeImage) else None
            if found is not None and found.box_format != "xyxy":
                raise ArgumentError(
                    f"augment: boxes are x1, y1, x2, y2 in pixels, but decode_image gives {name!r} "
                    f'with box_format="{found.box_format}". Convert the column with map first.'
                )


def _warn_of_annotations_left_out(op: Op, roles: Mapping[str, str]) -> None:
    """Warn of masks or boxes that are left out. If others are in, they may be another image's."""
    found = {name: name for name in op.properties.schema.known & {"mask", "masks", "boxes"}}
    for step in (step for name in roles for step in _writers(op, name)):
        if isinstance(step, DecodeImage) and (own := step.annotations) is not None:
            found |= dict.fromkeys(own.masks.values(), "mask")
            found |= dict.fromkeys(own.boxes.values(), "boxes")
    kinds = {role.removesuffix("s") for role in roles.values()}
    for name in sorted(found.keys() & set(op.columns or found) - set(roles)):
        if found[name].removesuffix("s") not in kinds:
            warn(
                f"augment: the transform moves pixels, but {name!r} is not in columns, so it will "
                f"no longer fit the image. Add it, as in {{{name!r}: {found[name]!r}}}, or drop it "
                "with select first."
            )


def _warn_of_entries_left_out(before: Block, new: Mapping[str, Column], boxes: str) -> None:
    for name in entries_left_out(before, new, boxes):
        warn(
            f"augment: the transform has removed boxes, but not their entries in {name!r}. "
            f"Add it to columns, as in {{{name!r}: 'labels'}}, or drop it with select."
        )


def _typed(values: Column) -> Column:
    """Convert Arrow's lists of numbers to arrays, so that one that ends up empty has a type."""
    if not isinstance(values, pa.Array) or not column.is_list(values.type):
        return values
    return list(map(_numbers, values)) if column.is_number(values.type.value_type) else values


def _numbers(cell: Any) -> Any:
    array = column.dense(cell.values) if cell.is_valid else None
    return cell.as_py() if array is None else array


def _is_list_of_images(row: Row, roles: Mapping[str, str]) -> bool:
    ((name, role),) = roles.items()
    cell = row.get(name)
    if role != "image" or not isinstance(cell, list):
        return False
    return all(is_pil(each) or getattr(each, "ndim", 0) >= 2 for each in cell)


def _global_states() -> tuple[Any, ...]:
    _, key, *place = np.random.get_state()  # noqa: NPY002
    torch = sys.modules.get("torch")
    of_torch = torch and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(key).tobytes(), place, of_torch


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return _equal(list(one.values()), list(other.values()))
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, np.ndarray):
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    return bool(one.equal(other) if is_a(one, "torch", "Tensor") else one == other)
