"""Tiny videos made with PyAV, and a plain decode to compare with."""

import io
from fractions import Fraction

import av
import numpy as np

import feedline as fl

# With its assembly code, x264 now and then encodes the same frames differently.
B_FRAMES = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:asm=0"}


def scene(number, width=48, height=32):
    """Smooth, different in every frame, and unlike any turn or mirror image of itself."""
    down, across = np.mgrid[:height, :width] / np.array([height, width])[:, None, None]
    wave = 0.5 + 0.4 * np.sin(4 * across + 2 * down + number / 3)
    return (np.dstack([across, down, wave]) * 255).astype(np.uint8)


def filmed(
    frames=30,
    kind="mp4",
    codec="libx264",
    *,
    size=(48, 32),
    rate=10,
    stamps=None,
    options=None,
    muxer=None,
    pix_fmt="yuv420p",
    tags=None,
    turn=None,
    sound=0,
    draw=scene,
    first=0,
):
    """`stamps` are in frames at `rate`. `tags` are set on the encoder. `sound` is in seconds."""
    file, tags = io.BytesIO(), tags or {}
    with av.open(file, "w", kind, container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate, width=size[0], height=size[1], pix_fmt=pix_fmt)
        stream.codec_context.options = options or (B_FRAMES if codec == "libx264" else {})
        stream.codec_context.thread_count = 1
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        if sound:
            _add_sound(container, sound)
        colours = {"dst_color_range": tags.get("color_range")}
        colours["dst_colorspace"] = {1: "ITU709", 9: "BT2020"}.get(tags.get("colorspace"))
        for number, stamp in enumerate(range(frames) if stamps is None else stamps, first):
            frame = av.VideoFrame.from_ndarray(draw(number, *size))
            frame = frame.reformat(format=pix_fmt, threads=1, **colours)
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def _add_sound(container, seconds):
    stream = container.add_stream("flac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, seconds * 8000), np.int16), "s16", "mono")
    frame.rate, frame.pts = 8000, 0
    container.mux(stream.encode(frame) + stream.encode())


def sound_only(cover):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        if cover:
            picture = container.add_stream("png", 1, width=48, height=32, pix_fmt="rgb24")
            picture.disposition = av.stream.Disposition.attached_pic
        _add_sound(container, 1)
        if cover:
            container.mux(picture.encode(av.VideoFrame.from_ndarray(scene(0))) + picture.encode())
    return file.getvalue()


def remuxed(data, kind, change, muxer=None):
    """The same packets in another container, after `change(packet)`."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as old, av.open(file, "w", kind, container_options=muxer) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                change(packet)
                packet.stream = stream
                new.mux(packet)
    return file.getvalue()


def every_frame(data):
    """By a straight decode, with no seek and nothing left out."""
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)]


def clip_of(data, **arguments):
    """The frames and their times, as feedline gives them."""
    (row,) = fl.source([{"video": data}]).decode_video("video", **arguments).rows(workers=0)
    return row["video"], row["video_times"]


def distance(one, other):
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, float) - other).mean()
