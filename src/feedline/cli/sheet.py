"""`peek --sheet`: finds a batch's images, masks and boxes, and decodes those that are files."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feedline.data.block import Row
from feedline.errors import ArgumentError, check_choice, check_columns, listed, warn
from feedline.media.image.boxes import BOX_FORMATS
from feedline.media.image.contact_sheet import STRIP, Overlay, contact_sheet, is_images
from feedline.media.image.step import DecodeImage
from feedline.media.video.step import DecodeVideo
from feedline.pipeline import Pipeline, op_of
from feedline.preview.thumbnails import kind_of_file

_CAPTIONS = ("folder", "label", "cls", "caption", "captions", "txt", "text")
_MASKS = ("mask", "masks", "mask_file_name", "mask.png", "seg.png")
_NO_MASK = b"P5 1 1 255 \0"
"""A file of one pixel, which keeps the place of a row without a mask."""
_LABELS = ("category_names", "labels")


@dataclass(frozen=True)
class SheetOptions:
    """The flags that name columns. What they leave open is told from the plan and the rows."""

    images: str | None
    video: str | None
    mask: str | None
    boxes: str | None
    labels: str | None
    box_format: str | None
    folder: str | None

    def save(self, batch: Pipeline, seed: int, path: Path) -> None:
        if self.images is not None and self.video is not None:
            raise ArgumentError("A sheet shows one column. Leave out --images or --video.")
        check_choice("--box-format", self.box_format or "xyxy", BOX_FORMATS)
        rows = list(batch.rows(seed))
        cells = _first_cells(rows)
        for option in ("images", "video", "mask", "boxes", "labels"):
            check_columns(f"--{option}", filter(None, [getattr(self, option)]), cells)
        steps = [step for op in op_of(batch, "peek").walk() for step in op.transforms]
        column = self.images or self.video or self._column(steps, cells)
        sheet = self._with_annotations(column, steps, cells)
        if not is_images([_with_channels(cells[column])]):
            rows = list(self._decoded(batch, column, cells[column]).rows(seed))
        if sheet.mask is not None and _is_file(cells[sheet.mask]):
            self._decode_masks(batch, seed, sheet.mask, rows)
        images = [_with_channels(row.get(column)) for row in rows]
        captions, overlays = _captions(rows, column), list(map(sheet._overlay, rows))
        try:
            contact_sheet(images, path, captions, overlays)
        except OSError as error:
            raise ArgumentError(f"--sheet: cannot write {path}: {error.strerror}.") from error

    def _column(self, steps: list[Any], cells: Row) -> str:
        """Choose the column that a step has decoded, or else the first with pixels or files."""
        # Stacks of masks and of keypoints have the shape of images.
        rest = {n: v for n, v in cells.items() if n not in (*_MASKS, self.mask, "keypoints")}
        decoded = [step.into for step in steps if isinstance(step, DecodeImage | DecodeVideo)]
        tests: list[Callable[[str, Any], bool]] = [
            lambda name, _: name in decoded,
            lambda _, cell: is_images([cell]),
            lambda _, cell: not isinstance(cell, str) and kind_of_file(cell) is not None,
            lambda _, cell: kind_of_file(cell) is not None,
        ]
        for name in (name for test in tests for name, cell in rest.items() if test(name, cell)):
            return name
        raise ArgumentError(
            f"--sheet found no images in the columns {listed(cells)}. Name one with --images or "
            "--video."
        )

    def _with_annotations(self, column: str, steps: list[Any], cells: Row) -> "SheetOptions":
        """Fill in the masks and boxes that `decode_image` had, or else those of the usual names."""
        own = (s.annotations for s in steps if isinstance(s, DecodeImage) and s.into == column)
        masks, boxes, labels, box_format = [*_MASKS], ["boxes"], [*_LABELS], "xyxy"
        if found := next(filter(None, own), None):
            masks[:0], boxes[:0] = found.masks.values(), found.boxes.values()
            box_format, cropped = found.box_format, found.box_columns
            # Only these have lost the entries of the boxes that the crop removed.
            labels = [cropped[name] for name in _LABELS if name in cropped] if cropped else labels
            labels += list(cropped.values())[:1]

        def first(names: Iterable[str], fits: Callable[[Any], bool]) -> str | None:
            return next((n for n in names if n != column and n in cells and fits(cells[n])), None)

        return replace(
            self,
            mask=self.mask or first(masks, lambda cell: _axes(cell) > 1 or _is_file(cell)),
            boxes=self.boxes or first(boxes, _are_boxes),
            labels=self.labels or first(labels, lambda cell: _axes(cell) == 1),
            box_format=self.box_format or box_format,
        )

    def _decoded(self, batch: Pipeline, column: str, cell: Any) -> Pipeline:
        if self.video is not None or (self.images is None and kind_of_file(cell) == "video"):
            return batch.decode_video(column, frames=STRIP, folder=self.folder)
        return batch.decode_image(column, folder=self.folder)

    def _decode_masks(self, batch: Pipeline, seed: int, column: str, rows: list[Row]) -> None:
        """Decode masks apart from their images, so that a missing or misfitting one is no error."""
        masks = batch.map(lambda row: {column: row.get(column) or _NO_MASK})
        decoded = masks.decode_image(column, raw=True, folder=self.folder).rows(seed)
        for row, mask in zip(rows, decoded, strict=True):
            row[column] = mask[column] if row.get(column) else None

    def _overlay(self, row: Row) -> Overlay:
        cells: list[Any] = [row.get(name or "") for name in (self.mask, self.boxes, self.labels)]
        mask, boxes, labels = cells
        if _axes(boxes) and labels is not None and (not _axes(labels) or len(labels) != len(boxes)):
            warn(
                f"--sheet: {self.labels!r} does not have one entry for each box, and is not shown. "
                "If a crop removes boxes, name it in decode_image(box_columns=)."
            )
            labels = None
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        return Overlay(mask, boxes, self.box_format or "xyxy", labels)


def _first_cells(rows: list[Row]) -> Row:
    """For each column, the first cell that is neither null nor empty."""
    cells: Row = {}
    for name, cell in (item for row in rows for item in row.items()):
        if cells.get(name) is None or (isinstance(cells[name], list | str) and not cells[name]):
            cells[name] = cell
    return cells


def _axes(cell: Any) -> int:
    if hasattr(cell, "getbands"):
        return 2
    if isinstance(cell, list):
        return 1 + (_axes(cell[0]) if cell else 0)
    return len(getattr(cell, "shape", ()))


def _are_boxes(cell: Any) -> bool:
    return _axes(cell) == 2 and all(len(box) == 4 for box in cell)


def _with_channels(cell: Any) -> Any:
    """Add an axis to a gray image that is only height x width."""
    return cell[..., None] if len(getattr(cell, "shape", ())) == 2 else cell


def _is_file(cell: Any) -> bool:
    return kind_of_file(cell) == "image"


def _captions(rows: list[Row], column: str) -> list[object] | None:
    if (name := next((n for n in _CAPTIONS if n in rows[0] and n != column), None)) is None:
        return None
    cells = (row.get(name, "") for row in rows)
    return [" | ".join(map(str, cell)) if isinstance(cell, list) else cell for cell in cells]
