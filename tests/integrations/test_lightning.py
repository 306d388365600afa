import logging

import lightning
import pytest
import torch
from integrations.jobs.diverging import assert_refused
from integrations.jobs.with_lightning_trainer import ENDLESS, Recorder, trainer

import feedline as fl
from feedline.integrations.lightning import DataModule

pytestmark = [
    pytest.mark.usefixtures("light_training"),
    pytest.mark.filterwarnings(
        "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
        "error:.*not resumable",
        "ignore:.*LeafSpec.*is deprecated",
    ),
]
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

COUNTED = fl.source([{"n": n} for n in range(11)]).shuffle()
UNCOUNTED = COUNTED.filter(lambda row: True)
STEPS = 3
"""Of an epoch, with batches of 4."""


class SaveEverywhere(lightning.Callback):
    """At each kind of moment at which a checkpoint can be taken, in the first epoch and after."""

    def __init__(self, folder, model):
        self.folder, self.model, self.saved = folder, model, {}

    def save(self, trainer, moment):
        path = self.folder / f"{moment}-{len(self.model.seen)}.ckpt"
        if len(self.model.seen) <= STEPS + 1 or moment == "end":
            trainer.save_checkpoint(path)
            self.saved[path] = len(self.model.seen)

    def on_train_epoch_start(self, trainer, model):
        self.save(trainer, "start")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, model):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, "epoch")

    def on_train_end(self, trainer, model):
        self.save(trainer, "end")


def fit(
    pipeline, *, save_in=None, resume=None, validate=False, batch_size=4, strict=True, **options
):
    model = Recorder()
    saver = SaveEverywhere(save_in, model)
    val = fl.Loader(COUNTED.take(2), 2, format="torch") if validate else None
    data = DataModule(fl.Loader(pipeline, batch_size, format="torch"), val, strict=strict)
    trainer(callbacks=[saver] if save_in else [], **options).fit(model, data, ckpt_path=resume)
    return model, saver.saved


def test_without_strict_a_run_goes_on_after_a_new_filter(tmp_path):
    numbers = fl.source([{"n": n} for n in range(20)])
    fit(numbers, save_in=tmp_path, max_steps=2)
    odd, checkpoint = numbers.filter(lambda row: row["n"] % 2), tmp_path / "batch-1.ckpt"
    with pytest.warns(fl.FeedlineWarning):
        model, _ = fit(odd, resume=checkpoint, strict=False, max_steps=2)
    assert model.seen == [(0, 1, [5, 7, 9, 11])]


def test_lightning_warns_of_a_resume_only_if_the_position_is_lost(tmp_path):
    whole, _ = fit(COUNTED, save_in=tmp_path, max_epochs=1)
    fit(COUNTED, resume=tmp_path / "batch-1.ckpt", save_in=tmp_path / "again", max_epochs=1)
    resumed, _ = fit(COUNTED, resume=tmp_path / "again/batch-1.ckpt", max_epochs=1)
    assert resumed.seen == whole.seen[2:]

    checkpoint = torch.load(tmp_path / "batch-1.ckpt")
    del checkpoint["DataModule"]
    torch.save(checkpoint, tmp_path / "foreign.ckpt")
    with pytest.warns(UserWarning, match="not resumable"):
        fit(COUNTED, resume=tmp_path / "foreign.ckpt", max_epochs=1)


def rows(model):
    return [n for *_, batch in model.seen for n in batch]


@pytest.mark.parametrize("pipeline", [COUNTED, UNCOUNTED], ids=["len", "no len"])
def test_lightnings_epochs_are_the_loaders(pipeline):
    loader = fl.Loader(pipeline, 4)
    wanted = [(e, i, batch["n"].tolist()) for e in range(3) for i, batch in enumerate(loader)]
    model, _ = fit(pipeline, max_epochs=3, validate=True)
    assert model.seen == wanted
    assert len(model.validated) == 3 * 2


@pytest.mark.slow
@pytest.mark.parametrize("validate", [False, True], ids=["", "validated"])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 8}], ids=["epochs", "steps"])
@pytest.mark.parametrize("pipeline", [COUNTED, UNCOUNTED], ids=["len", "no len"])
def test_every_checkpoint_goes_on_as_the_unbroken_run(tmp_path, pipeline, limit, validate):
    whole, saved = fit(pipeline, save_in=tmp_path, validate=validate, **limit)
    assert len(saved) >= 8
    for path, done in saved.items():
        resumed, _ = fit(pipeline, resume=path, validate=validate, **limit)
        assert resumed.seen == whole.seen[done:], path.name
        assert resumed.weight == whole.weight


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pipeline", "options"),
    [
        (COUNTED.repeat(), {"max_steps": 7}),
        (COUNTED.repeat(), {"max_epochs": 3, "limit_train_batches": 2}),
        (COUNTED, {"max_epochs": 3, "limit_train_batches": 2}),
        (UNCOUNTED, {"max_epochs": 3, "limit_train_batches": 2}),
        (UNCOUNTED, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        (COUNTED, {"max_epochs": 3, "val_check_interval": 2, "validate": True}),
        (UNCOUNTED, {"max_epochs": 3, "accumulate_grad_batches": 2}),
    ],
)
def test_resuming_is_exact_under_lightnings_other_options(tmp_path, pipeline, options):
    whole, saved = fit(pipeline, save_in=tmp_path, **options)
    assert len({tuple(batch) for *_, batch in whole.seen}) == len(whole.seen) >= 6
    for path, done in saved.items():
        assert fit(pipeline, resume=path, **options)[0].seen == whole.seen[done:], path.name


def test_limited_epochs_of_an_endless_stream_lose_no_batch_to_reading_ahead():
    model, _ = fit(COUNTED.repeat(), max_epochs=3, limit_train_batches=2)
    assert rows(model) == [row["n"] for row in COUNTED.repeat().take(24).rows()]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 6}], ids=["epochs", "steps"])
@pytest.mark.parametrize("pipeline", [COUNTED, UNCOUNTED], ids=["len", "no len"])
def test_a_run_that_reached_max_steps_can_be_extended(tmp_path, pipeline, limit):
    whole, _ = fit(pipeline, **limit)
    for done in (2, 3):
        fit(pipeline, save_in=tmp_path, max_steps=done)
        resumed, _ = fit(pipeline, resume=tmp_path / f"end-{done}.ckpt", **limit)
        assert resumed.seen == whole.seen[done:]


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_another_global_batch_loses_and_repeats_no_row(tmp_path, batch_size):
    whole, _ = fit(COUNTED, save_in=tmp_path, max_epochs=2)
    path = tmp_path / "batch-2.ckpt"
    assert (
        rows(fit(COUNTED, resume=path, batch_size=batch_size, max_epochs=2)[0]) == rows(whole)[8:]
    )


def test_a_checkpoint_can_be_validated_with_other_data(tmp_path):
    fit(COUNTED, save_in=tmp_path, max_epochs=1)
    other, model = fl.Loader(COUNTED.take(3), 2, format="torch"), Recorder()
    trainer().validate(model, DataModule(other, other), tmp_path / "end-3.ckpt", verbose=False)
    assert len(model.validated) == 3


def test_a_loader_for_another_number_of_ranks_and_a_pipeline_are_refused():
    with pytest.raises(fl.ArgumentError, match=r"1 data-parallel ranks.*world_size=2"):
        trainer().fit(Recorder(), DataModule(fl.Loader(COUNTED, 2, rank=0, world_size=2)))
    with pytest.raises(fl.ArgumentError, match="train must be a Loader"):
        DataModule(COUNTED)


@pytest.mark.slow
class TestOnTwoRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def results(on_ranks):
        return on_ranks("with_lightning_trainer", 2)

    @pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
    def test_a_checkpoint_holds_the_lanes_of_both(self, results):
        first, second = results["lanes"]
        model, data = Recorder(), DataModule(fl.Loader(ENDLESS, 4, lanes=2, format="torch"))
        trainer(max_steps=6).fit(model, data, ckpt_path=first["checkpoint"])
        wanted = [sorted(a[2] + b[2]) for a, b in zip(first["seen"], second["seen"], strict=True)]
        assert [sorted(batch) for *_, batch in model.seen] == wanted[3:]

    @pytest.mark.parametrize("case", ["diverging_in_an_epoch", "diverging_by_an_epochs_end"])
    def test_ranks_that_diverge_all_stop_and_save_nothing(self, results, case):
        assert_refused(results[case])

    def test_ranks_that_agree_save_though_one_takes_a_state_alone(self, results):
        assert results["agreeing"] == [{"error": None, "files": ["step=3.ckpt", "step=6.ckpt"]}] * 2

    def test_a_rank_that_crashes_alone_still_saves(self, results):
        saved = {"error": "crashed", "files": ["on_exception.ckpt"]}
        assert results["crashing_on_one_rank"][0] == saved
