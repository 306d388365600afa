"""Clips of 2 to 10 s named in a table, to padded batches of 32 at 16 kHz mono.

python benchmarks/audio.py [wav | flac | mp3 | segments] [--rows 2048]

`segments` takes 3 s at a time from hours of WAV and FLAC at 16 kHz, on disk and in a bucket that
answers after 30 ms. Beside that stand the same rows as files of 3 s.

Each run is timed from the end of its set-up to its last batch.
"""

import argparse
import csv
import os

from harness import DATA, compare, measure, peer, variant
from photographs import read_table, write_table

RATE, BATCH, CLIPS = 16_000, 32, 128
KINDS = {"wav": (44_100, 2), "flac": (48_000, 1), "mp3": (48_000, 1)}
"""The rate and channels of a recording from a CD, of a studio corpus, and of Common Voice."""
HOURS, SEGMENT_SECONDS, LATENCY = 32, 3, 0.03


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


def segments(table, storage_options, column="hour"):
    import feedline as fl

    part = {"offset": "offset", "duration": SEGMENT_SECONDS} if column == "hour" else {}
    options = {"into": "audio", "sample_rate": RATE, "storage_options": storage_options}
    clips = fl.read(table).shuffle().decode_audio(column, **options, **part)
    yield 0
    for batch in fl.Loader(clips, BATCH):
        yield batch["audio_length"].sum() / RATE


@peer
def seeking_dataloader(table, storage_options, workers=None):
    import obstore
    import soundfile
    import torch

    with open(table) as lines:
        rows = list(csv.DictReader(lines))

    class Segments(torch.utils.data.Dataset):
        bucket = None

        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            file, start = rows[index]["hour"], round(float(rows[index]["offset"]) * RATE)
            if storage_options:
                self.bucket = self.bucket or obstore.store.S3Store(
                    "hours", config=storage_options, client_options={"allow_http": True}
                )
                file = obstore.open_reader(self.bucket, file.split("/")[-1], buffer_size=128 << 10)
            samples, _ = soundfile.read(file, SEGMENT_SECONDS * RATE, start, dtype="float32")
            return torch.from_numpy(samples)

    options = {"shuffle": True, "num_workers": workers or len(os.sched_getaffinity(0))}
    yield 0
    for batch in torch.utils.data.DataLoader(Segments(), BATCH, **options):
        yield batch.numel() / RATE


def speech(rng, rate, channels, seconds):
    """Gliding harmonics in bursts, over noise: they compress about as speech does."""
    import numpy as np

    time = np.arange(int(seconds * rate), dtype=np.float32) / rate
    phase = 2 * np.pi * rng.uniform(90, 250) * (time + 0.02 * np.sin(5 * time))
    voice = sum(np.sin(k * phase) / k for k in range(1, 9)) * np.sin(9 * time) ** 2
    return 0.2 * voice[:, None] + rng.normal(0, 0.002, (len(time), channels))


def hours(kind):
    """Names for one hour, in which loud and quiet stretches take turns, and for 3 s of it."""
    import numpy as np
    import soundfile

    (folder := DATA / "hours").mkdir(parents=True, exist_ok=True)
    names = [(f"{number}.{kind}", f"{number}-short.{kind}") for number in range(HOURS)]
    if not (hour := folder / f"hour.{kind}").exists():
        rng = np.random.default_rng(0)
        turns = [speech(rng, RATE, 1, 10) * rng.uniform(0.1, 1.5) for _ in names]
        with soundfile.SoundFile(folder / "partial", "w", RATE, 1, format=kind) as file:
            for turn in rng.integers(len(turns), size=360):
                file.write(turns[turn])
        for (long, short), turn in zip(names, turns, strict=True):
            (folder / long).unlink(missing_ok=True)
            (folder / long).hardlink_to(folder / "partial")
            soundfile.write(folder / short, turn[: SEGMENT_SECONDS * RATE], RATE)
        (folder / "partial").rename(hour)
    return names


def write_segments(root, kind, rows):
    import numpy as np

    names, offsets = hours(kind), np.random.default_rng(0).uniform(0, 3590, rows)
    lines = (
        "{0}/{2},{0}/{3},{1:.2f}\n".format(root, offset, *names[row % HOURS])
        for row, offset in enumerate(offsets)
    )
    (table := DATA / "segments.csv").write_text("hour,short,offset\n" + "".join(lines))
    return table


def compare_segments(kind, rows):
    from servers import Server

    ours = [variant(segments, "feedline"), variant(segments, "feedline, 3 s files", column="short")]
    table = write_segments(DATA / "hours", kind, 4 * rows)
    title = f"3 s of an hour of {kind.upper()}"
    compare(f"{title}, on disk", "seconds of sound", [*ours, seeking_dataloader], table, None)

    contenders = [*ours, variant(seeking_dataloader, "seeking_dataloader, 16 workers", workers=16)]
    table, rows = write_segments("s3://hours", kind, rows // 2), rows // 2
    with Server(DATA, latency=LATENCY) as server:
        options = server.options("s3")
        compare(f"{title}, in a bucket", "seconds of sound", contenders, table, options)
        print("\n| | requests a clip | kB a clip |\n|---|--:|--:|")
        server.set(latency=0)
        for contender in contenders:
            server.requests()
            measure(contender, table, options)
            sizes = [request.size for request in server.requests()]
            figures = f"{len(sizes) / rows:.2f} | {sum(sizes) / rows / 1e3:.0f}"
            print(f"| {contender.__name__} | {figures} |")


def recordings(kind):
    import numpy as np
    import soundfile

    rate, channels = KINDS[kind]
    (folder := DATA / "clips").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.{kind}" for number in range(CLIPS)]
    for number, path in enumerate(paths):
        if not path.exists():
            rng = np.random.default_rng(number)
            samples = speech(rng, rate, channels, rng.uniform(2, 10))
            soundfile.write(folder / "partial", samples, rate, format=kind)
            (folder / "partial").rename(path)
    return paths


def compare_clips(kind, rows):
    table = write_table("clips.csv", recordings(kind), rows)
    title = "{}, {:,} Hz, {} channel(s)".format(kind.upper(), *KINDS[kind])
    ours, theirs = compare(title, "seconds of sound", [feedline, dataloader], table).values()
    assert abs(ours.amount - theirs.amount) <= 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=[*KINDS, "segments"])
    parser.add_argument("--rows", type=int, default=2048, help="the clips in each run")
    arguments = parser.parse_args()
    for job in [arguments.kind] if arguments.kind else [*KINDS, "segments"]:
        if job == "segments":
            compare_segments("wav", arguments.rows)
            compare_segments("flac", arguments.rows)
        else:
            compare_clips(job, arguments.rows)


if __name__ == "__main__":
    main()
