"""Damage that the decoders themselves pass over."""

import re
import struct

import numpy as np
import pytest
from media_files import babble, recorded

import feedline as fl

RATE = 16000


def one(file, **options):
    return next(fl.source([{"x": file}]).decode_audio("x", **options).rows(workers=0))["x"]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.fixture(scope="module", params=["VORBIS", "OPUS"])
def ogg(request):
    return recorded(babble(14), RATE, "OGG", request.param)


def pages_of(ogg):
    """Where those start that hold sound."""
    return [page.start() for page in re.finditer(b"OggS", ogg)][2:]


@pytest.mark.parametrize("page", [0, -1])
@pytest.mark.parametrize("byte", [0, 6, 100], ids=["mark", "time", "sound"])
def test_damage_to_the_first_or_last_ogg_page_is_noticed(ogg, page, byte):
    with pytest.raises(fl.DataError, match=r"damaged: .*Ogg page"):
        one(flipped(ogg, pages_of(ogg)[page] + byte))


def test_an_ogg_file_that_ends_in_zeros_is_bad(ogg):
    with pytest.raises(fl.DataError, match=r"damaged: .*Ogg page"):
        one(ogg[: pages_of(ogg)[3]].ljust(len(ogg), b"\0"))


def test_a_tag_may_follow_the_last_ogg_page(ogg):
    assert np.array_equal(one(ogg + b"TAG" + bytes(125)), one(ogg))


def test_an_ogg_segment_is_right_or_bad_whichever_page_is_damaged(ogg):
    segment, bad = {"offset": 7, "duration": 0.5, "exact": False}, []
    for number, page in enumerate(pages_of(ogg)):
        source = fl.source([{"x": flipped(ogg, page + 100)}, {"x": ogg}])
        rows = list(source.decode_audio("x", on_error="skip", **segment).rows(workers=0))
        assert np.array_equal(rows[0]["x"], rows[-1]["x"])
        bad += [number] * (len(rows) == 1)
    assert 0 < len(bad) < len(pages_of(ogg)) - 1


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize("stated", [1000, 4096])
def test_a_flac_file_that_counts_too_few_samples_is_read_whole(subtype, stated):
    file = recorded(babble(1), RATE, "FLAC", subtype)
    assert np.array_equal(one(file[:22] + stated.to_bytes(4) + file[26:]), one(file))


def test_a_flac_file_whose_header_and_blocks_differ_in_rate_is_bad():
    with pytest.raises(fl.DataError, match="states 16,016 Hz, but its sound has 16,000"):
        one(flipped(recorded(babble(1), RATE, "FLAC"), 19))


def test_a_rate_of_one_hertz_is_not_resampled():
    file = recorded(babble(0.1), RATE)
    file = file[:24] + struct.pack("<I", 1) + file[28:]
    assert len(one(file)) == 1600
    with pytest.raises(fl.DataError, match="damaged: its sample rate is 1"):
        one(file, sample_rate=RATE)
