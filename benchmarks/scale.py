"""Planning and state for 1,024 ranks and 100,000 files, one rank at a time; the cost of stats."""

import json
import os
import statistics
import time
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
from corpus import built, text_folder
from harness import ROUNDS, measure
from text import loader as text_loader

FILES, RANKS = 100_000, 1024


def many_files(kind):
    def build(folder):
        rows = [{"text": f"Document {n}. " * 20} for n in range(200)]
        for number in range(FILES):
            path = folder / f"{number // 1000}/{number}.{kind}"
            if number % 1000:
                os.link(path.with_stem(str(number // 1000 * 1000)), path)
                continue
            path.parent.mkdir()
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), path)
            else:
                path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    return built(f"many-{kind}", build)


def loader(folder, rank, lanes):
    import feedline as fl

    pipeline = fl.read(folder).shuffle().tokenize("bytes")
    if "jsonl" in str(folder):
        pipeline = pipeline.pack(512).repeat()
    return fl.Loader(pipeline, 8, rank=rank, world_size=RANKS, lanes=lanes)


def one_rank(folder, rank, lanes, state):
    batches = loader(folder, rank, lanes)
    if state:
        batches.load_state_dict(state)
    for batch in batches:
        yield len(batch["input_ids"])


def with_index(folder, world_size):
    """The last rank's shuffled rows."""
    import feedline as fl

    pipeline = fl.read(folder, index=f"{folder}.index").shuffle()
    for batch in fl.Loader(pipeline, 32, rank=world_size - 1, world_size=world_size):
        yield len(batch["text"])


def imports_only():
    import feedline  # noqa: F401

    yield 0


def first_batch_with_index():
    import feedline as fl

    def median(function, *args):
        return statistics.median(
            measure(function, *args, seconds=0.01).first for _ in range(ROUNDS)
        )

    print(f"\nWith an index. Of each time, {median(imports_only):.1f} s is `import feedline`.\n")
    print("| Files | Index, kB | First batch, s | As one of 8 ranks, s |\n|---|--:|--:|--:|")
    for kind in ("parquet", "jsonl"):
        folder = many_files(kind)
        fl.read(folder, index=f"{folder}.index")
        alone, among = (median(with_index, folder, world_size) for world_size in (1, 8))
        size = os.path.getsize(f"{folder}.index") / 1e3
        print(f"| {kind} | {size:,.0f} | {alone:.1f} | {among:.1f} |", flush=True)


def cost_of_stats():
    """The calls that the text job makes to keep its stats, times what one costs."""
    from feedline.runtime.metrics import Metrics

    calls, meter = [], Metrics.meter
    Metrics.meter = lambda *given, **named: calls.append(meter(*given, **named))
    batches, start = text_loader(text_folder("parquet")), time.process_time()
    steps = sum(1 for _ in batches)
    total, Metrics.meter = time.process_time() - start, meter
    metrics, start = Metrics(), time.process_time()
    for _ in range(len(calls) + steps):
        metrics.meter("step", 1, 1, time.thread_time() - time.thread_time())
    print(f"\nStats take {(time.process_time() - start) / total:.2%} of the text job's CPU time.")


if __name__ == "__main__":
    print(
        "| Pipeline | First batch, s | Resume, s | State, bytes | Peak MB |\n|---|--:|--:|--:|--:|"
    )
    for kind, lanes in (("parquet", 1), ("jsonl", 1), ("jsonl", RANKS)):
        folder, figures = many_files(kind), []
        for rank in (0, 517, RANKS - 1):
            with loader(folder, rank, lanes) as first:
                assert len(list(islice(first, 10))) == 10
                state = first.state_dict()
            fresh, resumed = (
                measure(one_rank, folder, rank, lanes, each, seconds=0.01) for each in (None, state)
            )
            figures.append((fresh.first, resumed.first, len(json.dumps(state)), resumed.peak_mb))
        start, resume, size, peak = map(statistics.median, zip(*figures, strict=True))
        print(f"| {kind}, lanes={lanes} | {start:.1f} | {resume:.1f} | {size:,} | {peak:.0f} |")
    first_batch_with_index()
    cost_of_stats()
