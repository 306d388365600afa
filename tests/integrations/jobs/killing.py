"""A run that dies between two checkpoints, for the functions in a job's `KILLED`."""

import os
import signal
from contextlib import suppress

import torch


def die():
    """Once all ranks are here. The first to die may break the barrier for the others."""
    with suppress(RuntimeError):
        torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def assert_resumed(ranks, batches):
    """Each rank has the `whole` run and the `resumed` one, which took the last `batches`."""
    for rank in ranks:
        whole, resumed = rank["whole"], rank["resumed"]
        assert len(whole["batches"]) > batches
        assert resumed["batches"] == whole["batches"][-batches:]
        assert resumed["weights"] == whole["weights"]
    assert ranks[0]["whole"]["batches"] != ranks[1]["whole"]["batches"]
