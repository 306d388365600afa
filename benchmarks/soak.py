"""A job of text and images, killed again and again, must deliver what an unbroken one does.

The ranks are real processes, and read from a server that fails 5% of requests. Each stage runs on
a random number of them, ends by SIGKILL or Ctrl-C, and is resumed from a step that all had passed.
In some stages the disk of the download cache is full, and some are first offered a truncated state.

python benchmarks/soak.py [--kills 50] [--seed 0]
"""

import argparse
import gzip
import hashlib
import json
import pickle
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import harness  # noqa: F401  It puts the test servers on the path.
import numpy as np
import psutil
from offline import stay_local
from PIL import Image
from rich.progress import track
from servers import Server

import feedline as fl

ROWS_A_STEP = 12
WORLD_SIZES = (1, 2, 3, 4)
MOST_STEPS = 60


def write_data(folder, rng):
    for shard in range(12):
        texts = (rng.randbytes(rng.randrange(200)).hex() for _ in range(400))
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    for number in range(300):
        Image.frombytes("RGB", (48, 40), rng.randbytes(48 * 40 * 3)).save(folder / f"{number}.jpg")
    (folder / "images.csv").write_text("path\n" + "".join(f"{n}.jpg\n" for n in range(300)))


def digests(rows):
    cells = ([np.asarray(row[name]).tobytes() for name in sorted(row)] for row in rows)
    return [hashlib.md5(pickle.dumps(each)).hexdigest() for each in cells]


def run_rank(url, cache, rank, world_size, state):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    shards = [f"{url}/{shard}.jsonl.gz" for shard in range(12)]
    text = fl.read(shards, cache=cache).shuffle(500).tokenize("bytes").pack(256)
    images = fl.read(f"{url}/images.csv").shuffle()
    images = images.decode_image("path", size=32, crop="random", flip=True)
    mix = fl.sample({"text": text, "images": images}, [3, 1], until="never")
    size = ROWS_A_STEP // world_size
    loader = fl.Loader(mix, size, rank=rank, world_size=world_size, collate=digests, memory="4MB")
    if state is not None:
        loader.load_state_dict(state)
    me = psutil.Process()
    for batch in loader:
        usage = (me.memory_info().rss / 1e6, me.num_threads(), me.num_fds())
        print(json.dumps([batch, loader.state_dict(), usage]), flush=True)


class Job(ExitStack):
    def __init__(self, url, cache, world_size, state, full_disk=False):
        super().__init__()
        self.ranks = []
        for rank in range(world_size):
            arguments = json.dumps([url, cache and str(cache), rank, world_size, state])
            process = subprocess.Popen(
                [sys.executable, __file__, "--rank", arguments],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            if full_disk:  # Its writes fail once a file has 1,000 bytes.
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
            self.ranks.append(self.enter_context(process))
            self.callback(process.kill)

    def step(self):
        """The step's rows, the state after it, and the first rank's use of the machine."""
        shares = []
        for process in self.ranks:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"A rank ended:\n{process.stderr.read()}")
            shares.append(json.loads(line))
        assert all(state == shares[0][1] for _, state, _ in shares), "the ranks' states differ"
        return sorted(row for rows, _, _ in shares for row in rows), *shares[0][1:]

    def interrupt(self):
        for process in self.ranks:
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
            assert errors.endswith("KeyboardInterrupt\n"), errors


def unbroken_run(url, steps):
    with Job(url, None, 1, None) as job:
        run = [job.step() for _ in track(range(steps), "Unbroken run")]
    quarter = steps // 4
    for column, name in enumerate(("MB", "threads", "descriptors")):
        early, late = (
            statistics.median(usage[column] for *_, usage in run[start : start + quarter])
            for start in (quarter, steps - quarter)
        )
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        assert late <= 1.15 * early + 4, f"{name} grew"
    return [rows for rows, *_ in run]


def soak(folder, kills, rng):
    write_data(folder, rng)
    with Server(folder, failing=0.05) as server:
        expected = unbroken_run(server.url, MOST_STEPS * (kills + kills // 10 + 1))
        done, state, killed, stage = 0, None, 0, 0
        while killed < kills:
            stage += 1
            if stage % 10 == 5:
                with Job(server.url, None, 1, state | {"position": state["position"][:-9]}) as job:
                    assert "StateError: The state is damaged" in job.ranks[0].communicate()[1]
            world_size, full_disk = rng.choice(WORLD_SIZES), stage % 7 == 3
            cache = folder / f".cache-{stage if full_disk else 0}"
            with Job(server.url, cache, world_size, state, full_disk) as job:
                steps = [job.step() for _ in range(rng.randint(1, MOST_STEPS))]
                if stage % 11:
                    killed += 1
                else:
                    job.interrupt()
            assert [rows for rows, *_ in steps] == expected[done : done + len(steps)], stage
            saved = rng.randrange(len(steps))
            done, state = done + saved + 1, steps[saved][1]
            print(f"Stage {stage}: {world_size} ranks, now at step {done}", flush=True)
        requests = len(server.requests())
    print(f"Every row matched, through {killed} kills and {requests:,} requests.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        run_rank(*json.loads(options.rank))
    stay_local()
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), options.kills, random.Random(options.seed))
