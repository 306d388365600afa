"""What two ranks do for test_lightning.py."""

from unittest import mock

import lightning
import torch
from integrations.jobs.diverging import by_rank, outcome
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import feedline as fl
from feedline.integrations.lightning import DataModule

NUMBERS = fl.source([{"n": n} for n in range(24)])
ENDLESS = NUMBERS.shuffle().repeat()


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.validated = [], []

    def training_step(self, batch, index):
        self.seen.append((self.current_epoch, index, batch["n"].tolist()))
        return (self.weight - batch["n"]).square().mean()

    def validation_step(self, batch, index):
        self.validated += batch["n"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(
        accelerator="cpu", num_sanity_val_steps=0, **dict.fromkeys(quiet, False) | options
    )


def lanes(folder):
    model, data = Recorder(), DataModule(fl.Loader(ENDLESS, 2, lanes=2, format="torch"))
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer(devices=2, max_steps=6, callbacks=saver, enable_checkpointing=True).fit(model, data)
    return {"seen": model.seen, "checkpoint": str(folder / "step=3.ckpt")}


def fitted(folder, pipeline, *callbacks, **options):
    data = DataModule(fl.Loader(pipeline, 2, format="torch"))
    fit = trainer(devices=2, callbacks=list(callbacks), enable_checkpointing=True, **options).fit
    return outcome(folder, lambda: fit(Recorder(), data))


def diverging_in_an_epoch(folder):
    savers = ModelCheckpoint(folder, every_n_train_steps=2), OnExceptionCheckpoint(folder)
    return fitted(folder, by_rank(NUMBERS), *savers, max_steps=4)


def diverging_by_an_epochs_end(folder):
    return fitted(folder, by_rank(NUMBERS), ModelCheckpoint(folder), max_epochs=1)


class StateOnRankZero(lightning.Callback):
    def on_train_batch_end(self, trainer, model, output, batch, index):
        if index == 0 and trainer.is_global_zero:
            trainer.datamodule.state_dict()


@mock.patch("feedline.integrations.torch._WAIT_SECONDS", 0.5)
def agreeing(folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    return fitted(folder, NUMBERS.filter(lambda row: True), saver, StateOnRankZero(), max_epochs=1)


def crashing_on_one_rank(folder):
    class Crashing(Recorder):
        def on_train_batch_start(self, batch, index):
            if index == 2 and self.global_rank == 0:
                raise fl.DataError("crashed")
            if index == 2:  # It takes no part in the check, but joins the barrier after the save.
                self.trainer.strategy.barrier()
                raise fl.DataError("left")

    data = DataModule(fl.Loader(NUMBERS, 2, format="torch"))
    savers = [OnExceptionCheckpoint(folder)] if torch.distributed.get_rank() == 0 else []
    fit = trainer(devices=2, max_epochs=1, callbacks=savers, enable_checkpointing=bool(savers)).fit
    with mock.patch("feedline.integrations.torch._WAIT_SECONDS", 0.2):
        return outcome(folder, lambda: fit(Crashing(), data))


FUNCTIONS = [
    lanes,
    diverging_in_an_epoch,
    diverging_by_an_epochs_end,
    agreeing,
    crashing_on_one_rank,
]
