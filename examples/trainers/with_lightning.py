"""Lightning. Crash on two processes, and resume on one:

python with_lightning.py runs/lightning --devices 2 --crash-after 6
python with_lightning.py runs/lightning --devices 1
"""

import lightning
import tiny
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline as fl
from feedline.integrations.lightning import DataModule


class Module(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.model, self.options = tiny.Model(), options

    def on_train_start(self):
        self.record = tiny.Record(self.options, self.global_rank, self.trainer.world_size)

    def training_step(self, batch):
        loss = self.model(batch)
        self.record(self.global_step, batch, loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(options):
    batch_size = tiny.GLOBAL_BATCH // options.devices
    loader = fl.Loader(tiny.text(), batch_size, last="drop", format="torch")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.devices,
        max_epochs=options.epochs,
        callbacks=ModelCheckpoint(
            options.folder,
            "last",
            every_n_train_steps=tiny.SAVE_EVERY,
            enable_version_counter=False,
        ),
        logger=False,
        enable_progress_bar=False,
    )
    last = options.folder / "last.ckpt"
    trainer.fit(Module(options), DataModule(loader), ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    parser = tiny.parser(__doc__)
    parser.add_argument("--devices", type=int, default=1)
    main(parser.parse_args())
