"""What a step may know of the process and the thread that run it."""

import random
import sys
import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar

import numpy as np

owns_generators = False
"""The process runs one task at a time and nothing else, so its global generators may be seeded."""

stopping: ContextVar[threading.Event | None] = ContextVar("stopping", default=None)
"""Set once the run that the calling thread works for has stopped, so that a pause can end early."""


def check_still_wanted() -> None:
    if (stopped := stopping.get()) is not None and stopped.is_set():
        raise CancelledError


def sleep(seconds: float) -> None:
    """Pause, unless the run that the calling thread works for stops meanwhile."""
    if (stopping.get() or threading.Event()).wait(seconds):
        raise CancelledError


def seed_global_generators(seed: int) -> None:
    """Only in a process of our own: threads share these generators with the trainer."""
    if owns_generators:
        random.seed(seed)
        np.random.seed(seed >> 32)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
