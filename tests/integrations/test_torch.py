from itertools import islice

import pytest
import torch
from integrations.jobs.diverging import assert_refused
from integrations.jobs.with_torch import ENDLESS, NUMBERS, numbers
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import feedline as fl
from feedline.integrations.torch import CheckpointGuard

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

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


@pytest.mark.slow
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
        for state in (ranks[0]["gathered"], ranks[2]["in_pair"]):
            resumed.load_state_dict(state)
            assert numbers(islice(resumed, 3)) == wanted
        after = zip(ranks[0]["after"], ranks[1]["after"], strict=True)
        assert [sorted(a + b) for a, b in after] == list(map(sorted, wanted))

    def test_forked_and_spawned_dataloader_workers_keep_their_ranks_share(self, results):
        assert results["dataloader_workers"] == results["whole_world"]
        assert results["spawned_worker"][3] == share(3, 4, 3)


def test_a_torch_with_no_way_to_its_store_is_refused_before_the_first_checkpoint(monkeypatch):
    monkeypatch.delattr(torch.distributed.ProcessGroup, "get_group_store", raising=False)
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_get_default_store")
    with pytest.raises(fl.MissingExtraError, match="_get_default_store, which torch 2"):
        CheckpointGuard(processes=2)
