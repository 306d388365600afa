"""Clips of 2 to 10 s named in a table, to padded batches of 32 at 16 kHz mono.

python benchmarks/audio.py [wav | flac | mp3] [--rows 2048]

Each run is timed from the end of its set-up to its last batch.
"""

import argparse
import os

from harness import DATA, compare, peer
from photographs import read_table, write_table

RATE, BATCH, CLIPS = 16_000, 32, 128
KINDS = {"wav": (44_100, 2), "flac": (48_000, 1), "mp3": (48_000, 1)}
"""The rate and channels of a recording from a CD, of a studio corpus, and of Common Voice."""


def feedline(table):
    import feedline as fl

    clips = fl.read(table).shuffle().decode_audio("path", sample_rate=RATE)
    yield 0
    for batch in fl.Loader(clips, BATCH):
        yield batch["path_length"].sum() / RATE


@peer
def dataloader(table):
    import soundfile
    import soxr
    import torch

    rows = read_table(table)

    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            path, label = rows[index]
            samples, rate = soundfile.read(path, dtype="float32")
            if samples.ndim == 2:  # Far faster than the usual `mean(axis=1)`.
                samples = (samples[:, 0] + samples[:, 1]) / 2
            return torch.from_numpy(soxr.resample(samples, rate, RATE)), label

    def collate(pairs):
        clips, labels = zip(*pairs, strict=True)
        padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
        return padded, torch.tensor([len(clip) for clip in clips]), torch.tensor(labels)

    options = {"shuffle": True, "collate_fn": collate, "num_workers": len(os.sched_getaffinity(0))}
    yield 0
    for _, lengths, _ in torch.utils.data.DataLoader(Clips(), BATCH, **options):
        yield int(lengths.sum()) / RATE


def recordings(kind):
    """Gliding harmonics in bursts, over noise: they compress about as speech does."""
    import numpy as np
    import soundfile

    rate, channels = KINDS[kind]
    (folder := DATA / "clips").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.{kind}" for number in range(CLIPS)]
    for number, path in enumerate(paths):
        if not path.exists():
            rng = np.random.default_rng(number)
            time = np.arange(int(rng.uniform(2, 10) * rate), dtype=np.float32) / rate
            phase = 2 * np.pi * rng.uniform(90, 250) * (time + 0.02 * np.sin(5 * time))
            voice = sum(np.sin(k * phase) / k for k in range(1, 9)) * np.sin(9 * time) ** 2
            samples = 0.2 * voice[:, None] + rng.normal(0, 0.002, (len(time), channels))
            soundfile.write(folder / "partial", samples, rate, format=kind)
            (folder / "partial").rename(path)
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=list(KINDS))
    parser.add_argument("--rows", type=int, default=2048, help="the clips in each run")
    arguments = parser.parse_args()
    contenders = [feedline, dataloader]
    for kind in [arguments.kind] if arguments.kind else KINDS:
        table = write_table("clips.csv", recordings(kind), arguments.rows)
        title = "{}, {:,} Hz, {} channel(s)".format(kind.upper(), *KINDS[kind])
        ours, theirs = compare(title, "seconds of sound", contenders, table).values()
        assert abs(ours.amount - theirs.amount) <= 1


if __name__ == "__main__":
    main()
