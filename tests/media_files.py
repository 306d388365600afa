"""Images and sounds made for tests."""

import io

import av
import numpy as np
import soundfile
from PIL import Image


def picture(width=96, height=64, seed=0):
    """Smooth colour with some grain: it survives JPEG, and no two places are alike."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC), np.int16)
    grain = rng.integers(-6, 7, (height, width, 1), np.int16)
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def flat(level, kind="PNG", size=(8, 8)):
    """An image that tells its number by its colour."""
    return encoded(Image.new("RGB", size, (level,) * 3), kind)


def tone(hertz, seconds=0.5, rate=44100):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype("f4")


def recorded(samples, rate=44100, kind="WAV", subtype=None):
    """`samples` are mono, or channels first."""
    buffer = io.BytesIO()
    if kind != "M4A":
        soundfile.write(buffer, samples.T, rate, subtype, format=kind)
        return buffer.getvalue()
    samples = np.ascontiguousarray(np.atleast_2d(samples))
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(buffer, "w", format="ipod") as container:
        stream = container.add_stream("aac", rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def write_table(folder, count, first=0):
    """A CSV file of `n`, an image whose colour is `n`, and a clip of `n + 1` samples."""
    (folder / "media").mkdir(parents=True, exist_ok=True)
    lines = ["n,image,clip"]
    for n in range(first, first + count):
        (folder / f"media/{n - first} #.png").write_bytes(flat(n))
        (folder / f"media/{n - first}.wav").write_bytes(recorded(np.zeros(n + 1), 8000))
        lines.append(f"{n},media/{n - first} #.png,media/{n - first}.wav")
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


def levels(pipeline):
    return [int(row["image"][0, 0, 0]) for row in pipeline.rows()]
