"""Batches on a real GPU, made while it is busy, so that a missing wait shows."""

import numpy as np
import pytest
import torch

import feedline as fl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

NUMBERS = fl.source([{"n": n} for n in range(200)])


def keep_busy():
    """Queues some milliseconds of work on the current stream."""
    work = torch.ones(4096, 4096, device="cuda")
    return (work @ work)[0, 0] / 4096


def numbers(batches, name="x"):
    return [int(n) for batch in batches for n in batch[name]]


def test_batches_stay_intact_while_the_gpu_lags_behind_the_copies():
    rows = NUMBERS.map(lambda row: {"x": np.full((512, 512, 3), row["n"], np.uint8)})
    loader = fl.Loader(rows, 1, device="cuda", memory="4MB")
    found = [(keep_busy() * batch["x"]).min() for batch in loader]
    assert torch.stack(found).tolist() == list(range(200))


def test_a_stream_of_the_callers_waits_for_the_copies():
    rows = NUMBERS.map(lambda row: {"x": np.full(1 << 20, row["n"], np.int32)})
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [batch["x"].min() * keep_busy() for batch in fl.Loader(rows, 1, device="cuda")]
        assert torch.stack(found).tolist() == list(range(200))


def test_a_stream_of_the_callers_waits_for_what_collate_computes():
    def collate(rows):
        return {"x": torch.tensor([row["n"] for row in rows], device="cuda") * keep_busy()}

    with torch.cuda.stream(torch.cuda.Stream()):
        assert numbers(fl.Loader(NUMBERS, 4, device="cuda", collate=collate)) == list(range(200))


@pytest.mark.parametrize("dtype", ["bool", "uint16", "uint64", "float16", "complex64"])
def test_every_type_of_number_reaches_the_gpu(dtype):
    values = np.arange(8).astype(dtype)
    (batch,) = fl.Loader(fl.source([{"x": x} for x in values[:, None]]), 8, device="cuda")
    np.testing.assert_array_equal(batch["x"].cpu().numpy(), values[:, None], strict=True)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_loader_on_the_gpu_resumes(executor):
    rows = NUMBERS.shuffle().map(lambda row: {"x": row["n"]})
    first, second = (fl.Loader(rows, 8, device="cuda", executor=executor, workers=2) for _ in "ab")
    head = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    first.close()
    assert numbers([*head, *second]) == numbers(fl.Loader(rows, 8))


def with_cupy(values):
    import cupy

    return cupy.asarray(values)


def with_torch(values):
    return torch.tensor(values, device="cuda") * keep_busy()


def on_a_side_stream(values):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        result = with_torch(values)
    torch.cuda.current_stream().wait_stream(stream)
    return result


STEPS = {
    "alone": lambda rows: rows,
    "shuffle": lambda rows: rows.shuffle(50),
    "filter": lambda rows: rows.filter(lambda row: row["x"] % 3),
    "map": lambda rows: rows.map(lambda row: {"x": row["x"] + 1}),
    "map_batches": lambda rows: rows.map_batches(lambda batch: {"x": batch["x"] + 1}),
}


@pytest.mark.parametrize("move", [with_cupy, with_torch, on_a_side_stream])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("options", [{}, {"device": "cuda"}, {"format": "torch"}], ids=str)
def test_columns_that_a_function_computes_on_the_gpu_arrive_whole(move, step, options):
    pytest.importorskip("cupy")  # With it, such columns stay on the GPU.

    def made(move):
        rows = NUMBERS.map_batches(lambda batch: {"x": move(batch["n"])}, batch_rows=32)
        return STEPS[step](rows)

    assert numbers(fl.Loader(made(move), 16, **options)) == numbers(fl.Loader(made(np.array), 16))


@pytest.mark.parametrize("device", [None, "cuda"])
def test_tensors_that_a_map_computes_on_the_gpu_are_stacked(device):
    rows = NUMBERS.map(lambda row: {"x": with_torch([row["n"]] * 2)})
    batches = list(fl.Loader(rows, 50, format="torch", device=device))
    assert torch.cat([batch["x"] for batch in batches]).tolist() == [[n, n] for n in range(200)]
