"""`device=` and `normalize=`, on the CPU and on a GPU if there is one."""

from collections import namedtuple

import numpy as np
import pytest
import torch

import feedline as fl

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NUMBERS = fl.source([{"n": n} for n in range(24)])


def test_all_tensors_reach_the_device_also_from_collate_and_peek(device):
    device = "meta" if device == "cpu" else device
    loader = fl.Loader(NUMBERS, 4, device=device)
    assert {batch["n"].device.type for batch in [loader.peek(), *loader]} == {device}

    Pair = namedtuple("Pair", "inputs names")
    nest = Pair({"x": [torch.ones(2), np.ones(2)]}, ["a"])
    batch = next(iter(fl.Loader(NUMBERS, 4, device=device, collate=lambda rows: nest)))
    assert [x.device.type for x in batch.inputs["x"]] == [device] * 2
    assert batch.names == ["a"]
    assert nest.inputs["x"][0].is_cpu


@pytest.mark.filterwarnings("ignore::feedline.errors.FeedlineWarning")  # Of shapes that differ.
@pytest.mark.parametrize("widths", [(6, 6), (6, 7)], ids=["stacked", "listed"])
@pytest.mark.parametrize("frames", [(), (3,)], ids=["images", "videos"])
@pytest.mark.parametrize("first", [False, True], ids=["channels last", "channels first"])
@pytest.mark.parametrize(
    ("channels", "pair"), [(3, (MEAN, STD)), (3, (0.5, 0.25)), (1, (0.5, 0.25))], ids=str
)
def test_images_are_normalised_with_their_channels_first(
    device, widths, frames, first, channels, pair
):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*frames, 5, width, channels), np.uint8) for width in widths]
    rows = fl.source([{"image": np.moveaxis(x, -1, -3) if first else x} for x in images])
    (batch,) = fl.Loader(rows, 2, device=device, normalize={"image": pair})
    wanted = [torch.tensor((x / 255 - pair[0]) / pair[1], device=device) for x in images]
    torch.testing.assert_close(list(batch["image"]), [x.float().movedim(-1, -3) for x in wanted])


@pytest.mark.parametrize("rows", [1, 3, 8])
@pytest.mark.parametrize("pair", [(0.5, 0.25), (MEAN, STD)], ids=str)
def test_the_rows_of_a_batch_are_not_taken_for_channels(rows, pair):
    gray = fl.source({"image": np.zeros((rows, 5, 6), np.uint8)})
    with pytest.raises(fl.DataError, match="with an axis of as many channels"):
        list(fl.Loader(gray, rows, normalize={"image": pair}))


def test_one_mean_for_many_bands_gets_a_warning():
    bands = fl.source({"image": np.zeros((2, 13, 5, 6), np.uint8)})
    with pytest.warns(fl.FeedlineWarning, match="a mean and a std for each channel"):
        list(fl.Loader(bands, 2, normalize={"image": (0.5, 0.25)}))
    (batch,) = fl.Loader(bands, 2, normalize={"image": ([0.5] * 13, [0.25] * 13)})
    assert batch["image"].shape == (2, 13, 5, 6)


def test_images_that_have_no_axis_as_long_as_the_means_are_refused():
    rows = fl.source([{"image": np.zeros((5, 6, 4), np.uint8)}])
    with pytest.raises(fl.DataError, match=r"as there are means \(3\), first or last"):
        list(fl.Loader(rows, 1, normalize={"image": (MEAN, STD)}))
