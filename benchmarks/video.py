"""H.264 videos of 10 s named in a table, to batches of 4 clips of 224 x 224 frames.

python benchmarks/video.py [train | dense | spread | memory] [--rows 72]

train:  16 frames at 7.5 a second from a random place in 456 x 256, with a random crop and flip.
dense:  the same, but 16 frames in a row, so that fewer frames can be left out.
spread: 8 frames spread over a whole video of 1280 x 720, with a centre crop.
memory: the resident memory of one process over 10,000 tiny clips.

Each run is timed from the end of its set-up to its last batch.
"""

import argparse
import os
import random
from pathlib import Path

from harness import DATA, compare, peer, variant
from photographs import photographs, read_table, write_table

SIZE, BATCH, RATE = 224, 4, 30
JOBS = {
    "train": ("small", 72, {"frames": 16, "fps": 7.5, "clip": "random"}),
    "dense": ("small", 72, {"frames": 16, "fps": 30, "clip": "random"}),
    "spread": ("large", 16, {"frames": 8, "fps": None, "clip": "spread"}),
}
KINDS = {
    "small": (456, 256, 10, {"g": "250", "crf": "20"}),  # 0.6 Mbit/s, and x264's usual keyframes.
    "large": (1280, 720, 10, {"g": "60", "crf": "23"}),
    "tiny": (64, 48, 0.5, {"g": "8"}),
}
"""Width, height, seconds, and the encoder's settings."""


def feedline(table, frames, fps, clip, **options):
    import feedline as fl

    crop = {"crop": "random", "flip": True} if clip == "random" else {"crop": "center"}
    clips = fl.read(table).shuffle()
    clips = clips.decode_video("path", frames=frames, fps=fps, clip=clip, size=SIZE, **crop)
    yield 0
    for batch in fl.Loader(clips, BATCH, seed=random.getrandbits(32), **options):
        assert batch["path"].shape[1:] == (frames, SIZE, SIZE, 3)
        yield len(batch["path"]) * frames


def _times(seconds, frames, fps):
    if fps is None:
        return [(frame + 0.5) * seconds / frames for frame in range(frames)]
    start = random.uniform(0, seconds - frames / fps)
    return [start + frame / fps for frame in range(frames)]


def _dataloader(table, clip, read):
    """`read` gives a path's frames as channels-last `uint8`, which torch resizes fastest."""
    import torch
    from torchvision.transforms import v2

    rows = read_table(table)
    steps = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]

    def transform(video):
        if clip == "random":
            return v2.Compose(steps)(video)
        square = v2.functional.center_crop(video, min(video.shape[-2:]))
        return v2.functional.resize(square, [SIZE, SIZE])

    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            path, label = rows[index]
            return transform(read(path)).permute(0, 2, 3, 1), label

    workers = len(os.sched_getaffinity(0))
    yield 0
    for clips, _ in torch.utils.data.DataLoader(Clips(), BATCH, True, num_workers=workers):
        yield clips.shape[0] * clips.shape[1]


@peer
def dataloader_pyav(table, frames, fps, clip):
    """It seeks wherever a keyframe lies ahead, and converts only the frames that it keeps."""
    import av
    import numpy as np
    import torch

    reformatter = av.video.reformatter.VideoReformatter()

    def read(path):
        with av.open(path) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            index, kept, frame = stream.index_entries, [], None
            for time in _times(float(stream.duration * stream.time_base), frames, fps):
                target = int(time / stream.time_base)
                if frame is None or index[index.search_timestamp(target)].timestamp > frame.pts:
                    container.seek(target, stream=stream)
                    frame = next(decoded := container.decode(stream))
                while frame.pts + frame.duration <= target:
                    frame = next(decoded)
                kept.append(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())
        return torch.from_numpy(np.stack(kept)).permute(0, 3, 1, 2)

    yield from _dataloader(table, clip, read)


@peer
def dataloader_torchcodec(table, frames, fps, clip):
    """In its faster seek mode, which trusts the header."""
    from torchcodec.decoders import VideoDecoder

    def read(path):
        decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
        times = _times(decoder.metadata.duration_seconds, frames, fps)
        return decoder.get_frames_played_at(times).data

    yield from _dataloader(table, clip, read)


def videos(kind, count=4):
    """A camera drifts over one photograph while another crosses it. They have grain and sound."""
    paths = [DATA / f"videos/{kind}-{number}.mp4" for number in range(count)]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(paths):
        if not path.exists():
            _film(path.with_name("partial.mp4"), number, *KINDS[kind]).rename(path)
    return paths


def _film(path, seed, width, height, seconds, settings):
    import av
    import numpy as np
    from PIL import Image

    ground, figure = map(Image.open, random.Random(seed).sample(sorted(photographs().iterdir()), 2))
    ground = np.asarray(ground.resize((2 * width, 2 * height)))
    figure = np.asarray(figure.resize((width // 3, height // 2)))
    grain = np.random.default_rng(seed).integers(0, 12, (height + 97, width, 1), np.uint8)
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", RATE, width=width, height=height)
        video.codec_context.options = {"preset": "veryfast", **settings}
        audio = container.add_stream("aac", 44_100, layout="mono")
        for number in range(int(seconds * RATE)):
            x, y, across = (1 + np.sin(number / np.array([90, 130, 25]) + seed)) / 2
            pixels = ground[int(y * height) :, int(x * width) :][:height, :width].copy()
            place = pixels[height // 4 :, int(across * width / 2) :]
            place[: height // 2, : width // 3] = figure
            pixels = np.minimum(pixels, 240) + grain[number * 31 % 97 :][:height]
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 1470), np.float32), "fltp", "mono")
            sound.rate = 44_100
            container.mux(audio.encode(sound))
        container.mux(video.encode() + audio.encode())
    return path


def memory(rows=10_000):
    import feedline as fl

    clips = fl.read(write_table("videos.csv", videos("tiny"), rows))
    clips = clips.decode_video("path", frames=4, fps=15, clip="random", size=32, crop="random")
    print("\n| clips | resident MB | open files |\n|--:|--:|--:|")
    for step, _ in enumerate(fl.Loader(clips, BATCH), 1):
        if step * BATCH % 1000 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes, files = pages * os.sysconf("SC_PAGESIZE") / 1e6, os.listdir("/proc/self/fd")
            print(f"| {step * BATCH:,} | {megabytes:.0f} | {len(files)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=[*JOBS, "memory"])
    parser.add_argument("--rows", type=int, help="the clips in each run")
    arguments = parser.parse_args()
    for job in [arguments.job] if arguments.job else [*JOBS, "memory"]:
        if job == "memory":
            memory()
            continue
        kind, rows, options = JOBS[job]
        table = write_table("videos.csv", videos(kind), arguments.rows or rows)
        contenders = [feedline, dataloader_pyav, dataloader_torchcodec]
        contenders = [variant(each, each.__name__, **options) for each in contenders]
        compare(job, "frames", contenders, table)


if __name__ == "__main__":
    main()
