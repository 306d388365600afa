"""A Loader in a training loop that uses Accelerate."""

from collections.abc import Iterator
from typing import Any

from feedline.errors import ArgumentError, require
from feedline.integrations.torch import JobState, check_shares, gather_state
from feedline.loader.loader import Loader

require("accelerate", extra="transformers", purpose=__name__)

from accelerate.data_loader import DataLoaderStateMixin  # noqa: E402
from accelerate.state import GradientState  # noqa: E402
from accelerate.utils import send_to_device  # noqa: E402


def prepare(accelerator: Any, loader: Loader) -> "PreparedLoader":
    """What `accelerator.prepare` does for a DataLoader, without sharding it a second time.

    Batches arrive on the accelerator's device, `accumulate` steps the optimiser at the end of an
    epoch, and `save_state` and `load_state` cover the position, on any number of processes.
    """
    if not isinstance(loader, Loader):
        raise ArgumentError(f"prepare takes a Loader, but got {type(loader).__name__}.")
    if accelerator.parallelism_config is None and accelerator.distributed_type != "MEGATRON_LM":
        check_shares(loader, accelerator.num_processes, "Accelerate")
    prepared = PreparedLoader(loader, accelerator.device)
    accelerator.register_for_checkpointing(prepared)
    return prepared


class PreparedLoader(DataLoaderStateMixin):
    """Tells Accelerate which batch is the last. Unlike its own loaders, it reads none ahead."""

    def __init__(self, loader: Loader, device: Any) -> None:
        self.loader, self._device = loader, device
        self.gradient_state = GradientState()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        epoch = self.loader.epoch
        self.begin()
        try:
            for batch in self.loader:
                self.end_of_dataloader = self.loader.epoch != epoch
                yield self._converted(batch)
        finally:
            self.end()

    @property
    def epoch(self) -> int:
        return self.loader.epoch

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, JobState]:
        return {"loader": gather_state(self.loader)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(state["loader"])

    def _converted(self, batch: Any) -> Any:
        return send_to_device(batch, self._device)
