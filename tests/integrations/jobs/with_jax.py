"""with_jax.py FOLDER PROCESS PROCESSES PORT RUN. Each process has two devices.

It trains under each layout, with an Orbax checkpoint every three steps. The run "killed" then dies
two steps after its checkpoints, and the run "resumed" starts from them.
"""

import json
import os
import signal
import sys
from itertools import islice
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

import feedline as fl
from feedline.integrations.orbax import Checkpointable

STEP_ROWS, SAVED_AT = 8, 3
TEXTS = fl.source([{"text": f"{n}," * (1 + n % 5)} for n in range(300)])
PIPELINE = TEXTS.shuffle().repeat().tokenize("bytes").pack(16, shift=True)


def layouts():
    """Each with its lanes, and how many data ranks it gives two processes."""
    devices = np.array(jax.devices()).reshape(-1, 2)
    return {
        "data": (NamedSharding(Mesh(devices, ("a", "b")), P(("a", "b"))), 1, 2),
        "lanes": (NamedSharding(Mesh(devices[::-1], ("data", "model")), P("data")), 4, 2),
        "sequence": (NamedSharding(Mesh(devices, ("tokens", "data")), P("data", "tokens")), 1, 1),
    }


@jax.jit
def update(weight, batch):
    return weight / 2 + (batch["input_ids"] * batch["position_ids"]).sum()


def train(folder, run, sharding, lanes, ranks):
    ranks = min(ranks, jax.process_count())
    loader = fl.Loader(PIPELINE, STEP_ROWS // ranks, sharding=sharding, lanes=lanes)
    everywhere = NamedSharding(sharding.mesh, P())
    weight = jax.make_array_from_process_local_data(everywhere, np.zeros((), np.float32))
    if run == "resumed":
        wanted = {"model": {"weight": weight}, "data": Checkpointable(loader)}
        weight = ocp.load_checkpointables(folder, wanted)["model"]["weight"]
    steps = []
    for batch in islice(loader, 5):
        weight = update(weight, batch)
        rows = multihost_utils.process_allgather(batch["input_ids"], tiled=True)
        steps.append({"rows": rows.tolist(), "weight": float(weight)})
        if run == "killed" and loader.row == SAVED_AT * STEP_ROWS:
            saved = {"model": {"weight": weight}, "data": Checkpointable(loader)}
            ocp.save_checkpointables(folder, saved)
    return {"ranks": [loader.rank, loader.world_size], "steps": steps}


def refusals(folder):
    sharding, found = layouts()["data"][0], []
    loader = fl.Loader(PIPELINE, 2, seed=jax.process_index(), sharding=sharding)
    ragged = fl.Loader(TEXTS.tokenize("bytes"), 4, sharding=sharding, last="drop")
    for attempt in (
        lambda: ocp.save_checkpointables(folder, {"data": Checkpointable(loader)}),
        ragged.peek,
    ):
        try:
            attempt()
        except fl.DataError as error:
            found.append(str(error))
    return found


if __name__ == "__main__":
    folder, (process, processes, port), run = (
        Path(sys.argv[1]),
        map(int, sys.argv[2:5]),
        sys.argv[5],
    )
    jax.config.update("jax_num_cpu_devices", 2)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            processes,
            process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    results = {name: train(folder / name, run, *layout) for name, layout in layouts().items()}
    if run == "resumed" and processes > 1:
        results["refusals"] = refusals(folder / "refused")
        results["unsharded"] = fl.Loader(PIPELINE, 2, format="jax").rank
    (folder / f"{run}-{process}-of-{processes}.json").write_text(json.dumps(results))
    if run == "killed":
        multihost_utils.sync_global_devices("the end")
        os.kill(os.getpid(), signal.SIGKILL)
