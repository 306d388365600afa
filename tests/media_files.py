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


def babble(seconds, rate=16000, seed=0):
    """Bursts of a gliding tone and of noise, with pauses: no two places are alike."""
    time = np.arange(round(seconds * rate)) / rate
    voice = np.sin(2 * np.pi * (200 * time + 3 * np.sin(5 * time))) * np.sin(3 * time + seed) ** 2
    noise = np.random.default_rng(seed).normal(0, 0.02, len(time)) * (np.sin(time) > -0.5)
    return (0.3 * voice + noise).astype("f4")


def recorded(samples, rate=44100, kind="WAV", subtype=None):
    """`samples` are mono, or channels first."""
    if kind == "M4A":
        return muxed(samples, rate, "ipod", "aac")
    soundfile.write(buffer := io.BytesIO(), samples.T, rate, subtype, format=kind)
    return buffer.getvalue()


def muxed(samples, rate, container, codec, bit_rate=0, **options):
    """As FFmpeg writes them. `options` are the container's."""
    samples = np.ascontiguousarray(np.atleast_2d(samples))
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(buffer := io.BytesIO(), "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        stream.codec_context.bit_rate = bit_rate or stream.codec_context.bit_rate or 0
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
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
