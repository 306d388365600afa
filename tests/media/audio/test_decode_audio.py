import io
import struct

import numpy as np
import pytest
import soundfile
import soxr
from contract import check_contract
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import flat, muxed, recorded, tone

import feedline as fl

KINDS = ["WAV", "FLAC", "OGG", "MP3", "M4A"]
STEREO = np.stack([tone(440), tone(1000)])


def clips(*files, **options):
    return fl.source([{"x": file} for file in files]).decode_audio("x", **options)


def one(file, **options):
    return next(clips(file, **options).rows(workers=0))["x"]


def strength(samples, hertz, rate):
    """The amplitude of one frequency."""
    wave = np.exp(2j * np.pi * hertz * np.arange(len(samples)) / rate)
    return 2 * abs(samples @ wave) / len(samples)


@pytest.mark.parametrize("kind", KINDS)
def test_stereo_keeps_a_tone_in_each_channel_when_it_is_resampled(kind):
    clip = one(recorded(STEREO, kind=kind), sample_rate=16000, mono=False)
    assert (clip.dtype, clip.shape) == (np.float32, (2, 8000))
    strengths = [[strength(channel, hertz, 16000) for hertz in (440, 1000)] for channel in clip]
    assert np.allclose(strengths, [[0.5, 0], [0, 0.5]], atol=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_mono_is_the_mean_of_the_channels(kind):
    clip = one(recorded(STEREO, kind=kind), sample_rate=16000)
    assert clip.shape == (8000,)
    assert np.allclose([strength(clip, hertz, 16000) for hertz in (440, 1000)], 0.25, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [("WAV", each) for each in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
    + [("WAVEX", "PCM_16"), ("FLAC", "PCM_16"), ("FLAC", "PCM_24"), ("AIFF", "PCM_16")],
)
def test_samples_equal_soundfiles(kind, subtype):
    file = recorded(STEREO, kind=kind, subtype=subtype)
    theirs, _ = soundfile.read(io.BytesIO(file), dtype="float32")
    assert np.array_equal(one(file, mono=False), theirs.T)


def test_a_long_clip_is_resampled_without_seams():
    long = tone(440, seconds=14)
    ours = one(recorded(long, subtype="FLOAT"), sample_rate=16000)
    assert np.allclose(ours, soxr.resample(long, 44100, 16000), atol=1e-6)


@pytest.mark.parametrize("kind", ["FLAC", "MP3", "OGG"])
def test_a_clip_that_is_decoded_in_many_runs_equals_soundfiles(kind, monkeypatch):
    monkeypatch.setattr("feedline.media.audio.readers.RUN_SAMPLES", 3001)
    monkeypatch.setattr("feedline.media.audio.flac.WHOLE_SAMPLES", 0)
    file = recorded(STEREO, kind=kind)
    theirs, _ = soundfile.read(io.BytesIO(file), dtype="float32")
    assert np.allclose(one(file, mono=False), theirs.T, atol=1e-6)


def test_a_flac_file_with_a_flipped_bit_is_bad():
    file = bytearray(recorded(tone(440), kind="FLAC"))
    file[len(file) // 2] ^= 1
    with pytest.raises(fl.DataError, match=r"cut short|damaged"):
        one(file)


def test_resampling_removes_what_the_new_rate_cannot_hold():
    assert np.abs(one(recorded(tone(12000)), sample_rate=16000)[500:-500]).max() < 1e-3


def test_a_clip_does_not_depend_on_the_one_before_it():
    files = [recorded(tone(hertz, 0.1 + hertz / 9999)) for hertz in (440, 999, 440)]
    first, _, again = (row["x"] for row in clips(*files, sample_rate=8000).rows(workers=0))
    assert np.array_equal(first, again)


def test_clips_that_keep_their_own_rate_say_what_it_is():
    files = [recorded(tone(440, rate=rate), rate) for rate in (8000, 22050)]
    assert [row["x_sample_rate"] for row in clips(*files).rows()] == [8000, 22050]


def test_batches_are_padded_and_have_lengths():
    files = [recorded(STEREO[:, :length]) for length in (300, 500)]
    for mono, shape in ((True, (2, 500)), (False, (2, 2, 500))):
        (batch,) = fl.Loader(clips(*files, sample_rate=44100, mono=mono), 2)
        assert (batch["x"].shape, batch["x"].dtype) == (shape, np.float32)
        assert batch["x_length"].tolist() == [300, 500]
        assert np.array_equal(batch["x"][0, ..., :300], one(files[0], mono=mono))
        assert not batch["x"][0, ..., 300:].any()


@pytest.mark.parametrize("kind", KINDS)
def test_max_duration_keeps_the_start_and_counts_what_it_cut(kind):
    files = [recorded(tone(440, seconds), kind=kind) for seconds in (0.2, 0.3, 1)]
    loader = fl.Loader(clips(*files, sample_rate=16000, max_duration=0.3), 3)
    (batch,) = loader
    assert batch["x_length"].tolist() == [3200, 4800, 4800]
    assert np.allclose(batch["x"][2, :4000], one(files[2], sample_rate=16000)[:4000], atol=1e-3)
    assert loader.stats().total("truncated") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_clip_over_the_limit_is_refused_unless_only_its_start_is_wanted(kind):
    file = recorded(tone(440, 1), kind=kind)
    with pytest.raises(
        fl.DataError, match=r"lasts at least 1\.0 s, more than max_file_duration=0\.5"
    ):
        one(file, max_file_duration=0.5)
    assert len(one(file, max_file_duration=0.5, max_duration=0.5)) == 22050


def test_the_default_limit_stops_a_small_file_from_filling_the_memory():
    with pytest.raises(fl.DataError, match="max_file_duration=3600"):
        one(recorded(np.zeros(100_000), rate=1), sample_rate=48000)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_bad(kind):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 88200).astype("f4")
    file = recorded(noise, kind=kind)
    with pytest.raises(fl.DataError, match=r"cut short|damaged"):
        one(file[: len(file) * 2 // 3])


def test_a_wav_that_was_written_to_a_pipe_is_read_to_its_end():
    file = bytearray(recorded(tone(440)))
    struct.pack_into("<I", file, 4, 0xFFFFFFFF)
    struct.pack_into("<I", file, file.index(b"data") + 4, 0xFFFFFFFF)
    assert len(one(file)) == 22050


def test_an_mp3_that_does_not_state_its_length_is_read_to_its_end():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 22050)
    for samples in (np.append(noise, np.zeros(66150)), np.append(np.zeros(66150), noise)):
        file = recorded(samples, kind="MP3")
        after_the_count = file.index(b"\xff\xfb", 200)
        assert abs(len(one(file[after_the_count:])) - 88200) < 3000


@pytest.mark.parametrize("file", [b"", b"<html>Not found</html>", flat(1), recorded(np.zeros(0))])
def test_what_holds_no_sound_is_bad(file):
    with pytest.raises(fl.DataError, match=r"not audio|no samples"):
        one(file)


def test_a_playlist_is_not_followed(server):
    (server.folder / "a.mp3").write_bytes(recorded(tone(440), kind="MP3"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/a.mp3\n#EXT-X-ENDLIST\n"
    with pytest.raises(fl.DataError, match="not audio"):
        one(playlist.encode())
    assert not server.requests()


SHORT = {kind: recorded(tone(440, 0.1), kind=kind) for kind in KINDS}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No row is left")
@settings(max_examples=150)
@given(st.sampled_from(KINDS), st.floats(0, 1), st.binary(max_size=6))
def test_any_damage_gives_a_clip_or_a_bad_row(kind, where, junk):
    at = int(where**3 * len(SHORT[kind]))
    damaged = SHORT[kind][:at] + junk + SHORT[kind][at + len(junk) :]
    pipeline = clips(damaged, sample_rate=8000, max_file_duration=5, on_error="skip")
    assert [row["x"].ndim for row in pipeline.rows(workers=0)] in ([], [1])


@pytest.mark.parametrize(
    "options", [{"sample_rate": 0}, {"max_duration": 0}, {"max_file_duration": "1h"}, {"size": 3}]
)
def test_arguments_are_checked_when_the_pipeline_is_built(options):
    with pytest.raises(fl.ArgumentError, match=next(iter(options))):
        clips("a.wav", **options)


def test_the_contract_holds_for_audio():
    files = [recorded(tone(99 * n, n / 500), kind=KINDS[n % 2]) for n in range(1, 12)]
    check_contract(clips(*files, sample_rate=8000).shuffle())


def test_the_public_samples_equal_soundfiles(samples):
    paths = [*(samples / "audio-ogg").glob("*.hq.ogg"), *(samples / "speech-fsdd").glob("*.wav")]
    for path, row in zip(paths, clips(*paths, sample_rate=16000).rows(), strict=True):
        theirs, rate = soundfile.read(path, dtype="float32", always_2d=True)
        assert np.allclose(row["x"], soxr.resample(theirs.mean(1), rate, 16000), atol=1e-5), path


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("ogg", "libopus"),
        ("webm", "libopus"),
        ("adts", "aac"),
        ("mpegts", "mp2"),
        ("avi", "ac3"),
        ("tta", "tta"),
        ("wav", "mp3"),
    ],
)
def test_rarer_audio_formats_decode(container, codec):
    (row,) = clips(muxed(tone(440, rate=48000), 48000, container, codec), sample_rate=8000).rows()
    assert np.abs(np.fft.rfft(row["x"], 8000)).argmax() == pytest.approx(440, abs=2)
