"""A JPEG whose decoding is left to the loader's device."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class PendingJpeg:
    """An upright, whole, colour or gray JPEG, and what is to be done to its pixels."""

    data: bytes = field(repr=False)
    box: tuple[int, int, int, int]
    """The part to keep: left, top, right and bottom."""
    size: tuple[int, int] | None
    """The height and width to resize the box to. None keeps them."""
    flip: bool

    @property
    def nbytes(self) -> int:
        return len(self.data)
