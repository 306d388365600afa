"""Lightning is published twice, as `lightning` and as `pytorch_lightning`.

Each Trainer takes only a DataModule of its own package. `lightning` installs the other too, so
neither what is installed nor what has been imported so far tells which Trainer will come.
"""

import importlib
from contextlib import suppress
from types import ModuleType
from typing import Any

from feedline.errors import require


def _installed() -> list[ModuleType]:
    found = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(Exception):  # A broken copy of one must not keep the other from being used.
            found.append(importlib.import_module(name))
    purpose = "feedline.integrations.lightning"
    return found or [require("lightning.pytorch", extra="lightning", purpose=purpose)]


_PACKAGES = _installed()


def library_of(trainer: Any) -> str:
    """The name of the package that a Trainer comes from."""
    own = (package for package in _PACKAGES if isinstance(trainer, package.Trainer))
    return next(own, _PACKAGES[0]).__name__.partition(".")[0]


class _Hook:
    """A hook as the Trainer's own package defines it.

    Lightning compares a hook's code with its own, and would take the other package's for an
    override. It would then skip the model's `transfer_batch_to_device`, for one.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        own = library_of(getattr(instance, "trainer", None))
        others = {package.__name__.partition(".")[0] for package in _PACKAGES} - {own}
        for base in owner.__mro__[owner.__mro__.index(BaseDataModule) + 1 :]:
            if self._name in vars(base) and base.__module__.partition(".")[0] not in others:
                return vars(base)[self._name].__get__(instance, owner)
        raise AttributeError(self._name)


_HOOKS = (
    *("prepare_data", "setup", "teardown"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)
BaseDataModule: Any = type(
    "BaseDataModule",
    tuple(package.LightningDataModule for package in _PACKAGES),
    {"__module__": __name__, **{name: _Hook(name) for name in _HOOKS}},
)
"""A `LightningDataModule` of each package that is installed."""
