"""start.py JOB WORLD_SIZE FOLDER. The ranks are forks, so that the libraries are imported once."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch


def run(rank, job, world_size, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1")
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=world_size)
    results = {each.__name__: each(folder / each.__name__) for each in job.FUNCTIONS}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    job, world_size = importlib.import_module(f"integrations.jobs.{sys.argv[1]}"), int(sys.argv[2])
    arguments = (job, world_size, Path(sys.argv[3]))
    torch.multiprocessing.start_processes(run, arguments, world_size, start_method="fork")
