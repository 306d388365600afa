"""A Loader in a training loop that uses Accelerate."""

from collections.abc import Iterator
from typing import Any

from feedline.errors import ArgumentError, require
from feedline.integrations.internals import check_internals
from feedline.integrations.torch import CheckpointGuard, JobState, check_world_size, gather_state
from feedline.loader.loader import Loader

require("accelerate", extra="transformers", purpose=__name__)

from accelerate import data_loader  # noqa: E402
from accelerate.state import GradientState  # noqa: E402
from accelerate.utils import send_to_device  # noqa: E402

# Nothing documented tells `accumulate` that an epoch ends, short of a DataLoader that reads ahead.
check_internals("accelerate", data_loader, "DataLoaderStateMixin.begin", "DataLoaderStateMixin.end")


def prepare(accelerator: Any, loader: Loader, *, strict: bool = True) -> "PreparedLoader":
    """Do for a Loader what `accelerator.prepare` does for a DataLoader, without sharding it again.

    Batches arrive on the accelerator's device, and `accumulate` steps the optimizer at the end of
    an epoch. `save_state` and `load_state` cover the position, on any number of processes.
    `save_state` raises `DataError` if the processes disagree on the stream.

    Args:
        accelerator: An `Accelerator`.
        loader: This process's Loader.
        strict: As for `Loader.load_state_dict`, when a checkpoint is loaded.
    """
    if not isinstance(loader, Loader):
        raise ArgumentError(f"prepare takes a Loader, but got {type(loader).__name__}.")
    parallelism = getattr(accelerator, "parallelism_config", None)  # From Accelerate 1.10.
    if parallelism is None and accelerator.distributed_type != "MEGATRON_LM":
        check_world_size(loader, accelerator.num_processes, "Accelerate")
    prepared = PreparedLoader(loader, accelerator.device, strict)
    accelerator.register_for_checkpointing(prepared)
    guard = CheckpointGuard(accelerator.num_processes)
    # A hook runs before the model is written, and `state_dict` only after it.
    accelerator.register_save_state_pre_hook(
        lambda *_: guard.check(prepared._step, loader.digest())
    )
    return prepared


class PreparedLoader(data_loader.DataLoaderStateMixin):
    """What `prepare` returns. Iterate over it as you would over the Loader.

    It tells Accelerate which batch is an epoch's last, without reading a batch ahead.

    Attributes:
        loader: The Loader itself.
    """

    def __init__(self, loader: Loader, device: Any, strict: bool = True) -> None:
        self.loader, self._device, self._strict = loader, device, strict
        self.gradient_state = GradientState()
        self._batches, self._step = 0, "batch 0"

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        epoch = self.loader.epoch
        self.begin()
        try:
            for batch in self.loader:
                self.end_of_dataloader = self.loader.epoch != epoch
                self._batches += 1
                self._step = f"batch {self._batches}"
                if self.end_of_dataloader:  # Ranks that disagree may get here in unequal steps.
                    self._step = f"the end of epoch {epoch}"
                yield self._converted(batch)
        finally:
            self.end()

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.loader.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, as `Loader.set_epoch` does.

        Args:
            epoch: The epoch, counted from 0.
        """
        self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, JobState]:
        """Return the position of the whole job. With lanes, call it on every process."""
        return {"loader": gather_state(self.loader)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position.

        Args:
            state: What `state_dict` returned.
        """
        self.loader.load_state_dict(state["loader"], strict=self._strict)

    def _converted(self, batch: Any) -> Any:
        return send_to_device(batch, self._device)
