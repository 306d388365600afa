"""Peak memory on data that is hard to bound, beside the limit that the manual's formula gives.

Run some cases only by naming them. `flat` reads 10 GB of text that never repeats.
"""

import json
import sys
from itertools import islice

from corpus import built, resized
from harness import DATA, measure
from photographs import photographs

MB, MIB = 10**6, 1 << 20
TOKENIZER = "openai-community/gpt2"
SERVERS = []


def lines(name, *runs, files=1):
    """JSON Lines files of runs of `(rows, bytes a row)`. They are links to one file."""

    def build(folder):
        with open(folder / "0.jsonl", "w") as file:
            for rows, nbytes in runs:
                for n in range(rows):
                    file.write(json.dumps({"id": n, "text": f"{n:08}" * (nbytes // 8)}) + "\n")

    one = built(f"memory-{name}", build)
    return one if files == 1 else resized(one, files)


def short_rows():
    return lines("short", (500_000, 200))


def long_rows():
    return lines("long", (200, MIB), files=15)


def row_groups():
    """Parquet in row groups of 10 MB."""

    def build(folder):
        import numpy as np
        import pyarrow as pa
        import pyarrow.parquet as pq

        letters = np.random.default_rng(0).integers(97, 123, 40 * MB, np.uint8)
        edges = np.arange(0, len(letters) + 1, 2000, np.int32)
        text = pa.StringArray.from_buffers(len(edges) - 1, *map(pa.py_buffer, (edges, letters)))
        pq.write_table(pa.table({"text": text}), folder / "0.parquet", row_group_size=5000)

    return resized(built("memory-row-groups", build), 8)


def large_row_groups():
    """Parquet of 40 floats, in row groups of 160 MB, as pandas writes them."""

    def build(folder):
        import numpy as np
        import pyarrow as pa
        import pyarrow.parquet as pq

        rng = np.random.default_rng(0)
        table = pa.table({f"x{n}": rng.standard_normal(10**6, np.float32) for n in range(40)})
        pq.write_table(table, folder / "0.parquet")

    return resized(built("memory-large-row-groups", build), 8)


def grow(row):
    return {"text": row["text"] * (MIB // 200 if row["id"] >= 400_000 else 1)}


def long_alone(fl):
    return fl.read(long_rows()), 8, None


def concat(fl):
    return fl.concat([fl.read(short_rows()), fl.read(long_rows())]), 8, None


def growing_map(fl):
    return fl.read(short_rows()).take(403_000).map(grow), 8, None


def mix(fl):
    return fl.sample([fl.read(long_rows()), fl.read(short_rows())], [0.9, 0.1]), 8, 400


def round_robin(fl):
    huge = lines("huge", (4, 50 * MB), files=25)
    return fl.round_robin([fl.read(huge), fl.read(short_rows())], until="once"), 1, 200


def one_table(fl):
    return fl.read(row_groups()).shuffle(), 64, None


def ten_tables(fl):
    return fl.sample([fl.read(row_groups()).shuffle() for _ in range(10)], [1] * 10), 64, 10_000


def served(fl, folder):
    from servers import Server

    server = Server(DATA, latency=0.03)  # It ends with this process.
    SERVERS.append(server)
    return fl.read(f"s3://{folder.name}", storage_options=server.options("s3"))


def ten_remote_tables(fl):
    table = served(fl, row_groups())
    return fl.sample([table.shuffle()] * 10, [1] * 10), 64, 3000


def ten_remote_texts(fl):
    text = served(fl, lines("documents", (100_000, 2000), files=5))
    return fl.sample([text.shuffle()] * 10, [1] * 10), 64, 5000


def wide_table(fl):
    return fl.read(large_row_groups()).shuffle(), 4096, None


def narrow_table(fl):
    def build(folder):
        import numpy as np
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table({"x": np.arange(16 * MB)}), folder / "0.parquet", 100_000)

    return fl.read(built("memory-narrow", build)).shuffle(), 4096, None


def short_lines(fl):
    return fl.read(lines("words", (400_000, 8), files=25)).shuffle(), 4096, None


def decoded_images(fl):
    images = fl.read(resized(photographs(), 12_000))
    return images.decode_image("path", size=224, on_error="skip").shuffle(), 64, None


def short_then_long(fl):
    return fl.read(lines("uneven", (2000, 48), (2000, 100_000), files=10)).shuffle(), 64, None


CASES = {
    long_alone: {"batch": 8 * MIB},
    concat: {"batch": 8 * MIB},
    growing_map: {"batch": 8 * MIB},
    mix: {"batch": 8 * MIB},
    round_robin: {"batch": 50 * MB},
    one_table: {"row_group": 10 * MB},
    ten_tables: {"row_group": 10 * MB},
    ten_remote_tables: {"row_group": 10 * MB},
    ten_remote_texts: {"streams": 40},
    wide_table: {"row_group": 40 * 2 * MB, "window": 1_091_201},
    narrow_table: {"window": 3_627_506},
    short_lines: {"window": 2_796_202},
    decoded_images: {"batch": 64 * 224 * 224 * 3},
    short_then_long: {},
}
"""Each case, with its terms of the formula.

`window` is the rows that `explain()` gives. Windows of long rows add too little to count.
"""


def run(name, memory):
    import feedline as fl

    pipeline, batch_size, steps = globals()[name](fl)
    for _ in islice(fl.Loader(pipeline, batch_size, memory=memory, workers=2), steps):
        yield batch_size


def libraries():
    """A process that has loaded all that the cases use, and holds nothing."""
    import feedline as fl

    for pipeline in (fl.read(short_rows()), fl.read(photographs()).decode_image("path")):
        yield len(next(pipeline.rows(workers=0)))
    import pyarrow.parquet  # noqa: F401


def limit_mb(base, budget, batch=0, row_group=0, streams=0, window=0, workers=2):
    """The manual's formula."""
    each = 4 * max(batch, 8 * MB) + row_group
    return base + (1.5 * budget + (workers + 2) * each + streams * 2 * MB + window * 128) / MB


def cases(names):
    import feedline as fl

    chosen = [case for case in CASES if not names or case.__name__ in names]
    for case in chosen:
        case(fl)  # Builds its data.
    base = measure(libraries).peak_mb
    print(f"\nThe libraries take {base:.0f} MB.\n")
    print('| Case | `memory="64MB"`: peak MB | limit | s | Default: peak MB | limit | s |')
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in chosen:
        cells = []
        for memory, budget in ((64 * MB, 64 * MB), (None, 1280 * MIB)):
            result = measure(run, case.__name__, memory)
            limit = limit_mb(base, budget, **CASES[case])
            verdict = "" if result.peak_mb <= limit else " (exceeded)"
            cells += [f"{result.peak_mb:,.0f}", f"{limit:,.0f}{verdict}", f"{result.seconds:.0f}"]
        print(f"| {case.__name__} | {' | '.join(cells)} |", flush=True)


def new_words():
    """10 GB of documents in which no word comes twice, as far as chance goes."""
    import numpy as np
    import pyarrow as pa

    rng, edges = np.random.default_rng(0), np.arange(0, MB + 1, 2000, np.int32)
    for _ in range(10_000):
        letters = rng.integers(97, 123, MB, np.uint8)
        letters[::9] = ord(" ")
        text = pa.StringArray.from_buffers(len(edges) - 1, *map(pa.py_buffer, (edges, letters)))
        yield pa.table({"text": text})


def flat():
    import psutil

    import feedline as fl

    packed = fl.source(new_words).shuffle().tokenize(TOKENIZER).pack(2048)
    loader, peaks = fl.Loader(packed, 8, workers=2), [0] * 10
    for step, _ in enumerate(loader):
        if not step % 64:
            gigabyte = min(9, loader.stats().work["source(new_words)"].rows // 500_000)
            peaks[gigabyte] = max(peaks[gigabyte], psutil.Process().memory_info().rss / MB)
    print(f"\nPeak MB in each GB of text: {', '.join(f'{peak:.0f}' for peak in peaks)}")


if __name__ == "__main__":
    if sys.argv[1:] != ["flat"]:
        cases(sys.argv[1:])
    if not sys.argv[1:] or "flat" in sys.argv:
        flat()
