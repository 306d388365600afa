"""Moves bounding boxes through their image's crop, resize and flip."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.column import Column, is_list
from feedline.errors import BadFile, warn
from feedline.media.image.geometry import Placement, turned, upright_box
from feedline.media.image.options import BoxFormat

BOX_FORMATS = get_args(BoxFormat)


def placed(
    cell: Any, box_format: str, placement: Placement, turn: int
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the boxes in the finished image, clipped to it, and which have any area left.

    `turn` is the orientation that makes the cell's boxes upright.
    """
    width, height = placement.width, placement.height
    given = _as_array(cell)
    _check_scale(given, box_format)
    corners = to_corners(given, box_format, *turned((width, height), turn))
    if (backwards := (corners[:, 2:] < corners[:, :2]).any(axis=1)).any():
        raise BadFile(
            f"the box {given[backwards][0].tolist()} has a negative width or height as "
            f'{box_format!r}. If boxes are x, y, width and height, pass box_format="xywh"'
        )
    crop, (down, across) = placement.box, placement.size
    edges = np.stack(upright_box(corners.T, width, height, turn), axis=1)
    edges = (edges - [crop.left, crop.top] * 2) * ([across / crop.width, down / crop.height] * 2)
    edges = edges.clip(0, [across, down] * 2)
    if placement.flips:
        edges[:, [0, 2]] = across - edges[:, [2, 0]]
    edges = edges.astype(np.float32)  # A sliver that has no area in this type must not count.
    visible = (edges[:, 2:] > edges[:, :2]).all(axis=1)
    return _from_corners(edges, box_format, across, down), visible


def to_corners(boxes: NDArray[Any], box_format: str, width: int, height: int) -> NDArray[Any]:
    """Convert N x 4 boxes in an image of this size to x1, y1, x2, y2 in pixels."""
    if box_format == "xyxy":
        return boxes
    if box_format == "yolo":
        boxes = boxes * ([width, height] * 2)
    starts, sides = boxes[:, :2], boxes[:, 2:]
    starts = starts if box_format == "xywh" else starts - sides / 2
    return np.hstack([starts, starts + sides])


def _from_corners(
    corners: NDArray[np.float32], box_format: str, width: int, height: int
) -> NDArray[np.float32]:
    if box_format == "xyxy":
        return corners
    starts, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
    boxes = np.hstack([starts if box_format == "xywh" else starts + sides / 2, sides])
    return (boxes / ([width, height] * 2) if box_format == "yolo" else boxes).astype(np.float32)


def _as_array(cell: Any) -> NDArray[np.float64]:
    """Convert a cell to N x 4. A null holds no boxes, and four numbers are one box."""
    try:
        # pandas has a list of lists as an array of objects.
        boxes = np.asarray([] if cell is None else list(cell) if _of_objects(cell) else cell)
        if boxes.shape in ((0,), (4,)):
            boxes = boxes.reshape(-1, 4)
        if boxes.shape[1:] == (4,) and boxes.dtype.kind in "iuf" and np.isfinite(boxes).all():
            return boxes.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise BadFile(f"boxes must be N x 4 finite numbers, not {cell!r:.60}")


def _of_objects(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype == object


def _check_scale(boxes: NDArray[np.float64], box_format: str) -> None:
    """Catch fractions that are taken for pixels, or the reverse, which would lose every box."""
    most = boxes.max(initial=0)
    if box_format == "yolo" and most > 2:
        raise BadFile(f'box_format="yolo" is in fractions of the image, but a box has {most:g}')
    if box_format != "yolo" and most <= 1 and (boxes % 1).any():
        warn(
            f"decode_image: box_format={box_format!r} is in pixels, but a row's boxes are all "
            'within 0 and 1. Scale them first, or pass box_format="yolo" for fractions of the '
            "image that give a center, a width and a height."
        )


def entries_left_out(before: Block, new: Mapping[str, Column], boxes: str) -> list[str]:
    """List the columns that still have an entry for each box after a step has dropped some.

    A column counts if it has as many entries as there were boxes, in rows whose numbers differ.
    """
    counts = _lengths(before.get(boxes))
    if len(set(counts)) < 2 or counts == _lengths(new[boxes]):
        return []
    return [n for n in before.names if n not in new and _lengths(before.get(n)) == counts]


def _lengths(values: Column) -> list[int | None]:
    """The length of each cell, or None for a cell that is no list or array."""
    if isinstance(values, pa.Array) and is_list(values.type):
        return list(values.value_lengths().to_pylist())
    return [
        len(cell) if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0 else None
        for cell in (values if isinstance(values, list) else ())
    ]
