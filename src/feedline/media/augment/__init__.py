"""torchvision and albumentations transforms as a step."""

from feedline.media.augment.step import Augment

__all__ = ["Augment"]
