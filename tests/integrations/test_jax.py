"""Batches as JAX arrays, sharded over two real processes, and their Orbax checkpoints."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

import feedline as fl

JOB = Path(__file__).with_name("jobs") / "with_jax.py"
LAYOUTS = {
    "data": (1, [[0, 2], [1, 2]]),
    "lanes": (4, [[1, 2], [0, 2]]),
    "sequence": (1, [[0, 1]] * 2),
}

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("jax")]


@pytest.fixture(scope="module")
def runs(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")

    def run(name, count):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def process(n):
            launch(JOB, folder, n, count, port, name, crashes=name == "killed")
            return json.loads((folder / f"{name}-{n}-of-{count}.json").read_text())

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(process, range(count)))

    return {"killed": run("killed", 2), "resumed": run("resumed", 2), "alone": run("resumed", 1)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_global_array_holds_the_step_and_a_killed_job_resumes(runs, layout):
    lanes, ranks = LAYOUTS[layout]
    texts = fl.source([{"text": f"{n}," * (1 + n % 5)} for n in range(300)])
    pipeline = texts.shuffle().repeat().tokenize("bytes").pack(16, shift=True)
    wanted = [
        sorted(b["input_ids"].tolist()) for b in islice(fl.Loader(pipeline, 8, lanes=lanes), 8)
    ]
    killed, resumed, alone = ([each[layout] for each in run] for run in runs.values())
    assert [each["ranks"] for each in killed] == ranks
    assert killed[0]["steps"] == killed[1]["steps"]
    assert killed[0]["steps"][3:] == resumed[1]["steps"][:2]
    for each in (*resumed, *alone):
        assert [sorted(step["rows"]) for step in killed[0]["steps"][:3] + each["steps"]] == wanted
        assert [s["weight"] for s in each["steps"]] == [s["weight"] for s in resumed[0]["steps"]]


def test_processes_that_disagree_on_the_stream_or_on_shapes_are_stopped(runs):
    for rank, results in enumerate(runs["resumed"]):
        digests, shapes = results["refusals"]
        assert "no longer agree on the stream" in digests
        assert "'attention_mask' shows rows of several lengths" in shapes
        assert results["unsharded"] == rank


IN_ONE_PROCESS = """
import jax, numpy as np, pickle, pytest, feedline as fl
jax.config.update("jax_num_cpu_devices", 2)
rows = fl.source([{"x": n, "name": "a", "big": 2**40 * (n > 4)} for n in range(7)])
batch = fl.Loader(rows, 2, format="jax").peek()
assert list(batch) == ["x", "name", "big"] and batch["name"] == ["a", "a"]
assert isinstance(batch["x"], jax.Array) and batch["x"].tolist() == [0, 1]
with pytest.raises(fl.DataError, match="'big' holds 1099511627776, which JAX's int32 cannot"):
    list(fl.Loader(rows, 2, format="jax"))

sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
last = list(fl.Loader(rows.select("x"), 4, sharding=sharding, last="pad"))[-1]
assert last["valid"].tolist() == [True] * 3 + [False] and last["x"].sharding == sharding
nested = fl.Loader(rows, 2, sharding=sharding, last="drop", collate=lambda r: (np.ones((2, 3)), 5))
assert nested.peek()[0].sharding == sharding and nested.peek()[1] == 5
with pytest.raises(TypeError, match="A Loader with sharding cannot be pickled"):
    pickle.dumps(fl.Loader(rows, 2, sharding=sharding, last="drop"))
assert pickle.loads(pickle.dumps(fl.Loader(rows, 2, format="jax"))).peek()["x"].tolist() == [0, 1]
for options, message in (
    ({"last": "keep"}, "cannot divide a short step"),
    ({"batch_size": 3}, "into 2 equal parts"),
    ({"rank": 1, "world_size": 2}, "sharding makes them 0 and 1"),
    ({"format": "torch"}, "format='torch' does not go with"),
    ({"device": "cpu"}, "device does not go with"),
    ({"varlen": True}, "segment ids"),
    ({"sharding": "data"}, "must be a jax NamedSharding"),
):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.Loader(rows, **{"batch_size": 2, "sharding": sharding, "last": "drop"} | options)
"""


def test_arrays_of_one_process_and_arguments_that_do_not_fit(launch):
    """In a process of its own, since JAX's threads would be in the way of later tests' forks."""
    launch("-c", IN_ONE_PROCESS)
