"""The step `decode_image`: checks its arguments, and decodes, crops, resizes and flips."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa

from feedline.data import column as columns
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.errors import ArgumentError, BadFile, check_bool, check_choice, check_int, require
from feedline.media.image.annotations import Annotations
from feedline.media.image.geometry import DRAWS, Framing, Pixels, Placement
from feedline.media.image.layout import PixelLayout
from feedline.media.image.options import ADDED, IMAGE, ImageOptions, Interpolation
from feedline.media.options import with_defaults
from feedline.media.rows import MediaRow
from feedline.media.step import Arrays, MediaStep
from feedline.plan.logical import Op

_NUMBER = (int, float, np.integer, np.floating)


class _Decoded(NamedTuple):
    image: Any
    annotations: Mapping[str, Any]
    """The masks, boxes and entries, by the columns that they are made from."""
    lost_boxes: bool


class _Crop(NamedTuple):
    """Pixels that `collect` has yet to crop into their place in the batch.

    Threads wait for the GIL after each resize. Planning all crops first leaves little Python
    between those, which makes prepared images about a tenth faster.
    """

    source: Pixels
    placement: Placement
    out: Pixels


class DecodeImage(MediaStep[bytes]):
    step = "decode_image"
    takes_pixels = True

    def __init__(
        self,
        op: Op,
        column: str,
        into: str | None,
        size: int | tuple[int, int] | str | None,
        crop: str | None,
        flip: bool,
        options: ImageOptions,
    ) -> None:
        given, options = options, with_defaults(self.step, options, IMAGE)
        super().__init__(op, column, into, options)
        self._size_column = size if isinstance(size, str) else None
        self._framing = _framing(size, crop, flip, options)
        self._layout = PixelLayout.checked(options, gray=options["gray"])
        _check_output(options, given, self._layout)
        self._format, self._quality = options["format"], options["quality"]
        self._raw, self._on_device = options["raw"], options["decoder"] == "device"
        if self._framing.random:
            self.request_draws(DRAWS)
        if self._size_column is not None:
            self.also_read(self._size_column)

        for module in ("PIL.Image", "simplejpeg", "cykooz_resizer"):
            require(module, extra="images", purpose=self.step)
        from feedline.media.image.decoder import ImageDecoder
        from feedline.media.image.reader import ImageReader

        background = _colour(options["background"])
        reader = ImageReader(check_int("max_pixels", options["max_pixels"], least=1))
        self._decoder = ImageDecoder(reader, options["gray"], options["interpolation"], background)
        self.annotations = Annotations.checked(options, reader)
        if self.annotations is not None:
            self._declare(op, self.annotations)
        self.consumes = frozenset(self._fetched).intersection(self._written)
        self.arguments |= {
            **self._framing.arguments,
            "size": self._size_column or self._framing.size,
            "normalize": (self._layout.mean, self._layout.std),
            "background": background,
            "max_pixels": reader.max_pixels,
        }
        for name, default in ADDED.items():
            if self.arguments[name] == default:
                del self.arguments[name]

    def _declare(self, op: Op, annotations: Annotations) -> None:
        results = [self.into, *annotations.columns.values()]
        for name, result in annotations.columns.items():
            if name == self.column or results.count(result) > 1:
                twice = name if name == self.column else result
                raise ArgumentError(f"{self.name} names the column {twice!r} twice.")
            if result != name and result in (op.columns or ()):
                raise ArgumentError(
                    f"{name!r} is to become {result!r}, but there is such a column. "
                    "Choose a new name."
                )
            if name in annotations.masks:
                self.also_fetch(op, name)
            else:
                self.also_read(name)
            self.also_write(result)
        self._check_not_cropped(op, set(annotations.columns))
        self.arguments |= annotations.arguments

    def _check_not_cropped(self, op: Op, names: set[str]) -> None:
        """Refuse masks or boxes that an earlier view of the same image has cropped already."""
        for step in (step for each in op.walk() for step in each.transforms):
            if not isinstance(step, DecodeImage) or not step.column == self.column != step.into:
                continue
            for name in sorted(names & (step.writes or set())):
                raise ArgumentError(
                    f"{name!r} already follows the view {step.into!r}, so it no longer fits "
                    f"{self.column!r}. Give each view a column of its own, by naming it as "
                    f"{{{name!r}: '{step.into}_{name}'}}."
                )

    @property
    def unpadded(self) -> frozenset[str]:
        """The columns of masks and boxes, whose last axis is no sequence that could be padded."""
        found = self.annotations
        return frozenset([*found.masks.values(), *found.boxes.values()] if found else ())

    @property
    def decoded(self) -> frozenset[str]:
        """The boxes' entries, such as labels, are left out: a list of those is a sequence."""
        return self.unpadded | {self.into}

    def describe(self) -> str:
        size, crop, side = self._framing.size, self._framing.crop, self._framing.short_side
        details = [self.column, self._size_column or (size and "{} x {}".format(*size))]
        details += [f"short side {side}" if side else None, crop and f"{crop} crop"]
        details += ["flip"] * self._framing.flip + ["on the device"] * self._on_device
        details += ["raw"] * self._raw + ["as JPEG"] * (self._format == "jpeg")
        details += [f"with {' and '.join(self.annotations.columns)}"] if self.annotations else []
        return f"{self.step}({', '.join(filter(None, details))})"

    def list_problem(self) -> str | None:
        problem = "mask and boxes go with one image, but the cell is a list"
        return None if self.annotations is None else problem

    def allocate(self, rows: int) -> Arrays:
        if self._framing.size is None or self._size_column is not None:
            return {}
        if self._format != "numpy" or self._on_device or self._raw:
            return {}
        return {self.into: self._layout.empty(self._framing.size, rows)}

    def decode(self, data: Any, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        framing = self._framing
        if self._size_column is not None:
            framing = framing.for_bucket(self._size_in(row.cells[self._size_column]))
        image, size, placement = self._image(data, framing, row, out)
        if self.annotations is None:
            return _Decoded(image, {}, False), size
        annotations, lost = self.annotations.placed(row, placement)
        size += sum(annotations[name].nbytes for name in self.annotations.masks)
        if self._format == "jpeg":
            annotations |= self.annotations.as_files(annotations)
        return _Decoded(image, annotations, lost), size

    def _image(
        self, data: Any, framing: Framing, row: MediaRow, out: Arrays
    ) -> tuple[Any, int, Placement]:
        decoder = self._decoder
        if self._raw:
            values, placement = decoder.values(data, framing, row.draws)
            if self._layout.channels_first:
                values = np.ascontiguousarray(values.transpose(2, 0, 1))
            return values, values.nbytes, placement
        deferred = self._on_device and not row.in_list
        if deferred and (found := decoder.pending(data, framing, row.draws)):
            return found[0], found[0].nbytes, found[1]
        if out and (plain := decoder.plain(data, framing, row.draws)):
            return _Crop(data, plain, out[self.into]), out[self.into].nbytes, plain
        pixels, placement = decoder.pixels(data, framing, row.draws)
        array = out[self.into] if out else self._layout.empty(placement.size)
        self._layout.write(pixels, array)
        if self._format == "jpeg":
            return (file := decoder.as_jpeg(array, self._quality)), len(file), placement
        return decoder.as_pil(array) if self._format == "pil" else array, array.nbytes, placement

    def _size_in(self, cell: Any) -> tuple[int, int]:
        sides = cell.tolist() if hasattr(cell, "tolist") else cell
        sides = sides if isinstance(sides, list | tuple) else [sides, sides]
        whole = [side for side in sides if isinstance(side, _NUMBER) and side >= 1 and not side % 1]
        if len(sides) != 2 or len(whole) != 2:
            raise BadFile(
                f"column {self._size_column!r} must hold a side or (height, width), in whole "
                f"numbers from 1, not {cell!r:.60}"
            )
        height, width = map(int, sides)
        if height * width > (most := self._decoder.reader.max_pixels):
            raise BadFile(f"the size {sides} has more pixels than max_pixels={most:,}")
        return height, width

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        for crop in (each.image for each in results if type(each.image) is _Crop):
            self._layout.write(self._decoder.cropped(crop.source, crop.placement), crop.out)
        new: dict[str, Column] = {self.into: [each.image for each in results]}
        if self.annotations is None:
            return new, {}
        for name, result in self.annotations.columns.items():
            new[result] = [each.annotations[name] for each in results]
        return new, {"lost boxes": sum(each.lost_boxes for each in results)}

    def with_results(self, block: Block, new: dict[str, Column]) -> Block:
        """Keep the Arrow type of lists of numbers, which an empty Python list would lose."""
        if self.annotations is None:
            return super().with_results(block, new)
        self.annotations.warn_of_entries_left_out(block, new)
        for name, result in self.annotations.box_columns.items():
            if not isinstance(before := block.get(name), pa.Array):
                continue
            item = getattr(before.type, "value_type", None)
            if item is not None and columns.is_number(item):
                new[result] = pa.array(new[result], pa.large_list(item))
        return super().with_results(block, new)


def _framing(size: Any, crop: str | None, flip: bool, options: ImageOptions) -> Framing:
    if (side := options["short_side"]) is not None:
        side = check_int("short_side", side, least=1)
        if size is not None:
            raise ArgumentError(
                f"short_side keeps an image's shape, but size is {size!r}. Pass one of them. To "
                'resize to 256 and crop 224, pass size=224, crop="center", crop_fraction=0.875.'
            )
    # Each row puts its own size in place of this one.
    framing = Framing.checked(1 if isinstance(size, str) else size, crop, flip, options)
    return replace(framing, short_side=side)


def _check_output(options: ImageOptions, given: ImageOptions, layout: PixelLayout) -> None:
    form, interpolation, raw = options["format"], options["interpolation"], options["raw"]
    check_choice("interpolation", interpolation, get_args(Interpolation))
    check_choice("format", form, ("numpy", "pil", "jpeg"))
    check_choice("decoder", options["decoder"], ("cpu", "device"))
    check_bool("raw", raw)
    if (quality := check_int("quality", options["quality"], least=1)) > 100:
        raise ArgumentError(f"quality must be from 1 to 100, but it is {quality}.")
    if "quality" in given and form != "jpeg":
        raise ArgumentError(f'quality is for format="jpeg", but format is "{form}".')
    arranged = layout.channels_first or layout.mean is not None
    if form != "numpy" and arranged:
        raise ArgumentError(f'channels_first and normalize are for arrays, but format is "{form}".')
    blends = given.get("interpolation", "nearest") != "nearest"
    if raw and (blends or layout.mean is not None or form != "numpy" or "background" in given):
        raise ArgumentError(
            "raw=True gives an array of the stored values, resized by the nearest pixel, so it "
            "cannot be combined with another interpolation, normalize, format or background."
        )
    changed = arranged or raw or form != "numpy" or options["gray"] or interpolation != "bilinear"
    if options["decoder"] == "device" and changed:
        raise ArgumentError(
            'decoder="device" gives bilinear color images as uint8, so it cannot be combined '
            "with channels_first, normalize, format, gray, raw or interpolation. To normalize on "
            "the device, pass normalize= to the Loader."
        )


def _colour(background: Any) -> tuple[int, int, int]:
    levels = background if isinstance(background, list | tuple) else ()
    if len(levels) != 3 or not all(isinstance(v, int) and 0 <= v <= 255 for v in levels):
        raise ArgumentError(
            f"background must be (red, green, blue), each from 0 to 255, but it is {background!r}."
        )
    return levels[0], levels[1], levels[2]
