"""Entering a file midway: every record comes once, and costs little more than its bytes."""

import gzip
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, repeat

import pytest
from format_files import delimited, jsonl, people, save, tar
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.data.block import by_name
from feedline.data.column import cells
from feedline.io.formats import FORMATS
from feedline.io.formats.base import Fragment, Options
from feedline.io.formats.cursor import PerFile
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.io.stores.local import LocalStore
from feedline.io.stores.remote import RemoteStore


def lines_of(line, head=""):
    return lambda words: head + "".join(f"{line(word)}\n" if word else "\n" for word in words)


def rows_of(words):
    return [{"a": word, "b": f"{word}\n"} for word in words]


LAYOUTS = {
    "text": ("text", True, lines_of(str)),
    "jsonl": ("json", True, lines_of(lambda word: "{" if word == "bad" else f'{{"a": "{word}"}}')),
    "array": ("json", True, lambda words: json.dumps(rows_of(words), indent=1) + "\n"),
    "indented": ("json", True, lambda ws: "\n".join(json.dumps(r, indent=1) for r in rows_of(ws))),
    "csv": ("csv", False, lines_of(lambda w: "x" if w == "bad" else f'{w},"p,q"', "aa,bb\nx,y\n")),
    "multiline": ("csv", True, lines_of(lambda word: f'{word},"p\nq"', "aa,bb\nx,y\n")),
    "libsvm": ("libsvm", True, lines_of(lambda w: w if w == "bad" else f"1 {len(w)}:2 # {w}")),
}
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "unfinished": lambda text: text.rstrip("\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}
WORDS = st.lists(st.sampled_from(["", "a", "bad", "café", "w" * 30, "w" * 20_000]), max_size=12)


def local(path, content):
    return File(LocalStore(StorageContext()), str(save(path, content)), path.name, len(content))


def remote(server, name, content):
    save(server.folder / name, content)
    client, path = (context := StorageContext()).locate(f"{server.url}/{name}")
    return RemoteStore(client, context).file(client.describe(path))


def reader_of(kind, file, multiline=True):
    reader = FORMATS[kind].make(Options(multiline=multiline))
    reader.learn([file], [file], None)
    return reader


def records(reader, fragments, size=1 << 20):
    """The offset of each, with its cells or what is wrong with it."""
    found = []
    for fragment in fragments:
        for chunk in reader.chunks(fragment, repeat(size), None):
            data, offsets, bad = chunk()
            columns = map(cells, (data if isinstance(data, dict) else by_name(data)).values())
            found += sorted([*zip(offsets.tolist(), *columns, strict=True), *bad])
    return found


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25)
@given(WORDS, st.sampled_from(list(SAVED)), st.sampled_from([3, 50, 1 << 20]), st.data())
def test_fragments_with_any_edges_give_each_record_once(scratch, layout, words, saved, size, data):
    kind, multiline, write = LAYOUTS[layout]
    file = local(scratch / "a", SAVED[saved](write(words)))
    reader = reader_of(kind, file, multiline)
    whole = records(reader, [Fragment(file)])
    offsets = [record[0] for record in whole]
    size = max(size, file.size // 50)

    near = sorted({max(1, at + by) for at in (0, *offsets, file.size) for by in range(-2, 4)})
    edge = st.sampled_from(near) | st.integers(1, file.size + 1)
    edges = [0, *sorted(data.draw(st.sets(edge, max_size=8))), None]
    slack = data.draw(st.sampled_from([None, 0, 1, 40]))
    fragments = [Fragment(file, start, stop, slack=slack) for start, stop in pairwise(edges)]
    assert records(reader, fragments, size) == whole

    for fragment in fragments:
        if own := records(reader, [fragment]):
            resumed = fragment._replace(resume=own[len(own) // 2][0])
            assert records(reader, [resumed], size) == own[len(own) // 2 :]

    known = [0, *(at for at in offsets if data.draw(st.booleans())), None]
    ranges = [Fragment.between(file, first, stop) for first, stop in pairwise(known)]
    assert records(reader, ranges, size) == whole


@pytest.mark.parametrize("saved", [bytes, gzip.compress])
def test_a_shard_is_read_between_any_two_samples(tmp_path, saved):
    names = [f"{'long' * 40 * (n % 2)}{n}.{end}" for n in range(5) for end in ("txt", "bin")]
    file = local(tmp_path / "a.tar", saved(tar((name, name.encode() * 9) for name in names)))
    reader = reader_of("webdataset", file)
    whole = records(reader, [Fragment(file)])
    edges = [*(record[0] for record in whole), None]
    for first in range(5):
        for stop in range(first + 1, 6):
            fragment = Fragment.between(file, edges[first], edges[stop])
            assert records(reader, [fragment]) == whole[first:stop]


def test_rows_keep_their_queries_between_known_records(tmp_path):
    save(tmp_path / "a.svm.query", "2\n3\n")
    file = local(tmp_path / "a.svm", b"1 1:1\n" * 5)
    reader = reader_of("libsvm", file)
    ranges = [Fragment.between(file, *edges) for edges in pairwise([0, 6, 18, None])]
    assert records(reader, ranges) == records(reader, [Fragment(file)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("text", jsonl(people(9000))),
        ("json", jsonl(people(9000))),
        ("csv", b"a,b\n" + b"123456789,abcdefghijklmnopqrstuvwxyz\n" * 12_000),
        ("libsvm", b"1 1:0.5 20:0.25 300:0.125 4000:0.0625\n" * 12_000),
    ],
    ids=["text", "json", "csv", "libsvm"],
)
def test_a_fragment_takes_one_request_and_a_file_one_more(server, kind, content):
    file, step = remote(server, "lines", content), 32 << 10
    reader = pickle.loads(pickle.dumps(reader_of(kind, file, multiline=False)))
    fragments = [Fragment(file, at, at + step, slack=200) for at in range(0, file.size, step)]
    server.requests()
    server.set(latency=0.01)
    with ThreadPoolExecutor(8) as pool:
        found = sum(pool.map(lambda each: len(records(reader, [each])), fragments))
    requests = server.requests()
    assert found == content.count(b"\n") - (kind == "csv")
    assert len(requests) == len(fragments) + 1
    assert sum(each.size for each in requests) <= file.size + (64 << 10) + 201 * len(fragments)


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("json", jsonl(people(300))),
        ("json", json.dumps(people(300)).encode()),
        ("csv", delimited(people(300))),
        ("webdataset", tar((f"{n}.txt", b"x") for n in range(300))),
    ],
    ids=["lines", "array", "csv", "tar"],
)
def test_between_known_records_only_their_bytes_are_fetched(server, kind, content):
    file = remote(server, "known", content)
    reader = reader_of(kind, file)
    edges = [record[0] for record in records(reader, [Fragment(file)])][10::50]
    records(reader, [Fragment.between(file, 0, edges[0])])
    server.requests()
    assert len(records(reader, [Fragment.between(file, *two) for two in pairwise(edges)])) == 250
    assert [(r.start, r.start + r.size) for r in server.requests()] == list(pairwise(edges))


def test_a_long_record_is_fetched_by_its_own_fragment_in_growing_requests(server):
    file = remote(server, "long", b"a\n" * 50_000 + b"b" * 200_000 + b"\n" + b"c\n" * 1_000_000)
    reader = reader_of("text", file)
    assert reader.can_split(file)
    server.requests()
    assert records(reader, [Fragment(file, 120_000, 150_000, slack=10)]) == []
    assert [each.size for each in server.requests()] == [30_011]
    assert records(reader, [Fragment(file, 99_999, 120_000)]) == [(100_000, "b" * 200_000)]
    sizes = [each.size for each in server.requests()]
    assert len(sizes) <= 5
    assert sum(sizes) < 400_000


@pytest.mark.slow
def test_a_file_that_is_written_anew_between_runs_has_its_head_read_again(tmp_path):
    path = save(tmp_path / "a.csv", "a,b\n" + f"{'x' * 5000},y\n" * 2000)
    pipeline = fl.read(path, multiline=False)
    assert {row["b"] for row in pipeline.rows()} == {"y"}
    save(path, "b,a\n" + f"{'x' * 5000},y\n" * 2000)
    assert {row["a"] for row in pipeline.rows()} == {"y"}


def test_what_is_kept_for_files_is_bounded_and_no_failure_is_kept(tmp_path):
    files = [local(tmp_path / str(number), b"x") for number in range(3)]
    kept = PerFile(2)
    with pytest.raises(ZeroDivisionError):
        kept.get(files[0], lambda _: 1 / 0)
    assert [kept.get(file, lambda _: "old") for file in files] == ["old"] * 3
    assert kept.get(files[2], lambda _: "new") == "old"
    assert isinstance(kept.get(files[0], lambda _: threading.Event()), threading.Event)
    assert pickle.loads(pickle.dumps(kept)).get(files[2], lambda _: "new") == "new"
