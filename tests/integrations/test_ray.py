# ruff: noqa: F811
"""Ray, on a real cluster of several nodes."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import psutil
import pytest
from clusters import NODES, add_ray_node, kill_ray_node, ray_cluster  # noqa: F401
from contract import TINY, check_ranks, cut_by, joined, loader, plain
from indexed_files import write

import feedline as fl
from feedline.integrations.ray import executor

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::ray")]

ROWS = [{"n": n, "text": "word " * (n % 7 + 1)} for n in range(60)]
ON_RAY = {"executor": "ray", "workers": 1}


@pytest.fixture
def ray(ray_cluster):
    import ray

    return ray


@pytest.fixture
def packed(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    rows = fl.read(tmp_path / "rows.jsonl").shuffle(16).filter(lambda row: row["n"] % 4)
    varied = rows.map(lambda row, rng: {"text": f"{row['text']}{rng.integers(99)}"}, rng=True)
    return varied.tokenize("bytes").pack(32)


def with_node(pipeline):
    def note(row):
        import ray

        return {**row, "node": ray.get_runtime_context().get_node_id()}

    return pipeline.map(note)


def test_ray_gives_the_stream_and_the_states_that_threads_give(ray, packed):
    runs = []
    for options in ({}, ON_RAY):
        with loader(packed, 4, **options) as each:
            runs.append([(batch, each.state_dict()) for batch in each])
    assert runs[0] == runs[1]


def test_ray_builds_the_index_that_threads_build(ray, tmp_path):
    data = write("tar", tmp_path)
    on_ray = fl.read(data, index=tmp_path / "ray", index_executor="ray", index_workers=1).shuffle()
    on_threads = fl.read(data, index=tmp_path / "threads").shuffle()
    assert (tmp_path / "ray").read_bytes() == (tmp_path / "threads").read_bytes()
    assert list(on_ray.rows(**ON_RAY)) == list(on_threads.rows())


def test_work_is_spread_over_the_nodes_even_when_all_cpus_are_held(ray):
    """The stream is endless, as one node can finish a short one while another starts a worker."""
    cpus = int(ray.cluster_resources()["CPU"])
    trainers = ray.util.placement_group([{"CPU": 1}] * cpus)
    nodes = set()
    try:
        assert trainers.wait(120)
        give_up = time.monotonic() + 60
        with cut_by(TINY), closing(with_node(fl.source(ROWS).repeat()).rows(**ON_RAY)) as rows:
            while len(nodes) < NODES and time.monotonic() < give_up:
                one_pass = list(islice(rows, 60))
                assert [row["n"] for row in one_pass] == list(range(60))
                nodes.update(row["node"] for row in one_pass)
    finally:
        ray.util.remove_placement_group(trainers)
    assert len(nodes) == NODES


def test_a_loader_inside_a_trainer_that_holds_every_cpu_is_not_starved(ray):
    def train():
        doubled = fl.source({"n": range(9)}).map(lambda row: {"n": 2 * row["n"]})
        with fl.Loader(doubled, 9, executor="ray", workers=1) as batches:
            return next(iter(batches))["n"].tolist()

    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    trainers = ray.util.placement_group([{"CPU": 1}] * int(ray.cluster_resources()["CPU"]))
    inside = PlacementGroupSchedulingStrategy(trainers, placement_group_capture_child_tasks=True)
    try:
        result = ray.remote(train).options(scheduling_strategy=inside).remote()
        assert ray.get(result, timeout=200) == list(range(0, 18, 2))
    finally:
        ray.util.remove_placement_group(trainers)


def test_the_stream_survives_the_loss_of_a_node_in_the_middle_of_a_task(ray, ray_cluster, tmp_path):
    doomed = add_ray_node(ray_cluster, num_cpus=1)
    doomed_id, stuck = doomed.node_id, tmp_path / "stuck"

    def stall(row):
        if row["node"] == doomed_id:
            stuck.touch()
            time.sleep(600)
        return row

    seen, lost = [], threading.Event()

    def train():
        with closing(with_node(fl.source(ROWS).repeat()).map(stall).rows(**ON_RAY)) as rows:
            seen.extend(takewhile(lambda row: not lost.is_set(), rows))
            return list(islice(rows, 60))

    with cut_by(TINY), ThreadPoolExecutor(1) as background:
        later = background.submit(train)
        try:
            while not stuck.exists() and not later.done():
                time.sleep(0.05)
        finally:
            kill_ray_node(ray_cluster, doomed)
            lost.set()
    assert stuck.exists()
    # `takewhile` swallows the row at which it stops.
    assert [row["n"] for row in later.result()] == [(len(seen) + 1 + n) % 60 for n in range(60)]
    assert [row["n"] for row in seen] == [n % 60 for n in range(len(seen))]


def test_a_users_exception_comes_back_as_the_cause(ray):
    failing = fl.source(ROWS).map(lambda row: {"x": 1 / (row["n"] - 3)})
    with pytest.raises(fl.DataError, match="row 3") as raised:
        list(failing.rows(**ON_RAY))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_cache_count_and_write_parquet_run_on_ray(ray, packed, tmp_path):
    expected = list(packed.rows())
    assert packed.count(**ON_RAY) == len(expected)
    assert list(packed.cache(tmp_path / "cache", **ON_RAY).rows()) == expected
    files = with_node(packed).write_parquet(tmp_path / "out", **ON_RAY)
    assert list(fl.read(files).select(*expected[0]).rows()) == expected


def test_the_executor_behaves_as_the_standard_ones_do(ray):
    with executor() as tasks:
        assert tasks.slots == ray.cluster_resources()["CPU"]
        assert list(tasks.map(pow, [2, 3], [2, 2])) == [4, 9]
        assert tasks.submit(sorted, "ab", reverse=True).result() == ["b", "a"]
        assert isinstance(tasks.submit(int, "x").exception(), ValueError)
    with pytest.raises(RuntimeError, match="after shutdown"):
        tasks.submit(int)

    nowhere = executor(label_selector={"role": "absent"})
    waiting = nowhere.submit(int)
    nowhere.shutdown(cancel_futures=True)
    assert waiting.cancelled()
    assert wait([waiting], timeout=30).done


def test_a_task_that_is_cancelled_ends_with_its_worker_and_is_not_interrupted(ray, tmp_path):
    def hang():
        try:
            (tmp_path / "pid").symlink_to(str(os.getpid()))
            time.sleep(200)
        finally:
            (tmp_path / "interrupted").touch()

    with executor() as tasks:
        running = tasks.submit(hang)
        while not (tmp_path / "pid").is_symlink():
            time.sleep(0.05)
        worker = psutil.Process(int(os.readlink(tmp_path / "pid")))
        assert running.cancel()
        while worker.is_running() and not (tmp_path / "interrupted").exists():
            time.sleep(0.05)
    assert not (tmp_path / "interrupted").exists()


def test_a_task_that_keeps_killing_its_worker_is_an_error(ray):
    fatal = fl.source(ROWS[:1]).map(lambda row: os._exit(1))
    with executor(max_retries=0) as tasks, pytest.raises(fl.WorkerError, match="died"):
        list(fatal.rows(executor=tasks))


def test_a_ray_dataset_is_read_in_order_and_resumed(ray):
    def uneven(batch):
        time.sleep(0.5 * (batch["id"][0] == 0))  # So the first block is the last to be ready.
        return {"n": batch["id"], "x": np.ones((len(batch["id"]), 2, 2), np.float32)}

    dataset = ray.data.range(12, override_num_blocks=3).map_batches(uneven, batch_size=None)
    source = fl.source(dataset)
    expected = [plain({"n": n, "x": np.ones((2, 2), np.float32)}) for n in range(12)]
    first = loader(source, 5, workers=1)
    assert joined(islice(first, 1)) == expected[:5]
    check_ranks(source, expected[5:], 2, 2, state=first.state_dict())
    first.close()
    assert not dataset.context.execution_options.preserve_order
    with pytest.raises(fl.ArgumentError, match="whole Dataset"):
        fl.source(dataset.iterator())
    with pytest.raises(fl.ArgumentError, match="Pass key="):
        source.cache("unused")


def test_to_ray_gives_the_first_epoch_in_order(ray, packed):
    rows = packed.to_ray(seed=1).take_all()
    assert [{k: list(v) for k, v in row.items()} for row in rows] == list(packed.rows(1))

    def pictured(row):
        return {"n": row["n"], "picture": np.full((2, 2), row["n"], np.uint8), "pid": os.getpid()}

    counted = fl.source(ROWS).shuffle().map(pictured)
    rows = counted.to_ray().take_all()
    for row, expected in zip(rows, counted.rows(), strict=True):
        assert row["pid"] != expected["pid"]
        assert plain(row["picture"]) == plain(expected["picture"])
    with pytest.raises(fl.ArgumentError, match="never ends"):
        counted.repeat().to_ray()


def test_a_modin_frame_is_read_a_stretch_at_a_time(ray, ray_cluster):
    packages = Path(sys.prefix, "modin")
    assert packages.is_dir(), "Modin needs an older pandas, which `make test` installs beside it"
    script = """
import logging, os, ray, feedline as fl
from feedline.sources.objects import engines
path = {"PYTHONPATH": os.environ["PYTHONPATH"]}
ray.init(runtime_env={"env_vars": path}, logging_level=logging.ERROR, log_to_driver=False)
import modin.pandas as pd

engines.MODIN_ROWS = 40
frame = pd.DataFrame({"n": range(200), "word": [f"w{n}" for n in range(200)]})
source = fl.source(frame[frame.n % 2 == 1])
expected = [{"n": n, "word": f"w{n}"} for n in range(1, 200, 2)]
assert "3 partitions" in source.explain()
assert list(source.rows()) == expected

first, second = (fl.Loader(source.shuffle(16), 30, collate=list) for _ in range(2))
head = next(iter(first))
second.load_state_dict(first.state_dict())
assert sorted(sum(second, head), key=lambda row: row["n"]) == expected
"""
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    settings = {"MODIN_ENGINE": "ray", "MODIN_CPUS": "1", "RAY_ADDRESS": ray_cluster.address}
    env = os.environ | settings | {"PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
