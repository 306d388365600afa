"""One DataModule for the Trainers of `lightning` and of `pytorch_lightning`."""

import importlib
import pickle
import sys

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

import feedline as fl
from feedline import integrations
from feedline.integrations.lightning import DataModule

pytestmark = [
    pytest.mark.usefixtures("light_training"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*is deprecated"),
]
PACKAGES = [lightning.pytorch, pytorch_lightning]
ROWS = fl.source([{"n": n} for n in range(8)])
BATCHES = [[0, 1], [2, 3], [4, 5], [6, 7]]
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda each: each.__name__)


def loader():
    return fl.Loader(ROWS, 2, format="torch")


def trainer_of(package, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return package.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)


def model_of(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen.append(batch["n"].tolist())
            return (self.weight - batch["n"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Model()


def fit(package, data, model=None, resume=None, steps=4):
    trainer, model = trainer_of(package, max_steps=steps), model or model_of(package)
    trainer.fit(model, data, ckpt_path=resume)
    return trainer, model.seen


@pytest.mark.parametrize(("first", "second"), [PACKAGES, PACKAGES[::-1]])
def test_a_checkpoint_of_one_package_resumes_under_the_other(tmp_path, first, second):
    trainer, before = fit(first, DataModule(loader()), steps=3)
    trainer.save_checkpoint(tmp_path / "3.ckpt")
    data = pickle.loads(pickle.dumps(DataModule(loader())))  # As `ddp_spawn` sends it.
    _, after = fit(second, data, resume=tmp_path / "3.ckpt", steps=6)
    assert (before, after) == (BATCHES[:3], [BATCHES[3], *BATCHES[:2]])


@each_package
@pytest.mark.filterwarnings("ignore:You have overridden `transfer_batch_to_device` in `Lightning")
def test_the_hooks_of_the_model_and_of_a_subclass_still_run(package):
    class Model(type(model_of(package))):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {"n": batch["n"] + 100}

    class Doubling(package.LightningDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"n": batch["n"] * 2}

    class Data(DataModule, Doubling):
        pass

    assert fit(package, Data(loader()), Model(), steps=1)[1] == [[200, 202]]


def imported_without(monkeypatch, *missing):
    for name in ("lightning", "lightning_packages"):
        monkeypatch.delitem(sys.modules, f"feedline.integrations.{name}")
        monkeypatch.delattr(integrations, name)
    for package in missing:
        monkeypatch.setitem(sys.modules, package.__name__, None)
    return importlib.import_module("feedline.integrations.lightning").DataModule


@pytest.mark.parametrize(("package", "missing"), [PACKAGES, PACKAGES[::-1]])
def test_either_package_is_enough(monkeypatch, package, missing):
    kind = imported_without(monkeypatch, missing)
    assert not issubclass(kind, missing.LightningDataModule)
    assert fit(package, kind(loader()))[1] == BATCHES


def test_without_both_the_error_names_the_extra(monkeypatch):
    with pytest.raises(fl.MissingExtraError, match=r"\.\[lightning\]"):
        imported_without(monkeypatch, *PACKAGES)


@each_package
def test_a_lightning_without_the_counters_of_its_loop_is_refused(package):
    data = DataModule(loader())
    data.trainer = trainer_of(package)
    del data.trainer.fit_loop.epoch_loop.batch_progress
    name = package.__name__.partition(".")[0]
    with pytest.raises(fl.MissingExtraError, match=f"batch_progress.*, which {name} 2"):
        data.train_dataloader()
