"""The second half of `decode_image(decoder="device")`: decode, crop, resize and flip there."""

from collections.abc import Callable, Sequence
from typing import Any

from feedline.core.errors import DataError, require
from feedline.steps.media.pending import PendingJpeg


def has_jpegs(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(cell, PendingJpeg) for cell in value)


def decoded(cells: Sequence[Any], device: Any, copied: Callable[[Any], Any]) -> Any:
    """What the CPU decoder's batch would be: uint8 with channels last, stacked if shapes allow.

    Images of other formats are among the cells, already decoded. They are only `copied`.
    """
    vision = require("torchvision.io", extra="gpu-jpeg", purpose='decoder="device"')
    import torch

    jpegs = [cell for cell in cells if isinstance(cell, PendingJpeg)]
    files = [torch.frombuffer(bytearray(jpeg.data), dtype=torch.uint8) for jpeg in jpegs]
    try:
        wholes = vision.decode_jpeg(files, mode=vision.ImageReadMode.RGB, device=device)
    except RuntimeError as error:
        raise DataError(
            f"decode_image: a JPEG in this batch cannot be decoded on {device} ({error}). Pass "
            'decoder="cpu", which names the file and can skip it.'
        ) from error
    ready = map(finished, wholes, jpegs)
    images = [next(ready) if isinstance(cell, PendingJpeg) else copied(cell) for cell in cells]
    return torch.stack(images) if len({image.shape for image in images}) == 1 else images


def finished(whole: Any, jpeg: PendingJpeg) -> Any:
    """From a whole image with its channels first, what `jpeg` asks for."""
    from torch.nn.functional import interpolate

    left, top, right, bottom = jpeg.box
    image = whole[:, top:bottom, left:right]
    if jpeg.size is not None and image.shape[1:] != jpeg.size:
        resized = interpolate(image[None].float(), jpeg.size, mode="bilinear", antialias=True)
        image = resized[0].round_().clamp_(0, 255).to(whole.dtype)
    return (image.flip(-1) if jpeg.flip else image).movedim(0, -1)
