"""Moves masks and boxes with their image, and drops the entries of boxes that a crop removes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.column import Column
from feedline.errors import (
    ArgumentError,
    BadFile,
    check_choice,
    check_columns,
    check_int,
    listed,
    warn,
)
from feedline.media.image import boxes
from feedline.media.image.geometry import Placement
from feedline.media.image.options import ADDED, ImageOptions
from feedline.media.rows import MediaRow

if TYPE_CHECKING:  # They import Pillow, which is optional.
    from feedline.media.image.masks import MaskDecoder
    from feedline.media.image.reader import ImageReader

_IS_FOR = {
    "mask_dtype": ("mask",),
    "mask_channel": ("mask",),
    "box_format": ("boxes",),
    "box_columns": ("boxes",),
    "annotated_on": ("mask", "boxes"),
}


@dataclass(frozen=True)
class Annotations:
    """The columns that follow an image. Each dict maps a column to the one for its result."""

    masks: dict[str, str]
    boxes: dict[str, str]
    box_columns: dict[str, str]
    box_format: str
    annotated_on: str | None
    decoder: "MaskDecoder"

    @classmethod
    def checked(cls, options: ImageOptions, reader: "ImageReader") -> "Annotations | None":
        from feedline.media.image.masks import MaskDecoder

        given: Mapping[str, Any] = options
        masks, of_boxes, entries = (_columns(n, given[n]) for n in ("mask", "boxes", "box_columns"))
        for name, kinds in _IS_FOR.items():
            if given[name] != ADDED.get(name) and not any(given[kind] for kind in kinds):
                raise ArgumentError(f"{name} is for {' or '.join(kinds)}, but there is none.")
        if not masks and not of_boxes:
            return None
        if entries and len(of_boxes) > 1:
            raise ArgumentError(
                f"box_columns belong to one column of boxes, but boxes names {len(of_boxes)}."
            )
        for name in of_boxes.keys() & (masks.keys() | entries.keys()):
            raise ArgumentError(f"{name!r} is named in boxes, so leave it out of the other option.")
        for name in entries.keys() & masks.keys():
            if entries[name] not in (name, masks[name]):
                raise ArgumentError(
                    f"{name!r} is to become {masks[name]!r} by mask, but {entries[name]!r} by "
                    "box_columns. Give it the same new name in both."
                )
        check_choice("box_format", options["box_format"], boxes.BOX_FORMATS)
        if (annotated_on := options["annotated_on"]) is not None:
            check_choice("annotated_on", annotated_on, ("upright", "stored"))
        if (channel := options["mask_channel"]) is not None:
            channel = check_int("mask_channel", channel, least=0)
        dtype = _mask_dtype(options["mask_dtype"])
        decoder = MaskDecoder(reader, dtype, channel, annotated_on == "stored")
        return cls(masks, of_boxes, entries, options["box_format"], annotated_on, decoder)

    @property
    def columns(self) -> dict[str, str]:
        """All of the columns. Masks of instances may be among `box_columns` too."""
        return self.box_columns | self.boxes | self.masks

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments for the step's identity, the same however the user spelled them."""
        named = {"mask": self.masks, "boxes": self.boxes, "box_columns": self.box_columns}
        spelled = {name: sorted(columns.items()) or None for name, columns in named.items()}
        return spelled | {"mask_dtype": self.decoder.dtype.name}

    def placed(self, row: MediaRow, placement: Placement) -> tuple[dict[str, Any], bool]:
        """Return the results by the columns that they are made from, and whether a box was lost."""
        results: dict[str, Any] = {}
        in_doubt, dropped, name = bool(self.boxes), False, ""
        turn = placement.orientation if self.annotated_on == "stored" else 1
        try:
            for name in self.masks:
                results[name], tags = self._masks(row.files[name], placement)
                in_doubt |= any(tag != placement.orientation for tag in tags)
            for name in self.boxes:
                results[name], kept = boxes.placed(
                    row.cells[name], self.box_format, placement, turn
                )
            for name in [*self.box_columns, *self.boxes] if self.box_columns else ():
                results[name] = _kept(results[name] if name in results else row.cells[name], kept)
                dropped = not kept.all()
        except BadFile as error:
            raise BadFile(f"column {name!r}: {error}") from error.__cause__
        for name in self.masks.keys() - self.box_columns.keys() if dropped else ():
            if results[name].shape[:-2] == kept.shape:
                _warn_of_entries([name])
        if in_doubt and placement.orientation != 1 and self.annotated_on is None:
            warn(
                "decode_image: an image has an EXIF orientation, and its masks and boxes are taken "
                'to show it upright. Pass annotated_on="upright" if they do, or "stored" if they '
                "were drawn on the pixels as the file stores them."
            )
        return results, dropped

    def warn_of_entries_left_out(self, before: Block, new: Mapping[str, Column]) -> None:
        for name in self.boxes.keys() & new.keys() if self.box_columns else ():
            if left_out := boxes.entries_left_out(before, new, name):
                _warn_of_entries(left_out)

    def as_files(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Compress the masks among `results` without loss."""
        return {name: self.decoder.as_file(results[name]) for name in self.masks}

    def _masks(self, cell: Any, placement: Placement) -> tuple[NDArray[Any], list[int]]:
        """Decode a mask, or a list with one for each instance. Also return their own EXIF tags."""
        if not isinstance(cell, list):
            ids, tag = self.decoder.ids(cell, placement)
            return ids, [tag]
        stack, tags = np.empty((len(cell), *placement.size), self.decoder.dtype), []
        for number, source in enumerate(cell):
            ids, tag = self.decoder.ids(source, placement)
            if ids.ndim != 2:
                raise BadFile(f"a list must hold single masks, but one has the shape {ids.shape}")
            stack[number] = ids
            tags.append(tag)
        return stack, tags


def _warn_of_entries(columns: list[str]) -> None:
    warn(
        "decode_image: the crop has removed boxes, but not their entries in "
        f"{listed(columns)}. Add them to box_columns, or drop them with select."
    )


def _kept(entries: Any, kept: NDArray[np.bool_]) -> Any:
    """Keep the entries of the boxes that are `kept`. A null stands for no entries."""
    if entries is None and not len(kept):
        return []
    is_array = getattr(entries, "ndim", 0) > 0
    if not is_array and not isinstance(entries, list | tuple):
        raise BadFile(f"it must be a list with an entry for each box, not {entries!r:.60}")
    if len(entries) != len(kept):
        raise BadFile(f"it has {len(entries)} entries, but there are {len(kept)} boxes")
    return entries[kept] if is_array else list(compress(entries, kept))


def _columns(argument: str, given: Any) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Sequence | Mapping):
        raise ArgumentError(f"{argument} must name one or more columns, but it is {given!r:.60}.")
    names = [given] if isinstance(given, str) else list(given)
    results = list(given.values()) if isinstance(given, Mapping) else names
    check_columns(argument, [*names, *results], None)
    return dict(zip(names, results, strict=True))


def _mask_dtype(given: Any) -> np.dtype[Any]:
    try:
        if given is not None and (dtype := np.dtype(given)).kind in "biuf":
            return dtype  # type: ignore[no-any-return]
    except TypeError:
        pass
    raise ArgumentError(f'mask_dtype must be a NumPy type such as "uint8", but it is {given!r}.')
