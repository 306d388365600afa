"""`offset`, `duration` and `crop`: which samples they give, and what those cost."""

import json
import struct
from functools import cache

import numpy as np
import pandas as pd
import pytest
import soundfile
from contract import check_contract
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import babble, muxed, recorded

import feedline as fl

RATE, SECONDS = 16000, 12
SEGMENTS = {"offset": "offset", "duration": "duration"}
VOICE = babble(SECONDS)
STEREO = np.stack([VOICE, babble(SECONDS, seed=1)])


def without_length(flac):
    """As it is written to a pipe."""
    return flac[:12] + bytes(6) + flac[18:21] + bytes([flac[21] & 240]) + bytes(20) + flac[42:]


def with_seek_table(flac):
    first = flac.index(b"\xff\xf8", 42)
    tenth = flac.index(flac[first : first + 4] + b"\x0a", first)
    points = [(0, 0, 4096), (10 * 4096, tenth - first, 4096), (2**64 - 1, 0, 0)]
    table = b"".join(struct.pack(">QQH", *point) for point in points)
    return flac[:42] + b"\3" + len(table).to_bytes(3) + table + flac[42:]


def with_a_bang(samples):
    """Its largest block is many times its usual one."""
    bang = np.random.default_rng(0).uniform(-1, 1, 9000)
    return recorded(np.concatenate([bang, samples / 200]), RATE, "FLAC")


FILES = {
    "wav": lambda: recorded(STEREO, RATE),
    "wav, 24 bits": lambda: recorded(STEREO, RATE, "WAVEX", "PCM_24"),
    "wav, mu-law": lambda: recorded(STEREO, RATE, "WAV", "ULAW"),
    "wav, adpcm": lambda: recorded(STEREO, RATE, "WAV", "IMA_ADPCM"),
    "wav, gsm": lambda: recorded(VOICE, 8000, "WAV", "GSM610"),
    "aiff": lambda: recorded(STEREO, RATE, "AIFF"),
    "sphere": lambda: recorded(STEREO, RATE, "NIST"),
    "flac": lambda: recorded(STEREO, RATE, "FLAC"),
    "flac, 24 bits": lambda: recorded(STEREO, 11025, "FLAC", "PCM_24"),
    "flac, by ffmpeg": lambda: muxed(STEREO, RATE, "flac", "flac"),
    "flac, piped": lambda: without_length(file("flac")),
    "flac, seek table": lambda: with_seek_table(file("flac")),
    "flac, tagged": lambda: b"ID3\4\0\0\0\0\0\5hello" + file("flac") + b"TAG" + bytes(125),
    "flac, joined": lambda: file("flac") + recorded(STEREO[::-1], RATE, "FLAC"),
    "flac, joined, one bang": lambda: b"".join(map(with_a_bang, STEREO)),
    "mp3": lambda: recorded(STEREO, RATE, "MP3"),
    "mp3, 44 kHz": lambda: muxed(VOICE, 44100, "mp3", "mp3", 64_000),
    "mp3, 8 kbit/s": lambda: muxed(STEREO, 24000, "mp3", "mp3", 8000),
    "mp3, no header": lambda: muxed(VOICE, RATE, "mp3", "mp3", write_xing="0"),
    "mp3, joined": lambda: file("mp3, no header") * 2,
    "vorbis": lambda: recorded(STEREO, RATE, "OGG"),
    "vorbis, joined": lambda: file("vorbis") * 2,
    "opus": lambda: muxed(VOICE, RATE, "ogg", "libopus", 12_000),
    "webm": lambda: muxed(VOICE, 48000, "webm", "libopus"),
    "m4a": lambda: muxed(VOICE, RATE, "ipod", "aac", 24_000),
    "alac": lambda: muxed(STEREO, RATE, "ipod", "alac"),
    "aac": lambda: muxed(VOICE, RATE, "adts", "aac"),
}


@cache
def file(kind):
    return FILES[kind]()


def decoded(rows, **options):
    return list(fl.source(rows).decode_audio("x", **options).rows(workers=0))


def one(content, **options):
    return decoded([{"x": content}], **options)[0]["x"]


def events(rows, **options):
    loader = fl.Loader(fl.source(rows).decode_audio("x", **options), len(rows), workers=0)
    lengths = [length for batch in loader for length in batch["x_length"].tolist()]
    return lengths, {event: count for (_, event), count in loader.stats().events.items()}


def ramp(seconds):
    """Each sample tells its number."""
    return recorded(np.arange(round(seconds * 1000), dtype=np.int16), 1000)


def numbers(clip):
    return (clip * 2**15).astype(int).tolist()


@pytest.fixture(autouse=True)
def files_of_seconds_are_long(monkeypatch):
    monkeypatch.setattr("feedline.io.stores.fetch._WHOLE_FROM_DISK", 1000)


@pytest.mark.parametrize("sample_rate", [None, pytest.param(22050, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", FILES)
def test_a_segment_is_that_slice_of_the_whole(kind, sample_rate, tmp_path, capfd):
    (path := tmp_path / "sound").write_bytes(file(kind))
    options = {"sample_rate": sample_rate, "mono": False}
    (row,) = decoded([{"x": path}], **options)
    whole, rate = row["x"], sample_rate or row["x_sample_rate"]
    end = whole.shape[1] / rate
    segments = [(0, 0.5), (0.003, 0.4), (end * 0.41, 0.7), (end * 0.8, None), (end - 0.3, 0.5)]
    rows = [{"x": path, "offset": a, "duration": b} for a, b in segments]
    rows.append({"x": file(kind), "offset": end * 0.66, "duration": 0.25})
    for row in decoded(rows, **SEGMENTS, **options):
        expected = whole[:, round(row["offset"] * rate) :][
            :, : round((row["duration"] or 99) * rate)
        ]
        assert (row["x"].shape, row["x"].dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(row["x"], expected, atol=1e-6, rtol=0)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("source", "target"), [(44100, 16000), (48000, 8000), (8000, 44101)])
def test_a_resampled_segment_has_no_edges(source, target):
    content = recorded(np.random.default_rng(0).uniform(-0.5, 0.5, 4 * source), source)
    segment = one(content, sample_rate=target, offset=2.3456, duration=1)
    whole = one(content, sample_rate=target)
    assert np.abs(segment - whole[round(2.3456 * target) :][:target]).max() < 1e-5


def test_a_long_flac_segment_is_decoded_in_runs(monkeypatch):
    monkeypatch.setattr("feedline.media.audio.flac.RUN_SAMPLES", 10_000)
    assert np.array_equal(one(file("flac"), offset=5), one(file("flac"))[5 * RATE :])


@pytest.mark.parametrize("kind", ["opus", "m4a", "aac", "webm", "vorbis"])
def test_without_exact_a_seek_gives_the_same_sound(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.media.audio.readers._WORTH_A_SEARCH", 0)
    monkeypatch.setattr("feedline.media.audio.decoder._FAR_SECONDS", 7)
    content = muxed(babble(12, 48000), 48000, "webm", "libopus") if kind == "webm" else file(kind)
    (path := tmp_path / "sound").write_bytes(content)
    options = {"offset": 10.5, "duration": 1, "sample_rate": 8000}
    rough, whole = one(path, exact=False, **options), one(path, sample_rate=8000)
    errors = [np.std(rough - whole[84_000 + lag :][:8000]) for lag in range(-8, 9)]
    assert min(errors if kind == "webm" else errors[8:9]) < 0.15 * np.std(rough)
    if kind != "vorbis":
        with pytest.warns(fl.FeedlineWarning, match="pass exact=False"):
            one(path, **options)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "mp3, joined", "m4a", "webm"])
@pytest.mark.parametrize("segment", [{}, {"offset": 1, "duration": 2}])
@pytest.mark.parametrize("held", [0, 1 << 21])
def test_a_crop_lies_where_it_would_in_a_wav_of_the_same_samples(kind, segment, held, monkeypatch):
    monkeypatch.setattr("feedline.media.audio.decoder.WHOLE_SAMPLES", held)
    (row,) = decoded([{"x": file(kind)}])
    wav = recorded(row["x"], row["x_sample_rate"], subtype="FLOAT")
    ours, theirs = (one(x, crop=0.5, sample_rate=8000, **segment) for x in (file(kind), wav))
    assert ours.shape == (4000,)
    assert np.allclose(ours, theirs, atol=1e-6)


def test_crops_cover_their_segment_evenly_and_change_with_seed_and_epoch():
    rows = fl.source([{"x": ramp(1)}] * 300)
    crops = rows.decode_audio("x", offset=0.1, duration=0.012, crop=0.01)

    def starts(loader):
        (batch,) = loader
        assert (np.diff(numbers(batch["x"])) == 1).all()
        return numbers(batch["x"][:, 0])

    first = starts(loader := fl.Loader(crops, 300))
    assert set(first) == {100, 101, 102}
    assert min(map(first.count, set(first))) > 75
    assert first == starts(fl.Loader(crops, 300))
    assert first != starts(loader)
    assert first != starts(fl.Loader(crops, 300, seed=1))


def test_a_clip_shorter_than_its_crop_stays_whole_and_is_counted():
    rows = [{"x": ramp(seconds), "crop": 0.5} for seconds in (0.2, 0.5, 0.9)]
    assert events(rows, crop="crop") == ([200, 500, 500], {"shorter than crop": 1})


def test_max_duration_cuts_a_segment():
    rows = [{"x": ramp(2), "duration": seconds} for seconds in (0.3, 1)]
    options = {"offset": 1, "duration": "duration", "max_duration": 0.3}
    assert events(rows, **options) == ([300, 300], {"truncated": 1})
    assert numbers(decoded(rows, **options)[1]["x"]) == list(range(1000, 1300))


def test_max_file_duration_limits_the_clip_and_not_the_file():
    options = {"offset": 5, "max_file_duration": 1, "sample_rate": 8000}
    assert len(one(file("flac"), duration=1, **options)) == 8000
    with pytest.raises(fl.DataError, match="max_file_duration=1"):
        one(file("flac"), duration=2, **options)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "vorbis", "m4a", "aac"])
def test_a_segment_may_pass_the_end_only_by_rounding(kind):
    lengths, counted = events([{"x": file(kind)}], offset=11, duration=1.4)
    assert (lengths, counted) == ([len(one(file(kind))) - 11 * RATE], {"shorter than duration": 1})
    for crop in (None, 0.1):
        with pytest.raises(fl.DataError, match=r"segment ends at 13 s, but the file at 12"):
            one(file(kind), offset=11, duration=2, crop=crop)
        for offset in (12.2, 1e30):
            with pytest.raises(
                fl.DataError, match=r"segment starts at .*, but the file ends at 12"
            ):
                one(file(kind), offset=offset, crop=crop)


def test_an_empty_cell_means_the_start_or_the_rest_and_is_counted():
    cells = [(None, 0.2), (float("nan"), None), (0.75, float("nan")), (0, 1)]
    rows = [{"x": ramp(1), "offset": a, "duration": b} for a, b in cells]
    counts = {"without offset": 2, "without duration": 2}
    assert events(rows, **SEGMENTS) == ([200, 1000, 250, 1000], counts)


@pytest.mark.parametrize("name", ["offset", "duration", "crop"])
@pytest.mark.parametrize("value", [-1, float("inf"), "0:30", True, [1]])
def test_what_is_no_number_of_seconds_is_a_bad_row(name, value):
    rows = [{"x": ramp(1), "s": value}, {"x": ramp(1), "s": 0.5}]
    with pytest.raises(fl.DataError, match=f"its {name}, in 's', must be a number of seconds"):
        decoded(rows, **{name: "s"})
    assert [len(row["x"]) for row in decoded(rows, on_error="skip", **{name: "s"})] == [500]


@pytest.mark.parametrize(
    "options",
    [{"offset": -1}, {"duration": 0}, {"crop": float("nan")}, {"crop": True}, {"exact": 0}],
)
def test_arguments_are_checked_when_the_pipeline_is_built(options):
    with pytest.raises(fl.ArgumentError, match=f"{next(iter(options))} must be"):
        fl.source([{"x": "a.wav"}]).decode_audio("x", **options)


def test_a_misspelt_column_is_not_taken_for_empty_cells():
    rows = [{"x": ramp(1), "start_time": 0.5}]
    with pytest.raises(fl.FeedlineError, match="start_tim"):
        decoded(rows, offset="start_tim")
    with pytest.warns(fl.FeedlineWarning, match="Did you mean 'start_time'"):
        fl.source(pd.DataFrame(rows)).decode_audio("x", offset="offset")


@pytest.mark.parametrize("with_offset", [(), (1, 2), (0, 1, 2)])
def test_a_nemo_manifest_works_as_it_is(tmp_path, with_offset):
    (tmp_path / "wavs").mkdir()
    (tmp_path / "wavs/a.wav").write_bytes(ramp(2.996))
    rows = [{"audio_filepath": "wavs/a.wav", "duration": d, "text": "é"} for d in (3.0, 1, 0.25)]
    for n in with_offset:
        rows[n]["offset"] = [0, 1, 2.5][n]
    (tmp_path / "train.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    clips = fl.read(tmp_path / "train.json").decode_audio("audio_filepath", into="x", **SEGMENTS)
    for row, clip in zip(rows, clips.select("x").rows(), strict=True):
        start = round(1000 * row.get("offset", 0))
        assert numbers(clip["x"]) == list(range(2996))[start:][: round(1000 * row["duration"])]


def test_the_contract_holds_for_segments_and_crops(tmp_path):
    (tmp_path / "a.flac").write_bytes(file("flac"))
    rows = [
        {"x": "a.flac", "duration": 0.01 * n} | ({"offset": n} if n % 3 else {}) for n in range(14)
    ]
    (tmp_path / "a.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"crop": 0.05, "sample_rate": 8000, "on_error": "mask"}
    check_contract(fl.read(tmp_path / "a.json").decode_audio("x", **SEGMENTS, **options).shuffle())


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "vorbis"])
def test_a_segment_in_the_lost_end_of_a_file_is_bad(kind):
    with pytest.raises(fl.DataError, match=r"cut short|damaged"):
        one(file(kind)[: len(file(kind)) // 2], offset=9, duration=1)


@pytest.mark.filterwarnings("ignore:No row is left")
@settings(max_examples=60)
@given(st.floats(0, 1), st.binary(min_size=1, max_size=6))
def test_damage_to_a_flac_file_never_moves_a_segment(where, junk):
    at = 42 + int(where * (len(file("flac")) - 50))
    damaged = file("flac")[:at] + junk + file("flac")[at + len(junk) :]
    options = {"offset": min(11, 12 * where), "duration": 1}
    for row in decoded([{"x": damaged}], on_error="skip", **options):
        assert np.array_equal(row["x"], one(file("flac"), **options))


@pytest.mark.parametrize("hole", [9000, 100_000])
def test_a_hole_in_a_flac_file_spoils_only_the_segments_that_it_touches(hole, tmp_path):
    """What one row's search finds is kept for the next, and must not decide that one's fate."""
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, 40 * RATE, np.int16)
    flac = recorded(samples, RATE, "FLAC")  # Noise takes two bytes a sample.
    (path := tmp_path / "a.flac").write_bytes(flac[:640_000] + bytes(hole) + flac[640_000 + hole :])
    after = 20.3 + hole / 2 / RATE
    for offset in [after, 35, after + 1, 19, 3, after + 2, after]:
        clip = one(path, offset=offset, duration=0.5)
        assert numbers(clip) == samples[round(offset * RATE) :][: RATE // 2].tolist()
    with pytest.raises(fl.DataError, match="damaged FLAC"):
        one(path, offset=19.9, duration=0.5)


@pytest.mark.parametrize("kind", ["opus", "aac", "mp3, no header"])
def test_a_brief_segment_does_not_keep_all_that_was_decoded(kind):
    clip = one(file(kind), offset=0.5, duration=0.1)
    assert (clip if clip.base is None else clip.base).nbytes <= 2 * clip.nbytes


@pytest.fixture(scope="module")
def hours(running_server):
    """An hour in each format, with stretches of silence, and its samples."""
    (folder := running_server.folder / "hours").mkdir()
    minute = (babble(60, 8000) * 2**15).astype(np.int16)
    samples = np.concatenate([minute // (1 + n % 7) * (n % 13 != 5) for n in range(60)])
    for kind in ("wav", "flac", "aiff"):
        soundfile.write(folder / f"hour.{kind}", samples, 8000)
    yield samples
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "requests", "ratio"), [("wav", 1, 1), ("aiff", 1, 1.01), ("flac", 5, 2.5)]
)
def test_seconds_of_an_hour_in_a_bucket_take_few_requests_and_bytes(
    server, hours, kind, requests, ratio
):
    offsets = np.random.default_rng(0).integers(0, 3590, 32).tolist()
    rows = fl.source([{"x": f"s3://hours/hour.{kind}", "offset": each} for each in offsets])
    options = {"storage_options": server.options("s3"), "max_file_bytes": 1_000_000}
    loader = fl.Loader(
        rows.decode_audio("x", offset="offset", duration=3, **options), 32, workers=0
    )
    list(loader)  # The file's head is now known.
    server.requests()
    server.set(latency=0.02)
    (batch,) = loader
    assert numbers(batch["x"]) == [hours[8000 * each :][:24000].tolist() for each in offsets]
    made = server.requests()
    assert len(made) <= 32 * requests
    assert sum(request.size for request in made) <= 32 * ratio * 48_000
    assert max(request.waiting for request in made) > 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wav", "flac", "aiff"])
def test_a_crop_of_an_hour_on_disk_reads_little(server, hours, kind):
    rows = [{"x": server.folder / f"hours/hour.{kind}"}] * 8
    assert events(rows, crop=3, max_file_bytes=200_000) == ([24_000] * 8, {})


@pytest.mark.parametrize("kind", ["wav", "flac", "aiff"])
def test_no_policy_hides_a_range_that_the_server_withholds(server, hours, kind):
    server.inject("hour", status=403, skip=1, times=99)
    options = {"storage_options": server.options("s3"), "on_error": "skip"}
    with pytest.raises(fl.DataError, match="access is denied"):
        one(f"s3://hours/hour.{kind}", offset=1000, duration=3, **options)
