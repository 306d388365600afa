"""What two ranks do for test_lightning.py."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline as fl
from feedline.integrations.lightning import DataModule

ENDLESS = fl.source([{"n": n} for n in range(24)]).shuffle().repeat()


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


FUNCTIONS = [lanes]
