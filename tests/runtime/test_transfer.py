"""Results of worker processes come back through shared memory, which nothing outlives."""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from data import numbers
from interpreter import start

import feedline as fl
from feedline.data.block import Block
from feedline.data.origin import Origins
from feedline.runtime.transfer import Segments, packed, unpacked

LARGE = np.arange(60_000.0).reshape(100, 200, 3)


@pytest.fixture
def segment():
    segments = Segments(enabled=True)
    with segments.borrow() as borrowed:
        yield borrowed
    segments.close()


def segments_of(process):
    targets = []
    with suppress(FileNotFoundError):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(os.readlink(link))
    return [target for target in targets if "memfd:feedline" in target]


@pytest.mark.parametrize(
    "value",
    [
        LARGE,
        LARGE.T,
        pa.array(LARGE.ravel()),
        torch.tensor(LARGE),
        torch.tensor(LARGE).permute(2, 0, 1),
        torch.tensor(LARGE)[10:60, ::2],
    ],
    ids=["array", "transposed", "Arrow", "tensor", "channels first", "strided tensor"],
)
def test_a_large_array_stays_out_of_the_pickle(segment, value):
    answer = packed([value, "text"], segment)
    assert len(answer.pickled) < 1000
    found, text = unpacked(answer, segment)
    packed(LARGE + 1, segment)  # The segment is used again.
    assert (type(found), text) == (type(value), "text")
    np.testing.assert_array_equal(np.asarray(found), np.asarray(value), strict=True)


def test_unusual_tensors_come_back_as_they_were(segment):
    tensors = [
        torch.eye(3).to_sparse(),  # If unpickled last, it makes this thread's next torch.load warn.
        torch.tensor(2.5),
        torch.empty(0, 3),
        torch.ones(1, 3).expand(4, 3),
        torch.ones(3, dtype=torch.bfloat16),
        torch.ones(3, requires_grad=True),
        torch.tensor([1j]).conj(),
    ]
    found = unpacked(packed(tensors, segment), segment)
    torch.testing.assert_close(found, tensors)
    assert found[5].requires_grad


def block_of(cells):
    return Block({"x": cells}, Origins.of(0, "file", np.arange(len(cells)), 0))


def test_small_arrays_travel_as_one(segment):
    cells = [np.arange(length, dtype=np.int16) for length in range(300)]
    assert len(packed(block_of(cells), segment).pickled) < 12_000


@pytest.mark.parametrize(
    "cells",
    [
        [np.arange(3), np.arange(0), np.arange(5)],
        [np.ones((2, 3)), np.zeros((4, 3))],
        [np.ones((2, 3)), np.zeros((2, 4))],
        [np.ones((2, 3)).T, np.zeros((2, 3)).T],
        [np.ones(2, np.float32), np.ones(2, np.float64)],
        [np.ones(2, ">u2"), np.zeros(2, ">u2")],
        [np.array(1), np.array(2)],
        [np.array([1]), np.array(2)],
        [np.array(["a"]), np.array(["bc"])],
        [np.ones(2), np.ma.masked_all(2)],
    ],
)
def test_small_arrays_come_back_as_they_were(segment, cells):
    found = unpacked(packed(block_of(cells), segment), segment).columns["x"]
    assert type(found) is list
    for ours, given in zip(found, cells, strict=True):
        np.testing.assert_array_equal(ours, given, strict=True)
        assert (type(ours), ours.flags.f_contiguous) == (type(given), given.flags.f_contiguous)
    assert not np.may_share_memory(found[0], found[-1])


def test_a_worker_writes_into_no_other_file_that_has_the_segments_number(segment, tmp_path):
    with (tmp_path / "other").open("wb") as other:
        for descriptor in (other.fileno(), 99_999):
            answer = packed(LARGE, segment._replace(descriptor=descriptor))
            np.testing.assert_array_equal(unpacked(answer, segment), LARGE)
    assert (tmp_path / "other").read_bytes() == b""


@pytest.mark.slow
def test_a_loader_counts_what_comes_back_and_frees_its_segments():
    def image(row):
        return {"x": np.full((64, 64, 8), row["id"], np.uint8), "threads": torch.get_num_threads()}

    before = segments_of(psutil.Process())
    with fl.Loader(numbers(60).map(image), 4, executor="processes", workers=2) as loader:
        batches = list(loader)
        assert len(segments_of(psutil.Process())) > len(before)
    assert len(segments_of(psutil.Process())) <= len(before)
    assert [int(x.max()) for batch in batches for x in batch["x"]] == list(range(60))
    assert set(batches[0]["threads"]) == {int(os.environ.get("OMP_NUM_THREADS", "1"))}
    assert 1 < loader.stats().bytes_received / (60 * 64 * 64 * 8) < 1.1


@pytest.mark.slow
def test_no_shared_memory_is_left_after_a_kill():
    child = start(
        "import numpy as np\n"
        "rows = fl.source([{}] * 9).repeat().map(lambda row: {'x': np.ones(1 << 17)})\n"
        "for step, _ in enumerate(fl.Loader(rows, 2, executor='processes', workers=2)):\n"
        "    if step == 20: print(flush=True)"
    )
    child.stdout.readline()
    family = [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]
    assert segments_of(family[0])
    child.kill()
    child.communicate()
    while any(map(segments_of, family)):
        time.sleep(0.05)
    left = [each for each in Path("/dev/shm").iterdir() if f"-{child.pid}-" in each.name]
    assert left == []
