"""Reading with 30 ms of latency a request, from a server on loopback that shares the machine.

python benchmarks/remote.py [rate] [opening]
"""

import json
import sys

import text
from corpus import built, documents, resized, text_folder
from harness import DATA, compare, measure

LATENCY = 0.03
FILES = 10_000
DOCUMENTS_A_FILE = 32


def tokens(location, options):
    batches = text.loader(location, storage_options=options)
    yield 0  # The rate includes reading the first window, which is half of the data.
    for batch in batches:
        yield batch["input_ids"].size


def local(places):
    yield from tokens(*places["local"])


def s3(places):
    yield from tokens(*places["s3"])


def hub(places):
    yield from tokens(*places["hub"])


def places_of(server, folder):
    server.publish("bench/text", folder)
    return {
        "local": (folder, None),
        "s3": (f"s3://{folder.name}", server.options("s3")),
        "hub": ("hf://datasets/bench/text", server.options("hf")),
    }


def small_files(kind):
    def build(folder):
        import pyarrow as pa
        import pyarrow.parquet as pq

        texts = iter(documents())
        for number in range(100):
            rows = [{"text": next(texts)} for _ in range(DOCUMENTS_A_FILE)]
            path = folder / f"{number:02}.{kind}"
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), path)
            else:
                path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    return resized(built(f"small-{kind}", build), FILES)


def rate(server):
    """The main job should keep 80% of its local rate."""
    for kind in ("jsonl", "json.gz", "parquet"):
        places = places_of(server, text_folder(kind))
        results = compare(f"The text job from {kind}", "tokens", [local, s3, hub], places)
        if len({result.amount for result in results.values()}) > 1:
            raise RuntimeError("The places deliver different amounts.")
        for name in ("s3", "hub"):
            print(
                f"{name} keeps {results[name].rate / results['local'].rate:.0%} of the local rate"
            )


def opening(server):
    """The first batch of the main job waits for a window. The requests include reading ahead."""
    print(f"\nFrom the start of the program to the first batch of {FILES:,} files\n")
    print("| format | place | first batch, s | requests |\n|---|---|--:|--:|")
    for kind in ("jsonl", "parquet"):
        places = places_of(server, small_files(kind))
        for place in (local, s3, hub):
            server.requests()
            seconds = measure(place, places, seconds=1e-9).seconds
            print(f"| {kind} | {place.__name__} | {seconds:.2f} | {len(server.requests()):,} |")


if __name__ == "__main__":
    from servers import Server

    with Server(DATA, latency=LATENCY) as running:
        for part in sys.argv[1:] or ("rate", "opening"):
            {"rate": rate, "opening": opening}[part](running)
