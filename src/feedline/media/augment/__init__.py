"""`augment`: runs a torchvision or albumentations transform as a step."""

from feedline.media.augment.step import Augment

__all__ = ["Augment"]
