import gc
import io
import random
import tarfile

import av
import numpy as np
import pytest
from contract import check_batches, check_contract
from PIL import Image
from video_files import clip_of, distance, every_frame, filmed, scene, sound_only

import feedline as fl

VIDEO = filmed(30)
FINE = {"qp": "1"}


def _as_images(frames, **arguments):
    """What `decode_image` makes of each frame as the first row, where it draws the same crop."""
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    sources = (fl.source([{"image": file.getvalue()}]) for file in files)
    return [next(each.decode_image("image", **arguments).rows())["image"] for each in sources]


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": 16},
        {"size": (20, 30), "interpolation": "bicubic"},
        {"size": 16, "crop": "center"},
        {"size": 24, "crop": "center", "crop_fraction": 0.8},
        {"size": 16, "crop": "center", "channels_first": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv420p10le"])
def test_frames_are_cropped_and_resized_as_images_are(arguments, pix_fmt):
    data = filmed(2, pix_fmt=pix_fmt, options=FINE)
    expected = _as_images([scene(0), scene(1)], **arguments)
    assert distance(clip_of(data, **arguments)[0], expected) < 2.5


def test_all_frames_of_a_clip_get_one_crop_and_flip():
    rows = fl.source([{"video": filmed(4, size=(96, 64), options=FINE)}] * 24)
    rows = rows.decode_video("video", size=16, crop="random", flip=True).rows()
    # Red tells a pixel's column in the video, and green its line.
    places = [row["video"][..., :2].astype(int) for row in rows]
    assert all(distance(frame, clip[0]) < 1.5 for clip in places for frame in clip)
    assert len({clip[0].tobytes() for clip in places}) == 24
    assert {bool(clip[0, 0, 0, 0] > clip[0, 0, -1, 0]) for clip in places} == {True, False}


def test_a_flip_is_the_mirror_image():
    frames, _ = clip_of(VIDEO, frames=2)
    rows = fl.source([{"video": VIDEO}] * 12).decode_video("video", frames=2, flip=True)
    assert {row["video"].tobytes() for row in rows.rows()} == {
        frames.tobytes(),
        frames[:, :, ::-1].tobytes(),
    }


def test_a_resize_is_antialiased():
    def stripes(_, width, height):
        return np.broadcast_to(
            np.uint8([[0], [255]])[np.arange(width) % 2], (height, width, 3)
        ).copy()

    frames, _ = clip_of(filmed(1, size=(112, 112), draw=stripes, options=FINE), size=16)
    assert np.abs(frames[:, :, 1:-1].astype(int) - 128).max() < 6


def test_the_fields_of_an_interlaced_frame_are_resized_together():
    def lines(_, width, height):
        return np.tile(np.uint8([0, 255]).reshape(2, 1, 1), (height // 2, width, 3))

    data = filmed(1, size=(112, 112), draw=lines, options=FINE | {"x264-params": "tff=1"})
    assert np.abs(clip_of(data, size=16)[0][:, 1:-1].astype(int) - 128).max() < 6


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_stand_upright_before_they_are_cropped(degrees, mirrored):
    data = filmed(1, turn=(degrees, mirrored), options=FINE)
    expected = np.rot90(scene(0), degrees // 90)[:, :: -1 if mirrored else 1]
    assert distance(clip_of(data)[0][0], expected) < 4
    crop = {"size": (8, 16), "crop": "center"}
    assert distance(clip_of(data, **crop)[0], _as_images([expected], **crop)) < 2.5


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize("colorspace", [1, 6, 9])
def test_colours_follow_the_stated_range_and_matrix(colorspace, color_range, pix_fmt):
    def green(_, width, height):
        return np.full((height, width, 3), (30, 220, 60), np.uint8)

    tags = {"colorspace": colorspace, "color_range": color_range}
    for codec, kind in (("libx264", "mp4"), ("ffv1", "matroska")):
        data = filmed(1, kind, codec, draw=green, tags=tags, pix_fmt=pix_fmt)
        for crop in ({}, {"size": 8, "crop": "center"}, {"size": (8, 7), "crop": "center"}):
            frames, _ = clip_of(data, **crop)
            assert np.abs(frames.astype(int) - (30, 220, 60)).max() <= 4


def test_odd_sizes_are_kept():
    data = filmed(2, "matroska", "ffv1", size=(47, 33))
    assert distance(clip_of(data)[0], [scene(0, 47, 33), scene(1, 47, 33)]) < 3
    clips = fl.source([{"video": data}] * 20).decode_video("video", size=9, crop="random")
    assert {row["video"].shape for row in clips.rows()} == {(2, 9, 9, 3)}


def test_pixels_that_are_not_square_are_made_so():
    data = filmed(1, size=(32, 32), tags={"sample_aspect_ratio": 2}, options=FINE)
    assert distance(clip_of(data)[0][0], scene(0, 64, 32)) < 3
    crop = {"size": 16, "crop": "center"}
    assert distance(clip_of(data, **crop)[0], _as_images([scene(0, 64, 32)], **crop)) < 3


def test_a_size_that_changes_is_stretched_to_that_of_the_first_frame():
    data = filmed(10, "mpegts") + filmed(
        kind="mpegts", stamps=range(10, 20), size=(96, 64), first=10
    )
    expected = [scene(5), scene(15)]
    assert distance(clip_of(data, frames=2)[0], expected) < 6
    crop = {"size": 16, "crop": "center"}
    assert distance(clip_of(data, frames=2, **crop)[0], _as_images(expected, **crop)) < 6
    with pytest.raises(fl.DataError, match="96 x 64 pixels, more than max_pixels=2,000"):
        clip_of(data, max_pixels=2000)


def _index_first(tmp_path):
    new = av.open(tmp_path / "a.mp4", "w", container_options={"movflags": "faststart"})
    with av.open(io.BytesIO(VIDEO)) as old, new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in filter(lambda each: each.size, old.demux()):
            packet.stream = stream
            new.mux(packet)
    return (tmp_path / "a.mp4").read_bytes()


def test_a_truncated_file_is_bad_wherever_the_clip_lies(tmp_path):
    for data in (_index_first(tmp_path), filmed(30, "matroska"), filmed(300, "avi", "mpeg4")):
        with pytest.raises(fl.DataError, match="cut short: it has"):
            clip_of(data[: len(data) * 9 // 10], frames=1, clip="start")


@pytest.mark.parametrize("intact", [0, 12], ids=["refused by the decoder", "concealed by it"])
def test_damage_spoils_only_the_clips_that_are_made_from_it(intact):
    data = filmed(36, size=(96, 64))
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux())[13]
        middle, end = packet.pos + intact, packet.pos + packet.size
    damaged = data[:middle] + bytes(end - middle) + data[end:]
    for offset in (1.3, 1.6, 2.2):
        with pytest.raises(fl.DataError, match="damaged video near"):
            clip_of(damaged, offset=offset, duration=0.1)
    for offset in (0, 2.6):
        clips = (clip_of(each, offset=offset, duration=0.5)[0] for each in (data, damaged))
        assert np.array_equal(*clips)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mp4", "matroska", "mpegts", "avi"])
def test_any_damage_is_a_bad_row_at_worst(kind):
    data, draw, rows = filmed(20, kind), random.Random(kind), []
    for _ in range(60):
        changed = bytearray(data[: draw.choice([None, None, draw.randrange(len(data))])] or b"\0")
        for _ in range(draw.choice([1, 8])):
            changed[draw.randrange(len(changed))] = draw.randrange(256)
        rows.append({"video": bytes(changed)})
    clips = fl.source(rows).decode_video("video", frames=3, size=8, crop="random", on_error="skip")
    assert {row["video"].shape for row in clips.rows()} == {(3, 8, 8, 3)}


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        (lambda: b"", {}, "empty|not a video"),
        (lambda: b"<html>Not found</html>", {}, "not a video in a known format .*<html>"),
        (lambda: VIDEO[:-400], {}, "damaged|cut short"),
        (lambda: sound_only(cover=False), {}, "holds no video"),
        (lambda: sound_only(cover=True), {}, "only a cover picture"),
        (lambda: filmed(1, turn=(45,)), {}, "turned by 45 degrees"),
        (lambda: filmed(1, tags={"colorspace": 8}), {}, "cannot convert its colors .*matrix 8"),
        (lambda: VIDEO, {"max_pixels": 1535}, "48 x 32 pixels, more than max_pixels=1,535"),
        (lambda: filmed(1, size=(640, 480)), {"max_pixels": 100}, "max_pixels=100"),
        (lambda: VIDEO, {"max_frames": 29}, "more frames than max_frames=29"),
        (lambda: VIDEO, {"fps": 1e9}, "more frames than max_frames=10,000"),
        (lambda: VIDEO, {"max_clip_bytes": 100_000}, "30 frames of 48 x 32 take 138,240 bytes"),
    ],
)
def test_a_bad_file_says_what_is_wrong(make, arguments, reason):
    with pytest.raises(fl.DataError, match=reason):
        clip_of(make(), **arguments)


def test_a_clip_at_the_limits_is_good():
    frames, _ = clip_of(VIDEO, max_pixels=48 * 32, max_frames=30, max_clip_bytes=138_240)
    assert len(frames) == 30


def test_a_playlist_opens_no_other_file(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, server.folder):
        (folder / "part.ts").write_bytes(filmed(10, "mpegts"))
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
    for name, text in {
        "local.m3u8": hls(tmp_path / "part.ts"),
        "remote.m3u8": hls(f"{server.url}/part.ts"),
        "script.mp4": "ffconcat version 1.0\nfile part.ts\n",
    }.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(fl.DataError, match="not a video in a known format"):
            clip_of(name)
    assert server.requests() == []


@pytest.fixture(scope="module", params=["mp4", "matroska", "avi"])
def long_video(request):
    def noise(number, width, height):
        return np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)

    options = {"g": "10", "qmin": "1", "qmax": "1"}
    return filmed(1200, request.param, "mpeg4", size=(128, 96), draw=noise, options=options)


@pytest.mark.slow
def test_a_long_remote_file_is_read_by_ranges(long_video, server):
    (server.folder / "long").write_bytes(long_video)
    assert len(long_video) > 14_000_000
    for arguments in ({"offset": 70, "duration": 1}, {"frames": 2, "fps": 5, "clip": "random"}):
        frames, _ = clip_of(f"{server.url}/long", max_file_bytes=5_000_000, **arguments)
        assert np.array_equal(frames, clip_of(long_video, **arguments)[0])
        requests = server.requests()
        assert sum(each.size for each in requests) < len(long_video) / 3
        assert len(requests) < 10


def test_a_server_that_fails_in_the_middle_is_no_bad_file(long_video, server):
    (server.folder / "long").write_bytes(long_video)
    server.inject("long", skip=2, times=100, status=403)
    with pytest.raises(fl.FeedlineError, match=r"403|refuse|denied"):
        clip_of(f"{server.url}/long", frames=4, on_error="skip")


@pytest.fixture
def table(tmp_path):
    (tmp_path / "a.mp4").write_bytes(VIDEO)
    (tmp_path / "b.mkv").write_bytes(
        filmed(kind="matroska", stamps=[0, 1, 5, 6, 7, 20], size=(32, 48))
    )
    (tmp_path / "c.avi").write_bytes(filmed(4, "avi"))
    (tmp_path / "d.mp4").write_bytes(VIDEO[:500])
    lines = ["a.mp4,0,1", "b.mkv,0.5,", "d.mp4,0,1", "a.mp4,,0.5", "c.avi,0,9", "a.mp4,-1,1"]
    lines += ["a.mp4,2.5,0.2", "missing.mp4,0,1", "b.mkv,0,1"]
    (tmp_path / "clips.csv").write_text("\n".join(["video,start,length", *lines]))
    return fl.read(tmp_path / "clips.csv")


def test_columns_give_each_row_its_segment(table):
    segments = {"offset": "start", "duration": "length", "on_error": "skip"}
    rows = list(table.decode_video("video", into="clip", fps=2, **segments).rows())
    assert [row["video"][0] for row in rows] == list("abacab")
    times = [[0, 0.5], [0.5, 0.7, 0.7, 2], [0], [0], [2.5], [0, 0.5]]
    assert [row["clip_times"].tolist() for row in rows] == times


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["skip", "mask"])
def test_the_contract_holds(table, on_error):
    arguments = {"offset": "start", "duration": "length", "on_error": on_error}
    arguments |= {"frames": 3, "clip": "random", "size": 8, "crop": "random", "flip": True}
    clips = table.shuffle().decode_video("video", **arguments)
    check_contract(clips, processes=on_error == "mask", resumes=3)
    check_batches(clips, 3)


def test_a_rank_decodes_only_its_own_rows(server):
    for number in range(8):
        (server.folder / f"{number}.mp4").write_bytes(VIDEO)
    rows = fl.source([{"video": f"{server.url}/{number}.mp4"} for number in range(8)])
    clips = rows.decode_video("video", frames=2).shuffle()
    assert len(list(fl.Loader(clips, 2, rank=1, world_size=4))) == 1
    assert len(server.requests()) == 2


def test_clips_of_different_lengths_are_padded():
    clips = fl.source([{"video": VIDEO}, {"video": filmed(10)}]).decode_video("video", fps=2)
    (batch,) = fl.Loader(clips, 2, pad={"video": fl.Pad(axis=0), "video_times": -1})
    assert batch["video"].shape == (2, 6, 32, 48, 3)
    assert batch["video_length"].tolist() == [6, 2]
    assert batch["video_times"][1].tolist() == [0, 0.5, -1, -1, -1, -1]


def test_normalised_frames_are_floats():
    frames, _ = clip_of(VIDEO, frames=2, size=8, normalize=(0.5, 0.5))
    assert frames.dtype == np.float32
    assert np.allclose(frames, clip_of(VIDEO, frames=2, size=8)[0] / 127.5 - 1, atol=1e-6)


def test_videos_in_tar_shards_and_in_a_folder_for_each_class(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for name in ("run", "walk"):
            (path := tmp_path / "train" / name / f"{name}.mp4").parent.mkdir(parents=True)
            path.write_bytes(VIDEO)
            shard.add(path, path.name)
    first = every_frame(VIDEO)[:1]
    rows = list(fl.read(tmp_path / "shard.tar").decode_video("mp4", duration=0.1).rows())
    assert np.array_equal([row["mp4"] for row in rows], [first, first])
    rows = list(fl.read(tmp_path / "train").decode_video("path", duration=0.1).rows())
    assert np.array_equal([row["path"] for row in rows], [first, first])
    assert [row["label"] for row in rows] == [0, 1]


def test_nothing_of_ffmpeg_waits_for_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        for data in (VIDEO, filmed(90, "avi"), filmed(2, turn=(90,)), VIDEO[:-400]):
            clips = fl.source([{"video": data}, {"video": VIDEO}])
            gc.collect()
            list(
                clips.decode_video(
                    "video", duration=0.2, size=8, crop="random", on_error="skip"
                ).rows()
            )
            kinds = av.VideoFrame | av.Packet | av.CodecContext
            assert not [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames": 0}, "frames must be an integer of at least 1"),
        ({"frames": 20_000}, "more than max_frames=10,000"),
        ({"fps": 0}, "fps must be a number above 0"),
        ({"fps": float("nan")}, "fps must be a number above 0"),
        ({"frames": 2, "clip": "middle"}, "clip must be"),
        ({"clip": "random", "duration": 2}, "needs a number of frames"),
        ({"frames": 2, "fps": 2, "clip": "spread"}, "Leave one of them out"),
        ({"offset": -1}, "offset must be"),
        ({"duration": "seconds"}, "seconds"),
        ({"crop": "random"}, "needs a size"),
        ({"interpolation": "area"}, "interpolation must be"),
        ({"allow_short": "no"}, "allow_short must be"),
        ({"frames": 9000, "size": 1000}, "max_clip_bytes"),
        ({"max_frame": 3}, "Did you mean 'max_frames'"),
    ],
    ids=str,
)
def test_arguments_are_checked_when_the_pipeline_is_built(table, arguments, message):
    with pytest.raises(fl.ArgumentError, match=message):
        table.decode_video("video", **arguments)
