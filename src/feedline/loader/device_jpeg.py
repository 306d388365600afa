"""`decoder="device"`: JPEG files are decoded, cropped, resized and flipped on the device."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from feedline.errors import DataError, MissingExtraError
from feedline.media.image.geometry import PendingJpeg

_CALL_BYTES = 256 << 20
"""The pixels that one call decodes. Images are whole until they are cropped, and may be large."""
_decoding = threading.Lock()


def decoded(cells: Sequence[Any], device: Any, copied: Callable[[Any], Any]) -> Any:
    """What the CPU decoder's batch would be: uint8 with channels last, stacked if shapes allow.

    Images of other formats are among the cells, already decoded. They are only `copied`.
    """
    import torch

    jpegs = [cell for cell in cells if isinstance(cell, PendingJpeg)]
    ready = iter([image for some in _calls(jpegs) for image in _images(some, device)])
    images = [next(ready) if isinstance(cell, PendingJpeg) else copied(cell) for cell in cells]
    if len({getattr(image, "shape", None) for image in images}) == 1:
        return torch.stack(images)
    return images


def _calls(jpegs: Sequence[PendingJpeg]) -> Iterator[list[PendingJpeg]]:
    """The JPEGs in groups that are small enough to decode in one call."""
    from feedline.media.image.jpeg import header_of

    some: list[PendingJpeg] = []
    nbytes = 0
    for jpeg in jpegs:
        header = header_of(jpeg.data)
        assert header is not None
        own = 3 * header.width * header.height
        if some and nbytes + own > _CALL_BYTES:
            yield some
            some, nbytes = [], 0
        some.append(jpeg)
        nbytes += own
    yield some


def _images(jpegs: Sequence[PendingJpeg], device: Any) -> list[Any]:
    import torch

    files = [torch.frombuffer(bytearray(jpeg.data), dtype=torch.uint8) for jpeg in jpegs]
    if device.type != "cuda":
        return [image.to(device) for image in map(finished, _whole_images(files, "cpu"), jpegs)]
    with _alone_on_a_stream(device) as callers:
        images = list(map(finished, _whole_images(files, device), jpegs))
    for image in images:
        image.record_stream(callers)
    return images


@contextmanager
def _alone_on_a_stream(device: Any) -> Iterator[Any]:
    """Work on a stream that is idle and that no other thread uses. Gives the caller's stream.

    Torch reuses a stream's freed memory at once, trusting that stream's order. But nvJPEG writes
    out of that order (pytorch/vision#9606), and so over what queued kernels have yet to read.
    """
    import torch

    callers = torch.cuda.current_stream(device)
    with _decoding:
        stream = _stream(device)
        stream.synchronize()
        with torch.cuda.stream(stream):
            yield callers
        callers.wait_stream(stream)


@cache
def _stream(device: Any) -> Any:
    import torch

    # Torch lends streams in turn from a pool for each priority, and a loader's have the usual one.
    return torch.cuda.Stream(device, priority=-1)


def _whole_images(files: list[Any], device: Any) -> list[Any]:
    decode_jpeg, rgb = _decoder()
    try:
        wholes: list[Any] = decode_jpeg(files, mode=rgb, device=device)
    except RuntimeError as error:
        raise DataError(
            f"decode_image: a JPEG in this batch cannot be decoded on {device} ({error}). Pass "
            'decoder="cpu", which names the file and can skip it.'
        ) from error
    return wholes


@cache
def _decoder() -> tuple[Callable[..., Any], Any]:
    """TorchCodec's decoder, or else torchvision's, which is deprecated."""
    # Before 0.16, TorchCodec decodes no images, and raises at import if it finds no FFmpeg.
    with suppress(ImportError, RuntimeError):
        from torchcodec.decoders import decode_jpeg

        return decode_jpeg, "RGB"
    with suppress(ImportError):
        from torchvision.io import ImageReadMode, decode_jpeg

        return decode_jpeg, ImageReadMode.RGB
    raise MissingExtraError(
        'decoder="device" needs torchcodec 0.16 or later. In a checkout of feedline, run: '
        'pip install ".[gpu-jpeg]"'
    )


def finished(whole: Any, jpeg: PendingJpeg) -> Any:
    """From a whole image with its channels first, what `jpeg` asks for, in memory of its own."""
    import torch

    left, top, right, bottom = jpeg.box
    image = whole[:, top:bottom, left:right]
    if jpeg.size is not None and image.shape[1:] != jpeg.size:
        resized = torch.nn.functional.interpolate(
            image[None].float(), jpeg.size, mode="bilinear", antialias=True
        )
        image = resized[0].round_().clamp_(0, 255)
    image = (image.flip(-1) if jpeg.flip else image).movedim(0, -1)
    return image.to(whole.dtype, copy=True, memory_format=torch.contiguous_format)
