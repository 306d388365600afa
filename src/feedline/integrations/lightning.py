"""Loaders under Lightning's Trainer, with checkpoints that resume at the very next batch."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from feedline.errors import ArgumentError, StateError, unknown_format
from feedline.integrations.internals import check_internals
from feedline.integrations.lightning_packages import BaseDataModule, library_of
from feedline.integrations.torch import CheckpointGuard, Snapshot, check_world_size, gathered
from feedline.loader.loader import Loader

_FORMAT = 1
_EPOCHS, _BATCHES = "fit_loop.epoch_progress", "fit_loop.epoch_loop.batch_progress"
_INTERNALS = (
    "fit_loop.restarting",
    f"{_BATCHES}.is_last_batch",
    f"{_BATCHES}.reset_on_run",
    *(
        f"{progress}.{span}.{counter}"
        for progress in (_EPOCHS, _BATCHES)
        for span in ("current", "total")
        for counter in ("ready", "started", "processed", "completed")
    ),
)
"""No hook tells a DataModule which batches were learnt from, or lets it correct the counters."""
Loaders: TypeAlias = Loader | Sequence[Loader] | Mapping[str, Loader] | None


class DataModule(BaseDataModule):
    """A `LightningDataModule` of Loaders, whose checkpoints hold the position of `train`.

    It works with the Trainer of `lightning` and with that of `pytorch_lightning`. Any checkpoint
    resumes exactly, on any number of devices. Saving raises `DataError` if the ranks disagree on
    the stream.

    A Loader that you return from your own `train_dataloader` does not resume exactly. Lightning
    restores no loader at an epoch's end, and reads one batch ahead of a loader that has no length.

    Args:
        train: The Loader for training.
        val: The Loader for validation, or a list or a dict of them.
        test: The same for `Trainer.test`.
        predict: The same for `Trainer.predict`.
        strict: As for `Loader.load_state_dict`, when a checkpoint is loaded.
    """

    def __init__(
        self,
        train: Loader | None = None,
        val: Loaders = None,
        test: Loaders = None,
        predict: Loaders = None,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(train, Loader | None):
            raise ArgumentError(
                f"train must be a Loader, but it is a {type(train).__name__}. Pass "
                'fl.Loader(pipeline, batch_size, format="torch").'
            )
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self._strict = strict
        if val is not None:  # Lightning validates whenever this method is overridden.
            self.val_dataloader = self._val_dataloader
        self._batches: _TrainDataLoader | None = None
        self._restored: Mapping[str, Any] | None = None

    def train_dataloader(self) -> Any:
        if self.train is None:
            raise ArgumentError("Trainer.fit needs a Loader, but the DataModule has no train.")
        if self.trainer is None:
            return self.train
        check_internals(library_of(self.trainer), self.trainer, *_INTERNALS)
        sharding = self.trainer.distributed_sampler_kwargs or {}
        check_world_size(self.train, sharding.get("num_replicas", 1), "Lightning")
        if self._restored is not None:  # Lightning has restored its own counters by now.
            scale = Fraction(self._restored["step_rows"], _step_rows(self.train))
            _align(self.trainer.fit_loop, self._restored["epoch_is_over"], scale)
            self._restored, self._batches = None, _ResumedDataLoader(self.train, self.trainer)
        if self._batches is None or self._batches.trainer is not self.trainer:
            self._batches = _TrainDataLoader(self.train, self.trainer)
        return self._batches

    def _val_dataloader(self) -> Any:
        return self.val

    def test_dataloader(self) -> Any:
        return super().test_dataloader() if self.test is None else self.test

    def predict_dataloader(self) -> Any:
        return super().predict_dataloader() if self.predict is None else self.predict

    def state_dict(self) -> dict[str, Any]:
        if self._batches is None:
            return {}
        loader, trainer = self._batches.loader, self._batches.trainer
        batches = trainer.fit_loop.epoch_loop.batch_progress
        last = batches.is_last_batch or batches.current.ready >= trainer.num_training_batches
        return {
            "format": _FORMAT,
            "loader": gathered(loader, self._batches.checked_state()),
            "step_rows": _step_rows(loader),
            "epoch_is_over": last and batches.current.processed == batches.current.ready,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.train is None or (self.trainer is not None and self.trainer.state.fn != "fit"):
            return
        if (found := state_dict.get("format")) != _FORMAT:
            raise StateError(unknown_format("The DataModule's state", found, _FORMAT))
        self.train.load_state_dict(state_dict["loader"], strict=self._strict)
        self._restored, self._batches = state_dict, None


class _TrainDataLoader:
    """It has no `state_dict`, so that Lightning leaves the position to the DataModule."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        self.loader, self.trainer = loader, trainer
        self._guard = CheckpointGuard(trainer.world_size)
        # The last snapshots, each with the number of batches that Lightning has had by then.
        self._recent: deque[tuple[int, Snapshot]] = deque(maxlen=3)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        loader.load_state_dict(self._trained().state)  # A dropped iterator may have read ahead.
        if self.trainer.current_epoch > loader.epoch:  # limit_train_batches cut an epoch short.
            loader.set_epoch(self.trainer.current_epoch)
        first = self._processed()
        self._recent.clear()
        self._recent.append((first, Snapshot.of(self.loader)))
        for count, batch in enumerate(loader, first + 1):
            self._recent.append((count, Snapshot.of(self.loader)))
            yield batch

    def checked_state(self) -> Mapping[str, Any]:
        state, digest = self._trained()
        self._guard.check(f"batch {self._processed()}", digest)
        return state

    def _trained(self) -> Snapshot:
        """The loader after the last batch that the model has learnt from."""
        return dict(self._recent).get(self._processed()) or Snapshot.of(self.loader)

    def _processed(self) -> int:
        return int(self.trainer.fit_loop.epoch_loop.batch_progress.total.processed)


class _ResumedDataLoader(_TrainDataLoader):
    """Lightning warns of a resume within an epoch unless it finds these two methods.

    The DataModule has restored the position, so they do nothing. Where it has not, since the
    checkpoint was made without it, the warning is true.
    """

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _step_rows(loader: Loader) -> int:
    return (loader.batch_size or 1) * loader.world_size


def _align(fit_loop: Any, epoch_is_over: bool, scale: Fraction) -> None:
    """Make Lightning's restored counters say what the loader's position says.

    Left alone, they give a one-batch epoch after a checkpoint from an epoch's end, and drop the
    rest of an epoch in which `max_steps` was reached. `scale` is the old global batch over the new.
    """
    epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
    started = epochs.current.started
    ended = epochs.current.processed == started
    validated = batches.total.completed == batches.total.processed
    if epoch_is_over and validated and not ended:
        return  # Lightning goes on with the hooks of the epoch's end.
    between = epoch_is_over or not started
    for counter in (epochs.current, epochs.total):
        counter.ready = counter.started = started
        counter.processed = counter.completed = started if between else started - 1
    if between:
        batches.total.completed = batches.total.processed
        batches.reset_on_run()
    else:
        now = batches.current
        shift = int(now.processed * scale) - now.processed
        for name in ("ready", "started", "processed", "completed"):
            setattr(now, name, getattr(now, name) + shift)
        if not hasattr(fit_loop.epoch_loop, "restarted_on_train_batch_end"):
            # Lightning 2.4 would number the next batch as the one after which it saved.
            now.completed, batches.total.completed = now.processed, batches.total.processed
    fit_loop.restarting = not between
