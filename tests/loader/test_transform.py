import pickle
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from contract import LARGE, TINY, cut_by, random_cut
from torchvision.transforms import v2

import feedline as fl

NUMBERS = fl.source({"n": np.arange(50)})


def drawing(batch, rng):
    return batch["n"].tolist(), rng.random(), torch.rand(()).item()


def loader(pipeline=NUMBERS, batch_size=4, **options):
    return fl.Loader(pipeline, batch_size, **{"transform": drawing, "workers": 0, **options})


PIPELINES = {
    "epochs": (NUMBERS.shuffle(), {}),
    "uncounted": (NUMBERS.filter(lambda row: row["n"] % 7), {"rank": 1, "world_size": 2}),
    "steps_per_epoch": (NUMBERS.shuffle(), {"steps_per_epoch": 5}),
    "endless": (NUMBERS.repeat(), {}),
    "lanes": (NUMBERS.shuffle().repeat(), {"lanes": 2}),
}


def run(batches, steps=30):
    """Across epochs."""
    given = []
    while len(given) < steps:
        given += islice(batches, steps - len(given))
    return given


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_the_draws_are_the_same_on_any_workers_and_after_a_resume(name):
    pipeline, options = PIPELINES[name]
    wanted = run(loader(pipeline, **options))
    assert len({draw for _, *draws in wanted for draw in draws}) == 2 * len(wanted)
    for cut, workers, memory in [(TINY, 3, 1000), (LARGE, 2, None), (random_cut(0), 1, None)]:
        with cut_by(cut), loader(pipeline, workers=workers, memory=memory, **options) as batches:
            assert run(batches) == wanted
    for step in (1, 5, 13, 17):
        first, resumed = loader(pipeline, **options), loader(pipeline, **options)
        run(first, step)
        resumed.load_state_dict(first.state_dict())
        assert resumed.peek() == wanted[step]
        assert run(resumed, 30 - step) == wanted[step:]


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 13}])
def test_set_epoch_and_seek_lead_to_the_same_draws(options):
    wanted, moved = run(loader(**options)), loader(**options)
    moved.set_epoch(1)
    moved.seek(3)
    assert run(moved, 12) == wanted[16:28]
    assert len(moved.origin(2)) == 4


def test_seeds_and_ranks_draw_apart_and_a_step_is_named_by_its_first_row():
    others = [loader(), loader(seed=1), loader(rank=1, world_size=2)]
    assert len({each.peek()[1:] for each in others}) == 3
    of_two = [draws for _, *draws in loader(rank=0, world_size=2)]
    assert of_two == [draws for _, *draws in loader()][::2]


def test_mixup_and_cutmix_repeat_and_leave_the_trainers_generators_alone():
    images = np.random.default_rng(0).random((32, 3, 8, 8), np.float32)
    data = fl.source({"image": images, "label": np.arange(32) % 5}).shuffle()
    mix = v2.RandomChoice([v2.MixUp(num_classes=5), v2.CutMix(num_classes=5)])

    def mixed(batch, rng):
        batch["image"], batch["label"] = mix(batch["image"], batch["label"])
        return batch

    torch.manual_seed(0)
    before = torch.get_rng_state()
    wanted = list(loader(data, transform=mixed, format="torch"))
    assert torch.equal(torch.get_rng_state(), before)
    assert any(0 < batch["label"].max() < 1 for batch in wanted)
    with loader(data, transform=mixed, device="cpu", workers=3) as batches:
        for batch, other in zip(batches, wanted, strict=True):
            torch.rand(100)  # As dropout would.
            torch.testing.assert_close(batch, other, rtol=0, atol=0)


def test_it_runs_on_several_workers_at_once():
    both = threading.Barrier(2, timeout=20)
    with (
        cut_by(LARGE),
        loader(batch_size=25, transform=lambda *_: both.wait(), workers=2) as batches,
    ):
        assert sorted(batches) == [0, 1]


def test_it_comes_after_collate_and_before_normalize():
    assert loader(collate=len, transform=lambda rows, _: -rows).peek() == -4
    images = fl.source({"image": np.zeros((4, 2, 2, 3), np.uint8)})
    brighter = {"transform": lambda batch, _: {"image": batch["image"] + 255}}
    batch = loader(images, normalize={"image": True}, **brighter).peek()
    torch.testing.assert_close(batch["image"], torch.ones(4, 3, 2, 2))


def test_valid_is_not_put_back_beside_other_rows():
    def real_rows(batch, rng):
        return {"n": batch["n"][batch["valid"]]}

    loader = fl.Loader(fl.source({"n": [1, 2, 3]}), 4, last="pad", transform=real_rows)
    with pytest.raises(fl.DataError, match="got 4 rows and returned 3"):
        list(loader)


def test_it_sees_filler_rows_and_valid_stays_in_the_batch():
    def fails(row):
        return {"n": 1 // (row["n"] >= 8) * row["n"]}

    def doubled(batch, rng):
        return {"twice": 2 * batch["n"], "real": batch["valid"].sum()}

    batches = list(loader(NUMBERS.map(fails, on_error="mask"), last="pad", transform=doubled))
    assert [batch["real"] for batch in batches] == [0, 0, *[4] * 10, 2]
    kept = np.concatenate([batch["twice"][batch["valid"]] for batch in batches])
    assert kept.tolist() == list(range(16, 100, 2))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_at_its_step_and_names_the_rows(workers):
    def fails(batch, rng):
        return 1 // int(batch["n"][0] != 12)

    with cut_by(LARGE), loader(transform=fails, workers=workers) as failing:
        batches = iter(failing)
        assert list(islice(batches, 3)) == [1] * 3
        with pytest.raises(fl.DataError, match="starts with row 12 of the source") as caught:
            next(batches)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert failing.row == 12


def test_a_bad_row_is_reported_as_without_it():
    rows, given = NUMBERS.map(lambda row: {"n": 9 // (9 - row["n"])}), []
    with cut_by(LARGE), pytest.raises(fl.DataError, match="row 9 of the source"):
        given.extend(loader(rows))
    assert len(given) == 2


def test_wrong_functions_are_refused():
    with pytest.raises(fl.ArgumentError, match="must be a function"):
        loader(transform="mixup")
    with pytest.raises(fl.ArgumentError, match=r"transform\(batch, rng\)"):
        loader(transform=lambda batch: batch)
    with pytest.raises(fl.DataError, match="returned None"):
        loader(transform=lambda batch, rng: None).peek()


def test_a_pickled_loader_goes_on_and_the_stats_have_the_step():
    batches = loader()
    given = list(batches)
    assert batches.stats().work["transform"].rows == 50
    assert list(pickle.loads(pickle.dumps(batches))) == list(batches) != given
