"""Which frames make a clip, and that each way of finding them gives the same ones."""

import random
from functools import cache

import numpy as np
import pytest
from video_files import clip_of, every_frame, filmed, remuxed

import feedline as fl
from feedline.media.video import decoder, seeking

THREE_SECONDS = filmed(30)
UNEVEN = [0, 1, 2, 3, 9, 10, 11, 25, 26, 28, 31, 32, 33, 34, 35, 36, 50, 51, 52, 53, 54, 55, 70, 71]


@pytest.mark.parametrize(
    ("arguments", "numbers"),
    [
        ({}, range(30)),
        ({"frames": 3}, [5, 15, 25]),
        ({"frames": 1}, [15]),
        ({"frames": 30}, range(30)),
        ({"fps": 2}, [0, 5, 10, 15, 20, 25]),
        ({"fps": 0.1}, [0]),
        ({"fps": 20, "duration": 0.2}, [0, 0, 1, 1]),
        ({"frames": 3, "fps": 5}, [0, 2, 4]),
        ({"frames": 5, "fps": 5, "clip": "center"}, [10, 12, 14, 16, 18]),
        ({"frames": 4, "clip": "start"}, [0, 1, 2, 3]),
        ({"frames": 4, "clip": "center"}, [13, 14, 15, 16]),
        ({"offset": 2.7}, [27, 28, 29]),
        ({"offset": 1.25, "duration": 0.3}, [13, 14, 15]),
        ({"offset": 1.21, "duration": 0.05}, [12]),
        ({"offset": 1, "duration": 1, "frames": 2}, [12, 17]),
        ({"offset": 1, "duration": 1, "frames": 2, "clip": "center"}, [14, 15]),
        ({"offset": 1.25, "duration": 1, "fps": 2}, [12, 17]),
    ],
    ids=str,
)
def test_the_frames_and_times_are_those_that_the_arguments_name(arguments, numbers):
    frames, times = clip_of(THREE_SECONDS, **arguments)
    assert times == pytest.approx(np.array(numbers) / 10)
    assert frames.dtype == np.uint8
    assert np.array_equal(frames, np.stack(every_frame(THREE_SECONDS))[list(numbers)])


@pytest.mark.parametrize("fps", [None, 10])
def test_a_random_clip_starts_anywhere_that_it_fits(fps):
    clips = fl.source([{"video": filmed(8)}] * 60)
    clips = clips.decode_video("video", frames=4, fps=fps, clip="random", offset=0.1)
    runs = {tuple(np.round(row["video_times"] * 10)) for row in clips.rows()}
    assert runs == {tuple(range(start, start + 4)) for start in range(1, 4 if fps else 5)}


def test_times_rounded_to_milliseconds_repeat_no_frame():
    _, times = clip_of(filmed(30, "matroska", rate=30), fps=30, allow_short=False)
    assert times == pytest.approx(np.arange(30) / 30, abs=0.001)


def test_a_variable_rate_gives_the_frame_that_is_shown_at_each_time():
    data = filmed(stamps=UNEVEN)
    assert clip_of(data, fps=1)[1] == pytest.approx([0, 1, 1.1, 2.8, 3.6, 5, 5.5, 7])
    assert clip_of(data, offset=1.5, duration=0.5)[1] == pytest.approx([1.1])
    clips = fl.source([{"video": data}] * 20).decode_video("video", frames=18, clip="random")
    for row in clips.rows():
        assert str(np.round(row["video_times"] * 10).astype(int).tolist())[1:-1] in str(UNEVEN)


@pytest.mark.parametrize(
    ("arguments", "numbers", "reason"),
    [
        ({"frames": 6}, [0, 0, 1, 1, 2, 2], "3 of 6 frames"),
        ({"frames": 5, "clip": "random"}, [0, 1, 2, 2, 2], "3 of 5 frames"),
        ({"frames": 4, "fps": 5, "clip": "center"}, [0, 2, 2, 2], "2 of 4 frames at fps=5"),
        ({"fps": 5, "duration": 2}, [0, 2], "ends at 2 s, but the video at 0.3 s"),
    ],
    ids=str,
)
def test_a_short_clip_is_counted_and_can_be_refused(arguments, numbers, reason):
    rows = fl.source([{"video": filmed(3)}, {"video": THREE_SECONDS}])
    with fl.Loader(rows.decode_video("video", **arguments), 2, collate=list) as loader:
        ((short, _),) = loader
        assert loader.stats().events == {("decode_video(video)", "short"): 1}
    assert short["video_times"] == pytest.approx(np.array(numbers) / 10)
    assert np.array_equal(short["video"], np.stack(every_frame(filmed(3)))[numbers])
    with pytest.raises(fl.DataError, match=f"allow_short=False.*{reason}"):
        list(rows.decode_video("video", allow_short=False, **arguments).rows())


def test_a_segment_outside_the_video_is_bad():
    with pytest.raises(fl.DataError, match="starts at 3 s, but the video ends at 3 s"):
        clip_of(THREE_SECONDS, offset=3, frames=2)
    with pytest.raises(fl.DataError, match=r"starts at 1e\+30 s, but the video ends at 3 s"):
        clip_of(THREE_SECONDS, offset=1e30, frames=2, fps=1)
    with pytest.raises(fl.DataError, match="ends at 1 s, but the video starts at 2 s"):
        clip_of(filmed(kind="matroska", stamps=range(20, 30), sound=3), duration=1)


def _earlier(packet):
    shift = round(0.5 / packet.time_base)
    packet.pts, packet.dts = packet.pts - shift, packet.dts - shift


def _all_keyframes(packet):
    packet.is_keyframe = True


def _x264(settings):
    return {"x264-params": f"keyint=12:b-adapt=0:scenecut=0:{settings}"}


def _x265(settings):
    """With `cutree`, x265 writes past a buffer if frames are this narrow."""
    return {"x265-params": f"keyint=12:b-adapt=0:cutree=0:log-level=none:pools=none:{settings}"}


def _mpeg4(kind, b_frames):
    return filmed(60, kind, "mpeg4", options={"g": "12", "bf": str(b_frames)})


EVEN = list(range(60))
SEEKABLE = {
    "mp4": (lambda: filmed(60), EVEN),
    "matroska": (lambda: filmed(60, "matroska"), EVEN),
    "open groups": (lambda: filmed(60, options=_x264("open-gop=1")), EVEN),
    "fragments": (lambda: filmed(60, muxer={"movflags": "frag_keyframe+empty_moov"}), EVEN),
    "no index or length": (lambda: filmed(60, "matroska", muxer={"live": "1"}), EVEN),
    "variable rate": (lambda: filmed(stamps=UNEVEN), UNEVEN),
    "variable rate in matroska": (lambda: filmed(kind="matroska", stamps=UNEVEN), UNEVEN),
    "late start": (lambda: filmed(stamps=range(83, 143)), EVEN),
    "later than its sound": (
        lambda: filmed(kind="matroska", stamps=range(5, 40), sound=6),
        range(5, 40),
    ),
    "edit list": (lambda: remuxed(filmed(60), "mp4", _earlier), range(55)),
    "hevc": (lambda: filmed(60, codec="libx265", options=_x265("open-gop=1")), EVEN),
    "vp9": (lambda: filmed(60, "webm", "libvpx-vp9", options={"g": "12", "speed": "8"}), EVEN),
    "avi": (lambda: _mpeg4("avi", 0), EVEN),
    "transport stream": (lambda: filmed(60, "mpegts"), EVEN),
    "only keyframes": (lambda: filmed(60, "mpegts", options={"g": "1"}), EVEN),
    "flv": (lambda: filmed(60, "flv"), EVEN),
}
MISLEADING = {
    "avi with b-frames": (lambda: filmed(60, "avi"), EVEN),
    "no container": (lambda: filmed(60, "h264"), EVEN),
    "joined streams": (lambda: filmed(30, "mpegts") + filmed(30, "mpegts", first=30), EVEN),
    "false keyframes": (lambda: remuxed(_mpeg4("mp4", 0), "mp4", _all_keyframes), EVEN),
    "intra refresh": (lambda: filmed(60, options=_x264("intra-refresh=1")), EVEN),
    "temporal layers": (
        lambda: filmed(60, codec="libx265", options=_x265("temporal-layers=3")),
        EVEN,
    ),
}


@cache
def _video(name):
    make, stamps = (SEEKABLE | MISLEADING)[name]
    return (data := make()), np.stack(every_frame(data)), np.array(stamps) / 10


def _check_against_a_straight_decode(name):
    data, frames, times = _video(name)
    found, found_times = clip_of(data)
    assert found_times == pytest.approx(times)
    assert np.array_equal(found, frames)
    draw = random.Random(name)
    for _ in range(12):
        offset, fps = round(draw.uniform(times[0], times[-1]), 2), draw.choice([0.4, 1, 3, 10, 13])
        found, found_times = clip_of(data, offset=offset, fps=fps, frames=draw.choice([None, 2]))
        wanted = offset + np.arange(len(found)) / fps
        wanted = np.minimum(wanted, wanted[wanted < times[-1] + 0.099][-1])
        numbers = np.searchsorted(times, wanted + 0.001, "right") - 1
        assert found_times == pytest.approx(times[numbers])
        assert np.array_equal(found, frames[numbers])
    for clip in ("center", "random", "spread"):
        found, found_times = clip_of(data, frames=5, clip=clip)
        assert np.array_equal(found, frames[np.searchsorted(times, found_times - 1e-6)])


@pytest.mark.parametrize("name", SEEKABLE)
def test_seeking_gives_what_a_straight_decode_does(name, monkeypatch):
    monkeypatch.delattr(decoder, "SequentialTimeline")  # It would hide a fault behind its slowness.
    _check_against_a_straight_decode(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", MISLEADING)
def test_misleading_packets_give_the_right_frames(name):
    _check_against_a_straight_decode(name)


def test_keyframes_that_are_too_far_apart_to_queue_their_packets(monkeypatch):
    monkeypatch.setattr(seeking, "_MOST_QUEUED", 18)
    monkeypatch.delattr(decoder, "SequentialTimeline")
    data = filmed(90, options=_x264("keyint=1000"))
    frames, _ = clip_of(data, frames=2)
    assert np.array_equal(frames, np.stack(every_frame(data))[[22, 67]])


@pytest.mark.parametrize(
    ("name", "most"), [("mp4", 20), ("transport stream", 20), ("only keyframes", 3)]
)
def test_frames_far_from_the_wanted_ones_are_not_decoded(name, most, monkeypatch):
    decoded, receive = [], seeking._DecodeRun._receive
    monkeypatch.setattr(
        seeking._DecodeRun,
        "_receive",
        lambda run, frames: receive(run, frames) or decoded.extend(frames),
    )
    clip_of(_video(name)[0], frames=3)
    assert 3 <= len(decoded) <= most


@pytest.mark.parametrize("factor", [0, 0.3, 50])
def test_a_wrong_length_or_count_in_a_header_changes_nothing(factor):
    def scaled(data, mark, skip, dtype):
        at = data.index(mark) + len(mark) + skip
        value = (np.frombuffer(data, dtype, 1, at) * factor).astype(dtype).tobytes()
        return data[:at] + value + data[at + len(value) :]

    for data in (
        scaled(filmed(60, "matroska"), b"\x44\x89\x88", 0, ">f8"),
        scaled(scaled(filmed(60), b"mdhd", 16, ">u4"), b"mvhd", 16, ">u4"),
        scaled(scaled(_mpeg4("avi", 0), b"strh", 36, "<u4"), b"avih", 20, "<u4"),
    ):
        assert clip_of(data, frames=3)[1] == pytest.approx([1, 3, 5])
