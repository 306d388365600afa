import io
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from integrations.jobs.diverging import assert_refused
from integrations.jobs.with_torch import ENDLESS, NUMBERS, numbers
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import feedline as fl
from feedline.loader.device import finished
from feedline.media.image.geometry import PendingJpeg

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
forks = pytest.mark.filterwarnings(
    "ignore:A Loader runs in a DataLoader's worker",
    "ignore:This DataLoader will create",
    "ignore:.*is multi-threaded, use of fork",
)


def share(rank, world_size, batch_size):
    return numbers(fl.Loader(NUMBERS, batch_size, rank=rank, world_size=world_size))


def test_torch_batches_are_the_numpy_batches_as_tensors():
    rows = fl.source([{"text": "ab", "x": 0.5, "s": "p"}, {"text": "c", "x": 1.5, "s": "q"}])
    (arrays,), (tensors,) = (
        fl.Loader(rows.tokenize("bytes"), 2, format=f) for f in ("numpy", "torch")
    )
    assert tensors.pop("s") == arrays.pop("s") == ["p", "q"]
    torch.testing.assert_close(tensors, {name: torch.tensor(x) for name, x in arrays.items()})


def test_tensors_from_a_function_are_stacked_and_padded():
    def tensors(row):
        n = row["n"]
        return {"one": torch.tensor(n), "ragged": torch.ones(n), "image": torch.ones(3, 2, 2)}

    (batch,) = fl.Loader(NUMBERS.take(3).map(tensors), 3, format="torch")
    assert batch["one"].tolist() == [0, 1, 2]
    assert batch["ragged"].tolist() == [[0, 0], [1, 0], [1, 1]]
    assert (batch["image"].shape, batch["image"].dtype) == ((3, 3, 2, 2), torch.float32)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_all_tensors_reach_the_device_also_from_collate_and_peek(device):
    loader = fl.Loader(NUMBERS, 4, device=device)
    assert {batch["n"].device.type for batch in [loader.peek(), *loader]} == {device}

    Pair = namedtuple("Pair", "inputs names")
    nest = Pair({"x": [torch.ones(2), np.ones(2)]}, ["a"])
    batch = next(iter(fl.Loader(NUMBERS, 4, device=device, collate=lambda rows: nest)))
    assert [x.device.type for x in batch.inputs["x"]] == [device] * 2
    assert batch.names == ["a"]
    assert nest.inputs["x"][0].is_cpu


def images(shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, shape, np.uint8) for shape in shapes]


def normalised(image):
    return torch.tensor((image / 255 - MEAN) / STD, dtype=torch.float32).movedim(-1, 0)


@devices
@pytest.mark.parametrize("widths", [(5, 5), (5, 6)], ids=["stacked", "listed"])
def test_images_are_normalised_on_the_device_with_their_channels_first(device, widths):
    pictures = images([(4, width, 3) for width in widths])
    rows = fl.source([{"image": image} for image in pictures])
    (batch,) = fl.Loader(rows, 2, device=device, normalize={"image": (MEAN, STD)})
    wanted = [normalised(image).to(device) for image in pictures]
    torch.testing.assert_close(list(batch["image"]), wanted)


@needs_gpu
def test_batches_stay_intact_while_the_gpu_lags_behind_the_copies():
    rows = NUMBERS.map(lambda row: {"x": np.full((512, 512, 3), row["n"], np.uint8)}).repeat(8)
    work, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in fl.Loader(rows, 1, device="cuda", memory="4MB"):
        work = work @ work / 4096
        sums.append(batch["x"].float().mean())
    assert torch.stack(sums).round().tolist() == list(range(24)) * 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "must be a torch device"),
        ({"device": "cuda:99"}, "torch finds"),
        ({"normalize": (MEAN, STD)}, "must be a dict"),
        ({"normalize": {"n": MEAN}}, r"must be True, .* or \(mean, std\), each"),
        ({"normalize": {"n": (0, 0)}}, "std above 0"),
        ({"normalize": {"image": (0, 1)}}, "no column 'image'"),
        ({"normalize": {"n": (0, 1)}}, "must hold uint8 images"),
    ],
)
def test_a_bad_device_or_normalisation_is_refused(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        list(fl.Loader(NUMBERS, 2, **options))


def smooth_image():
    return Image.fromarray(images([(6, 8, 3)])[0]).resize((80, 60), Image.Resampling.BICUBIC)


@devices
@pytest.mark.parametrize("size", [None, (16, 24)])
def test_a_jpeg_is_cropped_resized_and_flipped_as_pillow_does_it(device, size):
    image, box = smooth_image(), (10, 5, 70, 50)
    whole = torch.tensor(np.array(image), device=device).movedim(-1, 0)
    wanted = image.crop(box)
    wanted = wanted.resize(size[::-1], Image.Resampling.BILINEAR) if size else wanted
    found = finished(whole, PendingJpeg(b"", box, size, flip=True)).cpu().numpy()
    assert found.dtype == np.uint8
    np.testing.assert_allclose(found.astype(int), np.array(wanted)[:, ::-1], atol=1)


def encoded(kinds):
    files = [io.BytesIO() for _ in kinds]
    for file, kind in zip(files, kinds, strict=True):
        smooth_image().save(file, kind, quality=95, subsampling=0)
    return fl.source([{"image": file.getvalue()} for file in files])


@needs_gpu
def test_the_gpu_decodes_jpegs_to_nearly_the_pixels_of_the_cpu():
    batches = []
    for decoder in ("cpu", "device"):
        rows = encoded(["jpeg", "png", "jpeg"]).decode_image("image", size=32, decoder=decoder)
        batches += fl.Loader(rows, 3, device="cuda")
    assert batches[0]["image"].dtype == batches[1]["image"].dtype
    assert (batches[0]["image"].float() - batches[1]["image"]).abs().mean() < 3


def test_jpegs_that_are_left_to_the_device_need_one():
    with pytest.raises(fl.ArgumentError, match="the Loader has no device"):
        list(fl.Loader(encoded(["jpeg"]).decode_image("image", decoder="device"), 1))


class Wrapper(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def failure(make, workers):
    """What a worker raises. Warnings are errors here, and so they are in a fork."""

    def attempt():
        try:
            yield from make()
        except (fl.FeedlineError, fl.FeedlineWarning) as error:
            yield str(error)

    return next(iter(DataLoader(Wrapper(attempt), batch_size=None, num_workers=workers)))


@forks
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("how", ["itself", "in a data set", "made in the worker"])
def test_a_dataloader_gives_the_loaders_batches_once(how, workers):
    loader = fl.Loader(NUMBERS.shuffle(), 5)
    wanted = numbers(fl.Loader(NUMBERS.shuffle(), 5))
    loader.peek()  # Its threads do not survive a fork.
    data = {
        "itself": loader,
        "in a data set": Wrapper(lambda: loader),
        "made in the worker": Wrapper(lambda: fl.Loader(NUMBERS.shuffle(), 5)),
    }
    assert numbers(DataLoader(data[how], batch_size=None, num_workers=workers)) == wanted


@forks
def test_workers_that_are_given_ranks_of_their_own_all_deliver():
    own = Wrapper(lambda: fl.Loader(NUMBERS, 4, rank=get_worker_info().id, world_size=2))
    batches = numbers(DataLoader(own, batch_size=None, num_workers=2))
    assert batches == numbers(fl.Loader(NUMBERS, 4))
    assert "rows would repeat" in failure(lambda: fl.Loader(NUMBERS, 4, world_size=1), workers=2)


def test_a_loader_in_a_worker_warns_that_the_original_stays_behind():
    assert "state_dict() stays behind" in failure(lambda: fl.Loader(NUMBERS, 4), workers=1)


@pytest.mark.slow
class TestOnFourRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def results(on_ranks):
        return on_ranks("with_torch", 4)

    def test_the_rank_comes_from_the_process_group(self, results):
        assert results["whole_world"] == [share(rank, 4, 3) for rank in range(4)]

    def test_tensor_parallel_peers_get_the_same_rows(self, results):
        for rank, found in enumerate(results["groups"]):
            assert found["group"] == found["line"] == share(rank // 2, 2, 6)
            assert found["mesh"] == share(rank, 4, 6)

    def test_a_rank_outside_the_group_is_refused(self, results):
        refusal = "This process is not a member of group."
        assert results["outsiders"] == [refusal, 0, refusal, 1]

    def test_distributed_checkpoint_takes_the_loader_and_resumes_on_two_ranks(self, results):
        steps = numbers(fl.Loader(NUMBERS.shuffle().filter(lambda row: True), 8))
        ranks = results["checkpoint"]
        assert sorted(n for rank in ranks for n in rank["before"][0]) == sorted(steps[0])
        after = zip(ranks[0]["after"], ranks[1]["after"], strict=True)
        assert [sorted(a + b) for a, b in after] == list(map(sorted, steps[1:]))

    @pytest.mark.parametrize("case", ["agreeing", "tensor-parallel", "lanes"])
    def test_ranks_that_agree_pass_the_check_of_digests(self, results, case):
        assert [rank[case]["error"] for rank in results["digests"]] == [None] * 4

    @pytest.mark.parametrize("case", ["filter", "seed"])
    def test_one_rank_that_diverges_fails_the_check_on_all(self, results, case):
        assert_refused([rank[case] for rank in results["digests"]])

    def test_only_the_ranks_of_a_group_are_compared(self, results):
        pairs = [rank["pairs"] for rank in results["digests"]]
        assert_refused(pairs[:2])
        assert [rank["error"] for rank in pairs[2:]] == [None, None]

    def test_lanes_resume_from_gathered_states_and_from_a_distributed_checkpoint(self, results):
        wanted = numbers(islice(fl.Loader(ENDLESS, 8, lanes=4), 5, 8))
        ranks, resumed = results["lanes"], fl.Loader(ENDLESS, 8, lanes=4)
        resumed.load_state_dict(ranks[0]["gathered"])
        assert numbers(islice(resumed, 3)) == wanted
        after = zip(ranks[0]["after"], ranks[1]["after"], strict=True)
        assert [sorted(a + b) for a, b in after] == list(map(sorted, wanted))

    def test_forked_and_spawned_dataloader_workers_keep_their_ranks_share(self, results):
        assert results["dataloader_workers"] == results["whole_world"]
        assert results["spawned_worker"][3] == share(3, 4, 3)
