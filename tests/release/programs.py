"""The programs that made the files in `stored/`, and that must go on from them.

The pipelines shuffle a `concat`, and none passes `in_released_order`: a stored file must bring its
order with it.
"""

import contextlib
import datetime
import decimal
import fractions
import pathlib
import shutil
import uuid
import warnings
from itertools import islice

import numpy as np

import feedline as fl
from release import inputs, writers
from release.store import published

STORED = pathlib.Path(__file__).with_name("stored")


def shuffled():
    halves = [fl.source([{"id": n} for n in range(first, first + 30)]) for first in (0, 100)]
    return fl.concat(halves).shuffle(8)


class Work:
    """A function that notes its rows, and fails after `most` of them."""

    def __init__(self, most=None):
        self.most, self.seen = most, []

    def __call__(self, row, rng):
        if len(self.seen) == self.most:
            raise RuntimeError("cut short")
        self.seen.append(row["id"])
        return row | {"draw": int(rng.bit_generator.random_raw()) >> 40}


SAVING = {"key": "v1", "seed": 3, "part_bytes": 250, "workers": 0}


def cache(folder, work):
    return shuffled().map(work, rng=True).cache(folder, **SAVING)


def write_parquet(folder, work):
    return shuffled().map(work, rng=True).write_parquet(folder, **SAVING)


def going_on(cached):
    """Its random numbers and its split come from what the cache keeps of each row's origin."""
    pipeline = cached.split([0.8, 0.2])[0].shuffle(10).map(Work(), rng=True)
    return fl.Loader(pipeline, 4, seed=1, workers=0)


def values():
    """Rows of all that a cache stores, in columns whose types differ from row to row."""
    import torch
    from PIL import Image

    plain = [1, 2.5, "a", b"b", None, [1, 2], {"a": (1, {2})}, 1j, 2**70, range(3)]
    moment = datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)
    others = [moment, moment.date(), decimal.Decimal("1.5"), fractions.Fraction(1, 3)]
    others += [uuid.UUID(int=5), pathlib.PurePosixPath("a/b"), np.ones((2, 2), np.float16)]
    others += [torch.arange(3, dtype=torch.bfloat16), Image.new("RGB", (2, 1), (1, 2, 3))]
    rows = [{"id": n, "value": value} for n, value in enumerate([*plain, *others])]
    return [*rows, {"id": -1, "ids": [1, 2], "pixels": np.full((2, 3), 7, np.uint8)}]


def cache_of_values(folder, make):
    source = fl.source([{"id": n} for n in range(len(values()))])
    return source.map(lambda row: make()[row["id"]]).cache(folder, key="v1", workers=0)


def planted(folder):
    """The one cache that is copied under every released name."""
    return fl.source(PLANTED).cache(folder, workers=0)


PLANTED = [{"planted": n} for n in range(3)]


def downloaded(folder):
    """Parts of listed files, and whole objects that rows name."""
    urls = [published(f"{n}.bin", b"object %d" % n) for n in range(2)]
    table = published("urls.csv", "".join(f"{line}\n" for line in ["url", *urls]).encode())
    lines = published("rows.jsonl", inputs.jsonl(range(5), str))
    numbers = published("rows.parquet", writers.parquet([range(3), range(3, 5)]))
    objects = fl.read(table, cache=folder).read_bytes("url")
    return [
        *(row["url"].decode() for row in objects.rows(workers=0)),
        *fl.read(lines, cache=folder).rows(workers=0),
        *fl.read(numbers, cache=folder).rows(workers=0),
    ]


def cars():
    makes = ["Fiat", "Audi", "VW", "Fiat"]
    return fl.source(
        [
            {"make": makes[n % 4], "age": float(n % 9), "size": n % 3, "kind": "abc"[n % 9 // 3]}
            for n in range(60)
        ]
    )


NEW_CARS = {"make": ["VW", "Kia", None], "age": [1.0, 7.0, None], "size": [0, 2, 1]}


def fit():
    return cars().fit(
        fl.Scale("age", fill=0),
        fl.Scale("size", method="minmax", dtype="float64"),
        fl.Categories("make"),
        workers=0,
    )


def describe_encoder(encoder):
    encoded = {name: np.asarray(column) for name, column in encoder(NEW_CARS).items()}
    return {
        "categories": encoder.categories,
        "sizes": encoder.sizes,
        "scales": {name: list(pair) for name, pair in encoder.scales.items()},
        "encoded": {name: [str(array.dtype), array.tolist()] for name, array in encoded.items()},
    }


def train(rounds, **options):
    params = {"objective": "multi:softprob", "num_class": 3, "max_depth": 2, "nthread": 1}
    rows = cars().filter(lambda row: row["age"] != 4).shuffle().rename({"kind": "label"})
    evals = {"all": cars().rename({"kind": "label"})}
    return fl.trees.train(params, rows, label="label", rounds=rounds, evals=evals, **options)


def describe_model(model):
    return {
        "rounds": model.rounds,
        "features": model.features,
        "categories": model.categories,
        "classes": model.classes,
        "history": model.history,
        "prediction": np.round(model(NEW_CARS)["prediction"].astype(float), 4).tolist(),
    }


def loader(lanes=1):
    pipeline = shuffled() if lanes == 1 else shuffled().repeat()
    return fl.Loader(pipeline, 6, seed=2, format="torch", workers=0, lanes=lanes)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@contextlib.contextmanager
def quietly():
    """Trainers warn of much that has no bearing here."""
    with warnings.catch_warnings(action="ignore"):
        yield


# Each of the trainers takes 14 steps, in epochs of 10, and saves after `SAVED_AFTER` unless it
# resumes. It returns the ids of the batches that it trained on.
STEPS, SAVED_AFTER = 14, 3


@quietly()
def with_lightning(path, *, resume):
    import lightning
    import torch

    from feedline.integrations.lightning import DataModule

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen.append(batch)
            return self.weight * 1

        def on_train_batch_end(self, *_):
            if not resume and len(seen) == SAVED_AFTER:
                path.mkdir()
                self.trainer.save_checkpoint(path / "model.ckpt")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, **dict.fromkeys(off, False))
    with loader() as batches:
        trainer.fit(Model(), DataModule(batches), ckpt_path=path / "model.ckpt" if resume else None)
    return ids(seen)


@quietly()
def with_transformers(path, *, resume):
    import torch
    import transformers

    from feedline.integrations.transformers import Trainer

    seen = []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, id):
            seen.append({"id": id})
            return {"loss": self.weight.sum()}

    output = path.with_name("output")
    arguments = transformers.TrainingArguments(
        str(output),
        max_steps=STEPS,
        per_device_train_batch_size=6,
        seed=2,
        save_strategy="no" if resume else "steps",
        save_steps=SAVED_AFTER,
        optim="sgd",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(Model(), arguments, train_dataset=shuffled())
    trainer.train(resume_from_checkpoint=str(path) if resume else None)
    trainer.train_loader.close()
    if not resume:
        (output / f"checkpoint-{SAVED_AFTER}").rename(path)
        (path / "training_args.bin").unlink()  # No resume reads it.
        shutil.rmtree(output)
    return ids(seen)


def _loop(batches, save, load, resume):
    seen = []
    if resume:
        load()
    else:
        seen += islice(batches, SAVED_AFTER)
        save()
        load()
    steps = STEPS - SAVED_AFTER * resume
    while len(seen) < steps:
        seen += islice(batches, steps - len(seen))
    return ids(seen)


@quietly()
def with_accelerate(path, *, resume):
    from accelerate import Accelerator

    from feedline.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    with loader() as batches:
        return _loop(
            prepare(accelerator, batches),
            lambda: accelerator.save_state(path),
            lambda: accelerator.load_state(path),
            resume,
        )


@quietly()
def with_distributed_checkpoint(path, *, resume, lanes=1):
    import torch.distributed.checkpoint as dcp

    with loader(lanes) as batches:
        return _loop(
            batches,
            lambda: dcp.save({"loader": batches}, checkpoint_id=path),
            lambda: dcp.load({"loader": batches}, checkpoint_id=path),
            resume,
        )


TRAINERS = {
    "lightning": with_lightning,
    "transformers": with_transformers,
    "accelerate": with_accelerate,
    "distributed-checkpoint": with_distributed_checkpoint,
    "distributed-checkpoint-lanes": lambda path, resume: with_distributed_checkpoint(
        path, resume=resume, lanes=2
    ),
}
