"""Users' checkpoints depend on these orders and states. A release never changes them.

`golden.json` holds, for each pipeline, a digest of two epochs and a state from within the first.
Running this file adds the entries of new pipelines, and leaves the others as they are.
"""

import hashlib
import io
import json
import tarfile
import tempfile
import zipfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data import numbers

import feedline as fl
from feedline.order.hashing import derive, permutation, permute, scramble
from feedline.order.spec import ORDER_1, ORDER_2

GOLDEN = Path(__file__).with_name("golden.json")
BATCH, STEPS, SAVED_AFTER = 100, 30, 13


def text(n):
    return f"{n} " + "word " * (n * n % 23)


def write_files(folder):
    """Sizes shape the order, so no file's bytes may depend on the version of a library."""
    for name in ("text", "csv", "gz", "tar", "zip", "large"):
        (folder / name).mkdir()
    for file in range(12):  # Names that sort as 1, 10, 11, 2.
        rows = range(400 * file, 400 * file + 300 + file)
        lines = "".join(json.dumps({"id": n, "text": text(n)}) + "\n" for n in rows).encode()
        (folder / f"text/{file}.jsonl").write_bytes(lines)
        (folder / f"gz/{file}.jsonl.gz").write_bytes(lines)  # The name plans, the bytes decide.
        (folder / f"csv/{file}.csv").write_text("id\n" + "".join(f"{n}\n" for n in rows))
    for file in range(3):
        with (
            tarfile.open(folder / f"tar/{file}.tar", "w", format=tarfile.USTAR_FORMAT) as tar,
            zipfile.ZipFile(folder / f"zip/{file}.zip", "w") as archive,
        ):
            for n in range(500 * file, 500 * file + 500):
                member = tarfile.TarInfo(f"{n}.txt")
                member.size = len(text(n))
                tar.addfile(member, io.BytesIO(text(n).encode()))
                archive.writestr(f"{n}.txt", text(n) * 40)
    (folder / "large/a.txt").write_text("".join(f"{n:0999}\n" for n in range(20_000)))


def write_tables(folder):
    for name, files, rows in (("few", 5, 900), ("many", 150, 20)):
        (folder / name).mkdir()
        for file in range(files):
            table = pa.table({"id": range(rows * file, rows * file + rows)})
            pq.write_table(table, folder / f"{name}/{file}.parquet", row_group_size=128)


def noise(row, rng):
    return {"id": row["id"], "x": int(rng.bit_generator.random_raw())}


def mix(folder, until, weights=(5, 4, 1)):
    parts = [fl.read(folder / "text").shuffle(500), numbers(700).shuffle(), numbers(90).shuffle()]
    return fl.sample([part.select("id") for part in parts], weights, until=until, into="source")


PIPELINES = {
    "list": lambda _: numbers(2500).shuffle(),
    "long list": lambda _: numbers(9000).shuffle(3000),
    "files in order": lambda f: fl.read(f / "text"),
    "jsonl": lambda f: fl.read(f / "text").shuffle(1500),
    "jsonl whole": lambda f: fl.read(f / "text").shuffle(),
    "compressed": lambda f: fl.read(f / "gz").shuffle(1500),
    "csv": lambda f: fl.read(f / "csv").shuffle(1500),
    "tar": lambda f: fl.read(f / "tar").shuffle(200).select("txt"),
    "zip": lambda f: fl.read(f / "zip").shuffle(200),
    "pieces": lambda f: fl.read(f / "large").shuffle(2000),
    "parquet": lambda f: fl.read(f / "few").shuffle(1500),
    "parquet groups": lambda f: fl.read(f / "many").shuffle(1500),
    "random numbers": lambda f: fl.read(f / "text").map(noise, rng=True).take(1000).repeat(2),
    "split": lambda f: fl.read(f / "text").split([0.7, 0.3])[0],
    "split by": lambda f: fl.read(f / "text").split([0.7, 0.3], by="text")[0],
    "pack": lambda f: fl.read(f / "text").shuffle(1500).tokenize("bytes").pack(64),
    "pack whole": lambda f: fl.read(f / "text").tokenize("bytes").pack(128, mode="whole").shuffle(),
    "runs": lambda _: numbers(2500).map_batches(lambda b: {"id": b["id"][::-1]}),
    "shortest": lambda f: mix(f, "shortest", (50, 10, 2)),
    "longest": lambda f: mix(f, "longest"),
    "once": lambda f: mix(f, "once"),
    "never": lambda f: mix(f, "never").shuffle(700),
    "round_robin": lambda _: fl.round_robin([numbers(900), numbers(70).shuffle()]),
    "concat and zip": lambda _: fl.concat([numbers(900).skip(5), fl.zip([numbers(800).shuffle()])]),
    "lanes": lambda f: mix(f, "never").with_order(1),
    "groups": lambda _: numbers(3000, 1).shuffle().batch_by_length("id", max_total=90_000),
}


def as_large(build):
    return lambda folder: build(folder).with_order(replace(ORDER_2, small_bytes=None))


SHUFFLED = ("long list", "jsonl", "jsonl whole", "compressed", "csv", "tar", "zip", "pieces")
SHUFFLED += ("parquet", "parquet groups", "pack", "shortest", "never")
PIPELINES |= {
    f"{name}, order 2": as_large(build)
    for name, build in {
        **{name: PIPELINES[name] for name in SHUFFLED},
        "lanes": lambda f: mix(f, "never"),
        "lanes of compressed": lambda f: fl.read(f / "gz").shuffle(300).repeat(),
        "concat": lambda f: fl.concat([fl.read(f / "text"), fl.read(f / "csv")]).shuffle(500),
        "on disk": lambda f: fl.read(f / "gz").shuffle("100KB"),
        "index": lambda f: fl.read(f / "tar", index=f / "tar.index").shuffle(200).select("txt"),
        "parquet split": lambda f: fl.read(f / "few").split([0.7, 0.3])[0].shuffle(1500),
    }.items()
}


def digest(batches):
    return hashlib.sha256(json.dumps(batches, default=repr).encode()).hexdigest()[:16]


def loader(name, pipeline, **options):
    lanes, size = 4 if name.startswith("lanes") else 1, None if name == "groups" else BATCH
    return fl.Loader(pipeline, size, seed=7, lanes=lanes, collate=list, workers=0, **options)


def record(name, folder):
    pipeline = PIPELINES[name](folder)
    one = loader(name, pipeline)
    steps = [(batch, one.state_dict()) for batch in islice(one, STEPS)]
    one.set_epoch(1)
    second = list(islice(one, 3))
    share = list(islice(loader(name, pipeline, rank=1, world_size=3), 2))
    batches = [batch for batch, _ in steps]
    entry = {
        "order": [digest(batches), digest(second), digest(share)],
        "rest": digest(batches[SAVED_AFTER : SAVED_AFTER + 2]),
        "state": steps[SAVED_AFTER - 1][1],
    }
    if name == "never":
        changed = loader(name, mix(folder, "never", (1, 1, 8)).shuffle(700))
        changed.load_state_dict(entry["state"])
        entry["order"].append(digest(list(islice(changed, STEPS))))
    return entry


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(made := tmp_path_factory.mktemp("golden"))
    write_tables(made)
    return made


QUICK = ("jsonl", "parquet", "split", "round_robin", "parquet, order 2", "on disk, order 2")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in PIPELINES]
)
def test_the_order_is_frozen_and_a_saved_state_resumes(name, folder):
    golden, now = json.loads(GOLDEN.read_text())[name], record(name, folder)
    assert now["order"] == golden["order"]
    if name.startswith("parquet"):  # The files name their writer, so their sizes vary with it.
        assert now["state"]["position"] == golden["state"]["position"]
        return
    resumed = loader(name, PIPELINES[name](folder))
    resumed.load_state_dict(golden["state"])
    assert digest(list(islice(resumed, 2))) == golden["rest"]


def test_the_hash_is_splitmix64_and_its_permutations_are_whole():
    assert scramble(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    for size in (0, 1, 5, 4097, 70_000):
        assert sorted(permutation(derive(size), size)) == list(range(size))
        assert sorted(permute(derive(size), size, np.arange(size), ORDER_1)) == list(range(size))


if __name__ == "__main__":
    known = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch))
        write_tables(Path(scratch))
        new = {name: record(name, Path(scratch)) for name in PIPELINES if name not in known}
    GOLDEN.write_text(json.dumps(known | new, indent=1) + "\n")
