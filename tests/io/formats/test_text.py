"""What holds for all text formats: lines, encodings, compression, and the limits."""

import codecs
import tracemalloc

import pytest
from format_files import COMPRESSORS, ENCODERS, jsonl, outcome, people, read, save
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

NAMES = [{"text": "Zoë Müller"}, {"text": "£5 – café"}]
TEXTS = {
    "txt": "Zoë Müller\n£5 – café\n",
    **{name: ENCODERS[name](NAMES).decode().replace("\r", "") for name in ("jsonl", "csv")},
    "json": '[\n{"text": "Zoë Müller"},\n{"text": "£5 – café"}\n]\n',
}
each_format = pytest.mark.parametrize("extension", TEXTS)


def test_a_row_is_a_line_and_only_a_line_feed_ends_one(tmp_path):
    rows = read(save(tmp_path / "a.txt", " a \r\n\nb\rc\u2028d\x0c\nlast"))
    assert [row["text"] for row in rows] == [" a ", "", "b\rc\u2028d\x0c", "last"]


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings_need_no_option(tmp_path, extension, encoding):
    assert read(save(tmp_path / f"a.{extension}", TEXTS[extension].encode(encoding))) == NAMES


@each_format
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_line_ends_of_any_system_give_the_same_rows(tmp_path, extension, end):
    assert read(save(tmp_path / f"a.{extension}", TEXTS[extension].replace("\n", end))) == NAMES


@each_format
def test_windows_1252_is_read_with_a_warning_until_it_is_named(tmp_path, extension):
    path = save(tmp_path / f"a.{extension}", TEXTS[extension].encode("cp1252"))
    with pytest.warns(fl.FeedlineWarning, match='encoding="cp1252"'):
        assert read(path) == NAMES
    assert read(path, encoding="cp1252") == NAMES


def test_another_encoding_is_never_guessed(tmp_path):
    path = save(tmp_path / "a.txt", "ok\nПривет, мир\n".encode("cp1251"))
    with pytest.raises(fl.DataError, match=r"line 2: not valid UTF-8.*encoding="):
        read(path)
    assert read(path, encoding="cp1251")[1] == {"text": "Привет, мир"}


def test_a_named_encoding_that_does_not_fit_is_an_error_with_the_line(tmp_path):
    with pytest.raises(fl.DataError, match=r"a\.txt, line 3: not valid ascii"):
        read(save(tmp_path / "a.txt", "a\nb\né"), encoding="ascii")


def test_marks_between_joined_json_files_are_passed_over(tmp_path):
    path = save(tmp_path / "a.jsonl", (codecs.BOM_UTF8 + jsonl(NAMES)) * 2)
    assert read(path) == NAMES * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_streams_that_were_joined_mid_line_are_read_whole(tmp_path, suffix):
    data, compress = jsonl(people(40)), COMPRESSORS[suffix]
    path = tmp_path / f"a.jsonl.{suffix}"
    path.write_bytes(compress(data[:777]) + compress(data[777:]))
    assert read(path) == people(40)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kept", [1, 12, -3])
def test_a_stream_that_is_cut_short_is_an_error_even_when_skipping(tmp_path, suffix, kept):
    whole = COMPRESSORS[suffix](jsonl(people(40)))
    path = tmp_path / f"a.jsonl.{suffix}"
    path.write_bytes(whole + whole[:kept])
    with pytest.raises(fl.DataError, match=rf"a\.jsonl\.{suffix}: .* is (cut short|damaged)"):
        read(path, on_error="skip")


@pytest.mark.parametrize("extension", ["txt", "jsonl", "csv", "svm"])
def test_an_endless_record_is_refused_within_bounded_memory(tmp_path, extension):
    path = tmp_path / f"a.{extension}.gz"
    path.write_bytes(COMPRESSORS["gz"](b"1" * 1_000_000) * 2000)
    tracemalloc.start()
    try:
        with pytest.raises(fl.DataError, match=r"line 1: .* max_record_bytes=1,000,000"):
            read(path, max_record_bytes=1_000_000)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_a_record_may_be_exactly_as_long_as_the_limit(tmp_path):
    path = save(tmp_path / "a.txt", "a\n" + "b" * 50 + "\nc\n")
    assert len(outcome(path, max_record_bytes=50)[0]) == 3
    with pytest.raises(fl.DataError, match="line 2: a record is longer"):
        read(path, max_record_bytes=49)


@pytest.mark.parametrize("depth", [129, 1000, 200_000])
def test_nesting_past_the_limit_is_refused(tmp_path, depth):
    path = save(tmp_path / "a.jsonl", '{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
    with pytest.raises(fl.DataError, match=r"line 1: .* deeper than max_depth=128"):
        read(path)


def test_the_limit_on_nesting_is_adjustable_and_ignores_strings(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"a": [[]]}, {"a": "[[[[[", "b": float("nan")}])
    assert len(read(path, max_depth=3)) == 2
    assert len(outcome(path, max_depth=2)[0]) == 1


@pytest.mark.slow
@settings(max_examples=60)
@given(
    lines=st.lists(st.text("aé\r日 ", max_size=30).map(lambda line: line.rstrip("\r")), max_size=8),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    fragment_bytes=st.integers(1, 40),
)
def test_each_line_is_in_exactly_one_fragment(scratch, lines, end, encoding, fragment_bytes):
    path = save(scratch / "a.txt", "".join(line + end for line in lines).encode(encoding))
    found = outcome(path, constants={"text_fragment_bytes": fragment_bytes})
    assert found == ([{"text": line} for line in lines], [])
