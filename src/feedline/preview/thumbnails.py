"""Makes small pictures of the cells that hold or name images and videos, for a notebook."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait
from contextvars import Context
from functools import partial
from os import PathLike, fsdecode
from typing import Any, NamedTuple

import numpy as np

from feedline.data.block import Block
from feedline.data.origin import Origins
from feedline.io.stores.urls import is_web
from feedline.media.image.contact_sheet import is_images, thumbnail
from feedline.media.image.step import DecodeImage
from feedline.media.stated_size import EBML
from feedline.media.step import MediaStep
from feedline.media.video.step import DecodeVideo
from feedline.plan.logical import Op
from feedline.plan.read import sources_of
from feedline.runtime.pools import THREAD_PREFIX, ThreadPool
from feedline.runtime.task import stopping
from feedline.sources.files import Files
from feedline.sources.media_files.tree import is_image, is_video

_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_IMAGE_BRANDS = (b"WEBP", b"avif")
_LONGEST_PATH = 4096

_SIDE, _FRAMES = 96, 4
_LEAST_GREY_SIDE, _MOST_GREY_RATIO = 16, 8
"""An array of two axes that is smaller or narrower is more likely boxes or a stereo sound."""
_MOST_FILE_BYTES = 64 << 20
_AT_ONCE = 8
_TIMEOUT_SECONDS = 10.0
"""After this long, no further request is started for any of the files."""
_ONE_TRY = {"timeout": 3, "retries": 0}
"""Links in a data set are often dead, and retries that suit a training run would take minutes."""
_CELL = "\0cell"


class PictureCell(NamedTuple):
    value: Any
    origins: Origins
    """Its row's origin says where a relative path starts, and which credentials reach it."""
    is_mask: bool


class Thumbnail(NamedTuple):
    jpeg: bytes = b""
    problem: str = ""


def kind_of_file(cell: Any) -> str | None:
    """Say whether the cell names or holds an "image" or a "video". A list goes by its first."""
    if isinstance(cell, list):
        return kind_of_file(cell[0]) if cell else None
    if isinstance(cell, dict):  # As the Hub stores them.
        return kind_of_file(cell.get("bytes")) or kind_of_file(cell.get("path"))
    if isinstance(cell, str | PathLike):
        if len(name := fsdecode(cell)) > _LONGEST_PATH:
            return None
        name = name.partition("?")[0] if is_web(name) else name
        return "video" if is_video(name) else "image" if is_image(name) else None
    if not isinstance(cell, bytes):
        return None
    if cell.startswith(_IMAGE_STARTS) or cell[8:12] in _IMAGE_BRANDS:
        return "image"
    is_clip = cell.startswith(EBML) or cell[4:8] == b"ftyp" or cell[8:12] == b"AVI "
    return "video" if is_clip and cell[8:12] != b"M4A " else None


def has_picture(value: Any) -> bool:
    try:
        return kind_of_file(value) is not None or _pixels(value) is not None
    except Exception:  # A cell may be any object of the user's.
        return False


def thumbnails(op: Op, cells: Sequence[PictureCell]) -> list[Thumbnail]:
    """Make a thumbnail of each cell, or say why not. It never raises, and ends its threads."""
    given_up, steps = threading.Event(), _Thumbnailer(op)

    def work(cell: PictureCell) -> Thumbnail:
        stopping.set(given_up)
        return steps.thumbnail(cell)

    pool = ThreadPool(_AT_ONCE, f"{THREAD_PREFIX}-preview")
    try:
        futures = [pool.submit(partial(Context().run, work, cell)) for cell in cells]
        wait(futures, _TIMEOUT_SECONDS)
    finally:
        given_up.set()
        pool.close()
    return list(map(_result, futures))


def _result(future: Future[Thumbnail]) -> Thumbnail:
    try:
        return future.result()
    except CancelledError:
        return Thumbnail(problem="it took too long")
    except Exception as error:
        return Thumbnail(problem=f"{type(error).__name__}: {error}")


class _Thumbnailer:
    """Sends files through the media steps, so that they are found and read as in a pipeline."""

    def __init__(self, op: Op) -> None:
        tables = (each for each in sources_of(op) if isinstance(each, Files) and each.files)
        plain = all(each.files[0].store.context.plain for each in tables)
        self._op, self._lock = op, threading.Lock()
        self._steps: dict[str, MediaStep[Any]] = {}
        self._options: Any = {
            "on_error": "skip",
            "max_file_bytes": _MOST_FILE_BYTES,
            "storage_options": _ONE_TRY if plain else None,
            "concurrency": 1,
        }

    def thumbnail(self, cell: PictureCell) -> Thumbnail:
        value = cell.value
        if (kind := kind_of_file(value)) is None:
            pixels = _pixels(value)
            # As bytes, a mask's few ids would all look black.
            pixels = np.asarray(pixels, np.float32) if cell.is_mask else pixels
            return Thumbnail(thumbnail(pixels, _SIDE, _FRAMES))
        if isinstance(value, list):
            value = value[:_FRAMES] if kind == "image" else value[0]
        outcome = self._step(kind).run(Block({_CELL: [value]}, cell.origins))
        for error in outcome.row_errors:
            if isinstance(error.cause, CancelledError):
                raise error.cause
            return Thumbnail(problem=error.reason)
        return Thumbnail(thumbnail(outcome.block.columns[_CELL][0], _SIDE, _FRAMES))

    def _step(self, kind: str) -> MediaStep[Any]:
        with self._lock:
            if kind not in self._steps:
                self._steps[kind] = self._image_step() if kind == "image" else self._video_step()
            return self._steps[kind]

    def _image_step(self) -> DecodeImage:
        options = self._options | {"short_side": _SIDE}
        return DecodeImage(self._op, _CELL, None, None, None, False, options)

    def _video_step(self) -> DecodeVideo:
        whole: Any = dict.fromkeys(["fps", "offset", "duration", "clip", "size", "crop"])
        return DecodeVideo(
            self._op, _CELL, None, _FRAMES, flip=False, options=self._options, **whole
        )


def _pixels(value: Any) -> Any:
    """Return the value as an image or several, if it has such a shape, or else None."""
    if isinstance(value, list) and _depth(value) > 2:  # As Parquet gives an array back.
        value = np.asarray(value)
        if value.dtype.kind == "i" and value.size and 0 <= value.min() <= value.max() <= 255:
            value = value.astype(np.uint8)
    if len(shape := getattr(value, "shape", ())) == 2:
        fits = max(_LEAST_GREY_SIDE, max(shape) / _MOST_GREY_RATIO) <= min(shape)
        value = np.asarray(value)[..., None] if fits and hasattr(value, "dtype") else None
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        return None
    return value if is_images([value]) else None


def _depth(value: Any) -> int:
    """Count the levels of nested lists that end in numbers. Any other value has 0."""
    depth = 0
    while isinstance(value, list) and value and depth < 5:
        value, depth = value[0], depth + 1
    return depth if isinstance(value, int | float) else 0
