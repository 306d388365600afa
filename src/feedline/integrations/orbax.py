"""Orbax: a loader's position as one of the things in a checkpoint."""

import json
from collections.abc import Awaitable
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, StateError, diverged, require
from feedline.loader.loader import Loader

jax = require("jax", extra="jax", purpose=__name__)

from jax.experimental import multihost_utils  # noqa: E402


class Checkpointable:
    """A loader's position, for Orbax's `save_checkpointables` and `load_checkpointables`.

    Those are in `orbax.checkpoint.v1`. Every process saves and loads it, and a checkpoint resumes
    on any number of processes. Saving raises `DataError` if they disagree on the stream.

    Args:
        loader: This process's Loader.
        strict: As for `Loader.load_state_dict`, when a checkpoint is loaded.

    Attributes:
        loader: The Loader.
    """

    def __init__(self, loader: Loader, *, strict: bool = True) -> None:
        if not isinstance(loader, Loader):
            raise ArgumentError(f"Checkpointable takes a Loader, but got {type(loader).__name__}.")
        self.loader, self._strict = loader, strict

    async def save(self, directory: Any) -> Awaitable[None]:
        """The position is taken now, and written while training goes on."""
        state = json.dumps(self.loader.state_dict())
        _check_digests(self.loader.digest())
        writes = self.loader.lanes > 1 or jax.process_index() == 0

        async def write() -> None:
            folder = await directory.await_creation()
            if writes:
                (folder / f"process_{jax.process_index()}.json").write_text(state)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        states = [json.loads(file.read_text()) for file in directory.glob("process_*.json")]
        if not states:
            raise StateError(f"{directory} holds no state of a Loader.")
        self.loader.load_state_dict(states, strict=self._strict)

        async def done() -> None:
            pass

        return done()


def _check_digests(digest: str) -> None:
    own = np.frombuffer(digest.encode(), np.uint8)
    digests = [bytes(each).decode() for each in multihost_utils.process_allgather(own)]
    for process, other in enumerate(digests):
        if other != digests[0]:
            raise diverged(f"process 0 has {digests[0]}", f"process {process} has {other}")
