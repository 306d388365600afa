"""Files that FFmpeg reads whole, though their headers say otherwise."""

import io
import struct
from contextlib import suppress

import av
import numpy as np
import pytest
from media_files import babble, muxed, recorded

import feedline as fl

RATE = 16000
FIRST, SECOND = babble(2), babble(1.5, seed=1)
ID3V1 = b"TAG" + bytes(125)
WRITERS = {
    "vorbis": lambda samples, rate=RATE: recorded(samples, rate, "OGG"),
    "opus": lambda samples, rate=RATE: muxed(samples, rate, "ogg", "libopus"),
    "mp3": lambda samples, rate=RATE: recorded(samples, rate, "MP3"),
    "mp3 with tags": lambda samples, rate=RATE: muxed(samples, rate, "mp3", "mp3") + ID3V1,
    "flac": lambda samples, rate=RATE: recorded(samples, rate, "FLAC"),
    "aac": lambda samples, rate=RATE: muxed(samples, rate, "adts", "aac", write_id3v2="1"),
}


def one(file, **options):
    return next(fl.source([{"x": file}]).decode_audio("x", **options).rows(workers=0))["x"]


def as_ffmpeg_has_it(file):
    """Its command goes on after a packet that fails."""
    floats, runs = av.AudioResampler("flt"), []
    with av.open(io.BytesIO(file)) as container:
        for packet in container.demux(audio=0):
            with suppress(av.InvalidDataError):
                runs += [run for frame in packet.decode() for run in floats.resample(frame)]
    return np.concatenate([run.to_ndarray()[0] for run in runs])


def stating(wav, size):
    at = wav.index(b"data") + 4
    return wav[:4] + struct.pack("<I", 36) + wav[8:at] + struct.pack("<I", size) + wav[at + 4 :]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "flac"])
@pytest.mark.parametrize("second", [FIRST, SECOND, SECOND[:3000]], ids=["same", "other", "brief"])
def test_joined_files_give_what_ffmpeg_gives(kind, second):
    file = WRITERS[kind](FIRST) + WRITERS[kind](second)
    assert len(one(file, sample_rate=RATE)) >= len(FIRST) + len(second)
    assert np.array_equal(one(file), as_ffmpeg_has_it(file))


@pytest.mark.parametrize("second", [FIRST, SECOND[:3000]], ids=["same", "brief"])
def test_joined_flac_files_give_the_samples_of_each(second):
    files = [WRITERS["flac"](samples) for samples in (FIRST, second)]
    assert np.array_equal(one(b"".join(files)), np.concatenate([one(file) for file in files]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_a_joined_file_keeps_the_rate_and_channels_of_its_first_part(kind):
    high = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(48000, dtype="f4") / 48000)
    file = WRITERS[kind](FIRST) + WRITERS[kind](np.stack([high, high]), 48000)
    (clip,) = one(file, sample_rate=RATE, mono=False)
    assert len(clip) == pytest.approx(3 * RATE, abs=3000)
    spectrum = np.abs(np.fft.rfft(clip[-12000:-4000])) / 4000
    assert (2 * spectrum.argmax(), spectrum.max()) == (1000, pytest.approx(0.5, abs=0.05))


def test_a_picture_between_two_mp3_files_is_no_damage():
    picture = np.random.default_rng(0).bytes(1 << 14)
    file = WRITERS["mp3"](FIRST) + b"ID3\3\0\0\0\1\0\0" + picture + WRITERS["mp3"](SECOND)
    assert len(one(file)) == pytest.approx(3.5 * RATE, abs=0.4 * RATE)


@pytest.mark.parametrize(
    "tail", [ID3V1, bytes(5000), np.random.default_rng(0).bytes(50_000)], ids=len
)
def test_what_follows_one_mp3_file_is_not_taken_for_another(tail):
    file = WRITERS["mp3"](FIRST)
    assert np.array_equal(one(file + tail), one(file))


@pytest.mark.parametrize("fault", ["flipped bit", "lost page"])
@pytest.mark.parametrize("copies", [1, 2])
def test_damage_to_an_ogg_file_is_not_passed_over(fault, copies):
    file = WRITERS["vorbis"](babble(6)) * copies
    page = file.index(b"OggS", 9000)
    if fault == "lost page":
        file = file[:page] + file[file.index(b"OggS", page + 1) :]
    else:
        file = file[: page + 999] + bytes([file[page + 999] ^ 1]) + file[page + 1000 :]
    with pytest.raises(fl.DataError, match=r"damaged: .*Ogg page"):
        one(file)


def retimed(ogg, moved):
    """The same packets, each later by `moved(number)`."""
    source = av.open(io.BytesIO(ogg))
    with source, av.open(file := io.BytesIO(), "w", format="ogg") as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for number, packet in enumerate(each for each in source.demux() if each.size):
            packet.stream = stream
            packet.pts = packet.dts = packet.pts + moved(number)
            output.mux(packet)
    return file.getvalue()


def test_an_opus_file_with_uneven_times_is_read_whole():
    file = retimed(WRITERS["opus"](babble(4)), lambda number: -300 * (number > 70))
    assert len(one(file, sample_rate=RATE)) == pytest.approx(4 * RATE, abs=320)


def test_a_flac_file_that_kept_the_header_of_a_longer_one_is_read():
    whole = WRITERS["flac"](FIRST)
    first = whole.index(b"\xff\xf8", 42)
    excerpt = whole[:first] + whole[whole.index(whole[first : first + 4] + b"\2", first) :]
    assert np.array_equal(one(excerpt), one(whole)[2 * 4096 :])


@pytest.mark.slow
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "PCM_U8", "ALAW"])
@pytest.mark.parametrize("stated", [0, 0x7FFF_FFFF, 0xFFFF_FFFF, "the whole file"])
def test_a_wav_whose_size_was_never_filled_in_is_read_to_its_end(subtype, stated):
    wav = recorded(FIRST, RATE, subtype=subtype)
    file = stating(wav, len(wav) if isinstance(stated, str) else stated)
    assert np.array_equal(one(file), one(wav))
    assert np.array_equal(one(file, offset=1), one(wav)[RATE:])


def test_the_tags_of_an_empty_wav_are_not_samples():
    with pytest.raises(fl.DataError, match="no samples"):
        one(recorded(FIRST[:0], RATE) + b"LIST\4\0\0\0INFO")


@pytest.mark.parametrize(
    "moved",
    [lambda n: -4096, lambda n: 4096, lambda n: 4096 * (n > 90), lambda n: n % 16],
    ids=["cut", "late", "gap", "rounded"],
)
def test_a_vorbis_segment_is_that_slice_whatever_times_its_pages_state(moved):
    file = retimed(WRITERS["vorbis"](babble(8)), moved)
    segment, whole = one(file, offset=5, duration=1), one(file)
    assert np.allclose(segment, whole[5 * RATE : 6 * RATE], atol=1e-5)


@pytest.mark.parametrize("kind", ["AIFF", "RF64", "W64", "AU", "webm"])
def test_a_file_that_is_smaller_than_its_header_states_is_bad(kind):
    file = muxed(FIRST, RATE, kind, "libopus") if kind == "webm" else recorded(FIRST, RATE, kind)
    assert len(one(file, sample_rate=RATE)) == pytest.approx(len(FIRST), abs=320)
    with pytest.raises(fl.DataError, match="cut short: it has"):
        one(cut := file[: len(file) * 3 // 4])
    assert np.array_equal(one(cut, max_duration=0.5), one(file, max_duration=0.5))
