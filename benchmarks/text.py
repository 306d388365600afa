"""The main job: files of text, shuffled, tokenised for GPT-2, packed to 2,048, in batches of 8.

python benchmarks/text.py [json.gz] [parquet] [tokenizers]

Each run is timed from the end of its set-up. Timing from the first batch would leave out the
reading of a whole window, and so flatter whoever has the largest. Ray Data alone is timed from its
first batch, which may come later than the cut-off.
"""

import json
import statistics
import sys
from functools import partial
from itertools import chain, islice
from pathlib import Path

from corpus import resized, text_folder
from harness import check_amounts, compare, measure, peer, released, variant

TOKENIZER, EOS = "openai-community/gpt2", 50256
SLOW_TOKENIZERS = (
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
FILES = 64
LENGTH, BATCH = 2048, 8
SECONDS = 8
WINDOW = 23_000
"""The peers' window, in documents. It is 48 MiB, a fifth of feedline's default."""


def loader(folder, tokenizer=TOKENIZER, workers=None, batch=BATCH, **options):
    import feedline as fl

    documents = fl.read(folder, columns=["text"], **options).shuffle()
    packed = documents.tokenize(tokenizer).pack(LENGTH).select("input_ids")
    return fl.Loader(packed, batch, workers=workers)


def feedline(folder, tokenizer=TOKENIZER, workers=None):
    batches = loader(folder, tokenizer, workers)
    yield 0
    for batch in batches:
        yield batch["input_ids"].size


def files(folder):
    return sorted(map(str, Path(folder).iterdir()))


def tokenizer_file(name=TOKENIZER):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, "tokenizer.json", local_files_only=True)


def rows_of(ids):
    return {"input_ids": ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)}


class Packer:
    """Tokenises a batch of documents and cuts it into rows, as the peers' own examples do."""

    def __init__(self, name=TOKENIZER):
        from tokenizers import Tokenizer

        loaded = Tokenizer.from_file(tokenizer_file(name))
        self.tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded  # From 1.0 on.

    def __call__(self, batch):
        import numpy as np

        encode = getattr(self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch)
        encoded = encode(list(batch["text"]))
        return rows_of(np.fromiter(chain.from_iterable([*e.ids, EOS] for e in encoded), np.int64))


def streamed(folder, share=slice(None)):
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False
    kind = "parquet" if folder.count("parquet") else "json"
    data = datasets.load_dataset(
        kind, data_files=files(folder)[share], split="train", streaming=True
    )
    return data.select_columns(["text"])


@peer
def datasets_streaming(folder, tokenizer=TOKENIZER):
    from torch.utils.data import DataLoader

    data = streamed(folder).shuffle(seed=0, buffer_size=WINDOW // 2)
    data = data.map(Packer(tokenizer), batched=True, remove_columns=["text"]).with_format("torch")
    yield 0
    for batch in DataLoader(data, BATCH, num_workers=2):
        yield batch["input_ids"].numel()


def in_development_environment(contender, name):
    """There, Transformers holds `tokenizers` below 1.0."""
    changed = variant(contender, name)
    changed.python = sys.executable
    return changed


def tuned(folder, workers):
    """Arrow batches from `datasets`, gigatoken on their buffers, and packing in NumPy."""
    import awkward as ak
    import datasets  # noqa: F401  Once, and not in each worker.
    import gigatoken
    import numpy as np
    import torch

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            tokenizer = gigatoken.Tokenizer.from_json(Path(tokenizer_file()).read_text())
            worker = torch.utils.data.get_worker_info()
            share = slice(worker.id, None, workers) if worker else slice(None)
            data = streamed(folder, share).with_format("arrow")
            data = data.shuffle(seed=0, buffer_size=WINDOW // max(1, workers))
            rest = np.empty(0, np.int64)
            for table in data.iter(4096):
                texts = ak.to_packed(ak.drop_none(ak.from_arrow(table["text"].combine_chunks())))
                texts = ak.enforce_type(texts, "string")
                layout = tokenizer.encode_batch(texts, parallel=not workers).layout
                ids = np.insert(layout.content.data, layout.offsets.data[1:], EOS)
                ids = np.concatenate([rest, ids])
                whole = len(ids) // (BATCH * LENGTH) * BATCH * LENGTH
                rest = ids[whole:]
                yield torch.from_numpy(ids[:whole].reshape(-1, BATCH, LENGTH))

    yield 0
    for batches in torch.utils.data.DataLoader(Batches(), None, num_workers=workers):
        yield from (batch.numel() for batch in batches)


@peer
def datasets_gigatoken(folder):
    yield from tuned(folder, 0)


@peer
def datasets_gigatoken_workers(folder):
    yield from tuned(folder, 2)


@peer
def ray_data(folder):
    import ray

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.data.DataContext.get_current().enable_progress_bars = False
    parquet = "parquet" in folder
    read = ray.data.read_parquet if parquet else partial(ray.data.read_json, lines=True)
    data = read(files(folder), shuffle="files").select_columns(["text"])
    packer = Packer()
    data = data.map_batches(lambda batch: packer(batch), batch_size=1000)
    ray.data.DataContext.get_current().target_max_block_size = 8 << 20
    try:
        for batch in data.iter_batches(batch_size=BATCH, local_shuffle_buffer_size=1000):
            yield batch["input_ids"].size
    finally:
        ray.shutdown()


def resumed(folder, state):
    again = loader(folder)
    again.load_state_dict(state)
    for batch in again:
        yield batch["input_ids"].size


def first_batches(folder, steps):
    """The first batch of a fresh run, and of one that resumes at 90%."""
    first = loader(folder)
    for _ in islice(first, steps * 9 // 10):
        pass
    first.close()
    state = first.state_dict()
    runs = [measure(resumed, folder, state, seconds=0.01) for _ in range(3)]
    seconds = statistics.median(run.first for run in runs)
    print(f"\nResume at 90%: {seconds:.2f} s with imports. State: {len(json.dumps(state))} bytes.")


def slow_tokenizers(folder):
    """Those that gigatoken does not run. Both sides have the same release of `tokenizers`."""
    ours = variant(feedline, "feedline")
    ours.python = datasets_streaming.python
    older = [feedline, in_development_environment(datasets_streaming, "datasets_streaming")]
    for name in SLOW_TOKENIZERS:
        loader(folder, name)  # Downloads it, if need be.
        for release, both in (("1.0", [ours, datasets_streaming]), ("0.23", older)):
            compare(f"{name}, tokenizers {release}", "tokens", both, folder, name, seconds=SECONDS)


def beside_peers(kind):
    tuned_peers = [datasets_gigatoken, datasets_gigatoken_workers]
    older = in_development_environment(datasets_streaming, "datasets_streaming, tokenizers 0.23")
    stock, folder = [datasets_streaming, older, ray_data], text_folder(kind)
    loader(folder)  # Downloads the tokenizer, if need be.
    small = text_folder(kind, 4_000_000, shards=2)
    # The peers drop the short end of each batch of documents.
    check_amounts([feedline, *tuned_peers, *stock], small, tolerance=0.03)
    fastest, large = [feedline, released(feedline), *tuned_peers], resized(folder, FILES)
    ours = compare(f"{kind}, tuned peers", "tokens", fastest, large)["feedline"]
    first_batches(large, int(ours.amount) // (BATCH * LENGTH))
    title = f"{kind}, stock peers, cut off after {SECONDS} s"
    compare(title, "tokens", [feedline, *stock], large, seconds=SECONDS)


def main(jobs):
    for job in jobs:
        if job == "tokenizers":
            slow_tokenizers(text_folder("parquet"))
        else:
            beside_peers(job)


if __name__ == "__main__":
    main(sys.argv[1:] or ["json.gz", "parquet", "tokenizers"])
