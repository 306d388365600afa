"""Every transform of both libraries gives a row the same pixels, whatever else runs."""

import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from contract import plain
from torchvision.transforms import v2

import feedline as fl
from feedline.cache.fingerprint import Hasher
from feedline.data.block import Block, columns_of
from feedline.data.origin import Origins

pytestmark = pytest.mark.slow

ROWS = 3
CROP = {"height": 24, "width": 24}
FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.ColorJitter(0.5)]
TORCHVISION = {
    **dict.fromkeys(["RandomApply", "RandomChoice", "RandomOrder"], (FLIPS,)),
    **dict.fromkeys(["CenterCrop", "FiveCrop", "RandomCrop", "RandomResizedCrop"], (24,)),
    **dict.fromkeys(["Pad", "RandomAffine", "RandomRotation", "Resize", "TenCrop"], (20,)),
    "ColorJitter": (0.4, 0.4, 0.4, 0.1),
    "GaussianBlur": (5,),
    "JPEG": ((10, 90),),
    "RandomAdjustSharpness": (2,),
    "RandomPosterize": (3,),
    "RandomResize": (20, 60),
    "RandomShortestSize": ([20, 30, 50],),
    "RandomSolarize": (100,),
    "ScaleJitter": ((40, 40),),
}
NOT_SWEPT = [
    *("Compose", "CutMix", "Lambda", "MixUp", "Transform", "UniformTemporalSubsample"),
    *("ConvertBoundingBoxFormat", "SanitizeKeyPoints", "SetClampingMode"),
    *("LinearTransformation", "Normalize", "ToDtype", "ToPILImage", "ToTensor"),
]
"""They need other inputs. None is random but CutMix and MixUp, which test_seeding.py has."""
ALBUMENTATIONS = {
    **dict.fromkeys(["CenterCrop", "RandomCrop", "Resize", "CropNonEmptyMaskIfExists"], CROP),
    **dict.fromkeys(["RandomSizedBBoxSafeCrop", "AtLeastOneBBoxRandomCrop"], CROP),
    "Affine": {"rotate": (-30, 30)},
    "ConstrainedCoarseDropout": {"mask_indices": [1]},
    "Crop": {"x_max": 20, "y_max": 20},
    "CropAndPad": {"px": (-5, 5)},
    "GridElasticDeform": {"num_grid_xy": (3, 3), "magnitude": 4},
    "HEStain": {"method": "vahadane"},  # It fits an object of its own to each image.
    "LongestMaxSize": {"max_size": [20, 30, 40]},
    "Mosaic": {"target_size": (48, 48), "cell_shape": (32, 32)},
    "PadIfNeeded": {"min_height": 60, "min_width": 60, "position": "random"},
    "RandomResizedCrop": {"size": (24, 24)},
    "RandomSizedCrop": {"min_max_height": (10, 30), "size": (24, 24)},
    "SmallestMaxSize": {"max_size": [20, 30, 40]},
    "XYMasking": {"num_masks_x": (1, 3), "mask_x_length": (2, 8)},
}
REFERENCES = [np.random.default_rng(n).integers(0, 256, (40, 48, 3), np.uint8) for n in range(5)]
METADATA = {
    "A.FDA": ("fda_metadata", REFERENCES),
    "A.HistogramMatching": ("hm_metadata", REFERENCES),
    "A.Mosaic": ("mosaic_metadata", [{"image": x, "mask": x[..., 0] % 2} for x in REFERENCES]),
    "A.OverlayElements": ("overlay_metadata", {"image": REFERENCES[0][:9, :9]}),
    "A.PixelDistributionAdaptation": ("pda_metadata", REFERENCES),
    "A.RandomCropNearBBox": ("cropping_bbox", [10, 10, 30, 30]),
}


def classes(module, base):
    found = inspect.getmembers(
        module, lambda each: inspect.isclass(each) and issubclass(each, base)
    )
    return dict(found)


def of_torchvision():
    for name, kind in classes(v2, v2.Transform).items():
        if name not in NOT_SWEPT:
            yield pytest.param(lambda k=kind, n=name: k(*TORCHVISION.get(n, ())), id=f"v2.{name}")


def of_albumentations():
    for name, kind in classes(A, (A.ImageOnlyTransform, A.DualTransform)).items():
        abstract = kind.apply is A.BasicTransform.apply or name.startswith("Base")
        if not abstract and name != "TextImage":  # It needs a font.
            arguments = {"p": 1, **ALBUMENTATIONS.get(name, {})}
            yield pytest.param(lambda k=kind, a=arguments: k(**a), id=f"A.{name}")
    parts = [A.HorizontalFlip(), A.GaussNoise(), A.Rotate()]
    for kind in (A.OneOf, A.SomeOf, A.RandomOrder, A.Sequential, A.ReplayCompose):
        yield pytest.param(lambda k=kind: k(parts), id=f"A.{kind.__name__}")


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (40, 48, 3), np.uint8)


def scene(n):
    mask = np.zeros((40, 48), np.uint8)
    mask[8:20, 10 + n : 30] = 1
    row = {"image": picture(n), "mask": mask, "boxes": [[10 + n, 8, 30, 20]], "labels": [n]}
    return row | dict(METADATA.values())


def columns_for(name):
    if "Augment" in name or name in ("v2.AugMix", "v2.FiveCrop", "v2.TenCrop"):
        return ["image"]
    objects = [] if name in ("A.Mosaic", "A.OverlayElements") else ["boxes", "labels"]
    further = {METADATA[name][0]: "metadata"} if name in METADATA else {}
    return {role: role for role in ["image", "mask", *objects]} | further


def generators():
    numpy = np.random.get_state()  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy[1].tobytes(), numpy[2]


@pytest.fixture(scope="module")
def scenes():
    return [scene(n) for n in range(ROWS)]


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(2) as threads:
        yield threads


@pytest.mark.filterwarnings("ignore", "error::feedline.errors.FeedlineWarning")
@pytest.mark.parametrize("make", [*of_torchvision(), *of_albumentations()])
def test_a_row_gets_the_same_pixels_in_any_order_on_any_thread(make, scenes, pool, request):
    name, transform = request.node.callspec.id, make()
    if name == "v2.GaussianNoise":
        transform = v2.Compose([v2.ToDtype(torch.float32, scale=True), transform])
    columns = columns_for(name)
    (step,) = fl.source(scenes).select(*columns).augment(transform, columns)._op.transforms
    identity = Hasher(keyed=False).fingerprint(step.identity())
    block = Block(columns_of(scenes), Origins.of(0, "scenes", np.arange(ROWS), 0))

    def rows(some):
        outcome = step.run(some)
        assert not outcome.row_errors
        return list(map(plain, outcome.block.only(step.writes).rows()))

    def after_other_draws(n):
        torch.rand(1), random.random(), np.random.rand(), cv2.setRNGSeed(n)  # noqa: NPY002
        return rows(block.slice(n, n + 1))[0]

    before = generators()
    expected = rows(block)
    assert generators() == before
    assert list(pool.map(after_other_draws, reversed(range(ROWS)))) == expected[::-1]
    assert Hasher(keyed=False).fingerprint(step.identity()) == identity
