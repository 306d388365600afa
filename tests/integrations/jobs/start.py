"""start.py JOB WORLD_SIZE FOLDER. The ranks are forks, so that the libraries are imported once.

Each function in a job's `KILLED` first gets ranks of its own, and `killed=True`. They must die of
SIGKILL. Then new ranks run all `FUNCTIONS`, in the same folders.
"""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch


def join(rank, world_size, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=world_size
    )


def run(rank, job, world_size, folder):
    join(rank, world_size, folder / "store")
    results = {each.__name__: each(folder / each.__name__) for each in job.FUNCTIONS}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()


def run_until_killed(rank, function, world_size, folder):
    join(rank, world_size, folder / f"{function.__name__}.store")
    function(folder / function.__name__, killed=True)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    gc.disable()  # What imports make is no garbage, and each rank would walk through it again.
    job, world_size = importlib.import_module(f"integrations.jobs.{sys.argv[1]}"), int(sys.argv[2])
    gc.freeze()
    gc.enable()
    folder, fork = Path(sys.argv[3]), multiprocessing.get_context("fork")
    for function in getattr(job, "KILLED", ()):
        each = [(rank, function, world_size, folder) for rank in range(world_size)]
        ranks = [fork.Process(target=run_until_killed, args=arguments) for arguments in each]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == -signal.SIGKILL, function.__name__
    arguments = (job, world_size, folder)
    torch.multiprocessing.start_processes(run, arguments, world_size, start_method="fork")
