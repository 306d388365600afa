import ast
import gzip
import pickle
import struct
import sys
import threading
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from contract import check_batches, job
from servers import Server

import feedline as fl
from feedline import ext
from feedline.ext import registry
from feedline.testing import check_contract


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_readers", dict(registry._readers))
    monkeypatch.setattr(registry, "_decoders", {})


class Records(ext.Format):
    """Each is a length and that much text."""

    name, version, extensions = "records", 1, [".rec"]

    def read(self, file):
        with file.open() as stream:
            while head := stream.read(4):
                (size,) = struct.unpack("<I", head)
                if len(data := stream.read(size)) < size:
                    raise ValueError("it is cut short")
                yield {"text": data.decode()} if data.isascii() else ext.BadRow("it is not ASCII")


def write_records(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(struct.pack("<I", len(t.encode())) + t.encode() for t in texts))


@pytest.fixture
def records(tmp_path):
    for n, count in enumerate([9, 0, 14]):
        write_records(tmp_path / f"{n}.rec", [f"{n}.{row}" for row in range(count)])
    return [{"text": f"{n}.{row}"} for n, count in enumerate([9, 0, 14]) for row in range(count)]


class Numbers(ext.Source):
    name, version = "numbers", 1

    def __init__(self, counted=True, starts=(), form="dicts", sizes=(11, 0, 17)):
        self.counted, self.starts, self.form, self.sizes = counted, starts, form, sizes

    def shards(self):
        for n, size in enumerate(self.sizes):
            starts = range(size) if self.starts == "all" else [s for s in self.starts if s < size]
            yield ext.Shard(
                f"s{n}", size if self.counted else None, starts=starts, details=(n, size)
            )

    def read(self, shard, start, stop, columns):
        n, size = shard.details
        for first in range(start, size if stop is None else stop, 4):
            ids = 100 * n + np.arange(first, min(first + 4, size if stop is None else stop))
            form = self.form if self.form != "mixed" else ["dicts", "arrow", "columns"][first % 3]
            if form == "dicts":
                yield from ({"id": each, "half": each / 2} for each in ids.tolist())
            else:
                arrays = {"id": ids, "half": ids / 2}
                yield pa.table(arrays) if form == "arrow" else ext.Columns(arrays)


NUMBERS = [{"id": n, "half": n / 2} for n in [*range(11), *range(200, 217)]]


def test_a_format_gets_ranks_shuffle_and_resume(tmp_path, records):
    rows = fl.read(tmp_path, format=Records())
    assert list(rows.rows()) == records
    check_contract(rows.shuffle(), records, resumes=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [(True, (), "dicts"), (True, "all", "columns"), (True, (4, 9), "mixed"), (False, (), "arrow")],
    ids=str,
)
def test_a_source_gets_ranks_shuffle_and_resume(arguments):
    rows = fl.source(Numbers(*arguments))
    assert list(rows.rows()) == NUMBERS
    check_contract(rows.shuffle(), NUMBERS, resumes=4)
    check_batches(rows.with_order(1).shuffle(), 5)


@pytest.mark.parametrize("counted", [True, False])
def test_lanes_divide_a_source_and_resume_on_other_ranks(counted):
    rows = fl.source(Numbers(counted, sizes=[10] * 4)).shuffle().repeat()
    whole, _ = job(rows, 4, 2, 4, 5)
    assert len({row for step in whole for row in step}) == 40
    assert job(rows, 4, 4, 2, 3, job(rows, 4, 1, 8, 2)[1])[0] == whole[2:]


def test_a_rank_reads_only_its_own_shards_and_columns():
    class Logged(Numbers):
        columns = ("id", "half")

        def read(self, shard, start, stop, columns):
            asked.append((stop - start, columns))
            return super().read(shard, start, stop, columns)

    asked = []
    rows = fl.source(Logged(sizes=[50] * 16)).select("id").shuffle()
    asked.clear()
    assert len(list(fl.Loader(rows, 8, rank=1, world_size=4))) == 25
    assert sum(count for count, _ in asked) == 200
    assert all(columns == ["id"] for _, columns in asked)


def test_skipping_keeps_each_row_in_its_split_and_a_shuffle_whole():
    source = Numbers(starts="all", sizes=[3000])
    plain, skipping = fl.source(source), fl.source(source, on_error="skip")
    parts = [list(each.split([0.9, 0.1])[1].rows()) for each in (plain, skipping)]
    assert parts[0] == parts[1]
    assert sorted(row["id"] for row in skipping.shuffle(100).rows()) == list(range(3000))


def test_on_error_decides_on_a_bad_row_but_not_on_a_bad_file(tmp_path):
    write_records(tmp_path / "a.rec", ["one", "zwö", "three", "fünf"])
    with pytest.raises(fl.DataError, match=r'a.rec, row 1: it is not ASCII.*on_error="skip"'):
        list(fl.read(tmp_path, format=Records).rows())
    skipping = fl.read(tmp_path, format=Records, on_error="skip")
    check_contract(skipping, [{"text": "one"}, {"text": "three"}])
    assert fl.Loader(skipping, 2).origin(0) == [[(str(tmp_path / "a.rec"), n)] for n in (0, 2)]
    with pytest.raises(fl.DataError, match="max_errors=1"):
        list(fl.read(tmp_path, format=Records, on_error="skip", max_errors=1).rows())
    (tmp_path / "a.rec").write_bytes((tmp_path / "a.rec").read_bytes()[:-1])
    with pytest.raises(fl.DataError, match=r"a\.rec: it is cut short"):
        fl.read(tmp_path, format=Records, on_error="skip")


def test_a_format_takes_folders_as_columns_and_types(tmp_path):
    write_records(tmp_path / "year=2024/a.rec", ["1", "x"])
    write_records(tmp_path / "year=2025/a.rec", ["3"])
    rows = fl.read(tmp_path, format=Records, types={"text": int}, on_error="skip")
    assert list(rows.rows()) == [{"text": 1, "year": 2024}, {"text": 3, "year": 2025}]


def test_a_file_is_the_same_in_a_bucket(tmp_path, records):
    class Ends(ext.Format):
        name, version = "ends", 1

        def read(self, file):
            with file.open() as stream, gzip.open(stream) as text:
                first = text.readline()
                stream.seek(-4, 2)
                yield {"first": first, "size": stream.read(), "same": file.read(file.size - 4)}

    (tmp_path / "a.gz").write_bytes(gzip.compress(b"one\ntwo"))
    with Server(tmp_path.parent) as server:
        options = {"storage_options": server.options("s3")}
        remote = fl.read(f"s3://{tmp_path.name}", format=Records, **options).shuffle()
        assert list(remote.rows()) == list(fl.read(tmp_path, format=Records).shuffle().rows())
        (row,) = fl.read(f"s3://{tmp_path.name}/a.gz", format=Ends, **options).rows()
    assert row == {"first": b"one\n", "size": b"\7\0\0\0", "same": b"\7\0\0\0"}


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda start, stop: [{"n": 0}] * 100, "s: bad was asked for the rows 0:64, but gave more"),
        (lambda start, stop: [{"n": n} for n in range(start, min(stop, 70))], "end at 70"),
        (lambda start, stop: [(1, 2)], "must yield dicts"),
        (lambda start, stop: [ext.Columns({"a": [1], "b": []})], "equally long"),
        (lambda start, stop: 1 / 0, "s: ZeroDivisionError"),
    ],
)
def test_a_source_that_gives_other_rows_than_it_states_is_stopped(read, message):
    class Bad(ext.Source):
        name, version = "bad", 1

        def shards(self):
            return [ext.Shard("s", 100)]

        def read(self, shard, start, stop, columns):
            return read(start, stop)

    with pytest.raises(fl.DataError, match=message):
        list(fl.source(Bad()).rows())


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([ext.Shard("a", 1), ext.Shard("a", 1)], "several shards have the name 'a'"),
        (["a"], "must be a Shard"),
        ([ext.Shard("a", -1)], "at least 0"),
        ([ext.Shard("a", 5, starts=[3, 1])], "must ascend"),
        ([ext.Shard("a", 5, starts=range(6))], "below rows"),
    ],
)
def test_shards_are_checked(shards, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.source(type("Bad", (Numbers,), {"shards": lambda self: shards})())


class Forgetful(Numbers):
    """It starts at the first row, whichever is asked for."""

    def read(self, shard, start, stop, columns):
        return super().read(shard, 0, stop - start, columns)


class Counting(Numbers):
    calls = 0

    def read(self, shard, start, stop, columns):
        self.calls += 1
        return ({"calls": self.calls} for _ in range(start, stop))


@pytest.mark.parametrize(
    ("source", "expected", "message"),
    [
        (Forgetful(), None, "After a resume at row 2, rows differ: item 0 is .*'0'.*'2'"),
        (Counting(), None, "the stream is another"),
        (Numbers(), NUMBERS[1:], "not `expected`"),
        (Numbers(sizes=[]), None, "no rows"),
    ],
)
def test_the_check_names_the_promise_that_is_broken(source, expected, message):
    with pytest.raises(AssertionError, match=message):
        check_contract(fl.source(source), expected)


def test_a_client_in_a_cached_property_stays_behind():
    class Connected(Numbers):
        @cached_property
        def lock(self):
            return threading.Lock()

        def read(self, *arguments):
            with self.lock:
                return list(super().read(*arguments))

    check_contract(fl.source(Connected(sizes=[5])), resumes=1)


def test_another_version_refuses_the_state_and_the_cache(tmp_path, records):
    def read(version):
        return fl.read(tmp_path / "*.rec", format=type("Later", (Records,), {"version": version}))

    state = fl.Loader(read(1), 2).state_dict()
    fl.Loader(read(1), 2).load_state_dict(state)
    with pytest.raises(fl.StateError, match=r"records v1.*records v2"):
        fl.Loader(read(2), 2).load_state_dict(state)
    for version in (1, 1, 2):
        assert list(read(version).cache(tmp_path / "cache").rows()) == records
    write_records(tmp_path / "0.rec", [f"X.{row}" for row in range(9)])
    assert next(read(2).cache(tmp_path / "cache").rows()) == {"text": "X.0"}
    assert len(list(tmp_path.glob("cache/_cache-*"))) == 3


def test_a_source_with_named_revisions_resumes_at_the_saved_one():
    class Branch(Numbers):
        def at(self, revision):
            return branch(revision)

    def branch(name):
        source = Branch(sizes=[len(name)])
        source.revision = name
        return source

    first = fl.Loader(fl.source(branch("v1.0 ('é'), ")), 1)
    list(islice(first, 4))
    resumed = fl.Loader(fl.source(branch("7")), 1)
    resumed.load_state_dict(first.state_dict())
    assert [batch["id"][0] for batch in resumed] == list(range(4, 12))


def test_a_source_without_revisions_refuses_one(tmp_path):
    class Folder(Numbers):
        def __init__(self, folder):
            super().__init__(sizes=[3])

    assert len(list(fl.read(tmp_path, format=Folder).rows())) == 3
    with pytest.raises(fl.ArgumentError, match=r"revision is 2, but .* has no revisions"):
        fl.read(tmp_path, format=Folder, revision=2)


def test_two_reads_of_one_folder_keep_their_own_origins(tmp_path, records):
    both = fl.concat([fl.read(tmp_path / glob, format=Records) for glob in ("[01].rec", "2*")])
    files = [Path(each.file).name for (each,) in fl.Loader(both, 23).origin(0)]
    assert files == ["0.rec"] * 9 + ["2.rec"] * 14


def test_few_rows_are_sampled_if_they_are_large():
    made = []

    class Videos(Numbers):
        def read(self, shard, start, stop, columns):
            for n in range(start, stop):
                made.append(n)
                yield {"video": bytes(5 << 20)}

    fl.source(Videos(sizes=[100]))
    assert made == [0, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pa.table({"a": [1]}), "must yield its rows, but its read returned a Table"),
        (None, "must yield its rows, but its read returned a NoneType"),
        ([ext.BadRow(KeyError("lost"))], "row 0: 'lost'"),
    ],
)
def test_slips_in_a_read_are_named(tmp_path, records, given, message):
    slipping = type("Slipping", (Records,), {"read": lambda self, file: given})
    with pytest.raises(fl.DataError, match=message):
        list(fl.read(tmp_path, format=slipping).rows())


def test_a_revision_may_be_any_integer_but_no_float():
    def state(revision):
        return fl.Loader(
            fl.source(type("At", (Numbers,), {"revision": revision})()), 1
        ).state_dict()

    assert state(np.int64(3)) == state(3)
    with pytest.raises(fl.ArgumentError, match="revision must be an integer or a string"):
        state(1.5)


def test_registering_changes_nothing_that_could_be_read(tmp_path, records):
    with pytest.raises(fl.ArgumentError, match="stands for no format"):
        fl.read(tmp_path)
    assert ext.register(Records) is Records
    assert list(fl.read(tmp_path).rows()) == list(fl.read(tmp_path, format="records").rows())

    ext.register(type("Greedy", (Records,), {"name": "greedy", "extensions": [".txt"]}))
    (tmp_path / "notes.txt").write_text("a line")
    with pytest.warns(fl.FeedlineWarning, match=r'left out.*format="records"'):
        assert list(fl.read(tmp_path).rows()) == [{"text": "a line"}]
    for name in ("json", "jsonl", "files", "metadata", "coco", "tokens", "delta"):
        with pytest.raises(fl.ArgumentError, match="a format of feedline's"):
            ext.register(type("Other", (Records,), {"name": name}))


def test_an_installed_plug_in_is_loaded_only_by_its_name(tmp_path, monkeypatch):
    (info := tmp_path / "site/plug-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    points = "[feedline.formats]\nupper = plug:Upper\ntext = plug:Upper\n"
    (info / "entry_points.txt").write_text(points + "[feedline.decoders]\nsize = plug:Size\n")
    (tmp_path / "site/plug.py").write_text(
        "from feedline import ext\n"
        "class Upper(ext.Format):\n"
        "    name, version, extensions = 'upper', 1, ['.txt']\n"
        "    def read(self, file): yield {'text': file.read().upper()}\n"
        "class Size(ext.Decoder):\n"
        "    name, version = 'size', 1\n"
        "    def decode(self, data, rng): return len(data)\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    (file := tmp_path / "a.txt").write_text("low")
    assert (
        next(fl.read(file).rows()) == next(fl.read(file, format="text").rows()) == {"text": "low"}
    )
    with pytest.raises(fl.ArgumentError, match=r"'mds'.*'upper'.*but it is 'uper'"):
        fl.read(file, format="uper")
    assert "plug" not in sys.modules
    upper = fl.read(file, format="upper")
    assert next(upper.rows()) == {"text": b"LOW"}
    assert next(upper.decode("text", "size").rows()) == {"text": 3}
    del sys.modules["plug"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda at: ext.register(object()), "Expected a Format"),
        (lambda at: fl.read(at, format=Numbers()), "use fl.source"),
        (
            lambda at: fl.read(at, format=type("Nameless", (Records,), {"name": "a b"})),
            "needs a name",
        ),
        (lambda at: fl.read(at, format=Records, index=at / "i"), "index"),
        (lambda at: fl.read(at, format=Records, delimiter=";"), "delimiter"),
        (lambda at: fl.read(at, format=Records, columns=["txt"]), "Did you mean 'text'"),
        (lambda at: fl.read([at, at], format="mds"), "takes one folder"),
        (lambda at: fl.read(at, format="mds", config="a"), "config"),
        (lambda at: fl.source([{"a": 1}], on_error="skip"), "on_error"),
        (lambda at: fl.source([{"a": b""}]).decode("a", "nothing"), "Decoder"),
    ],
)
def test_mistakes_are_named(tmp_path, records, call, message):
    with pytest.raises(fl.ArgumentError, match=message):
        call(tmp_path)


class Points(ext.Decoder):
    name, version = "points", 1

    def decode(self, data, rng):
        points = np.frombuffer(data, np.float32).reshape(-1, 3)
        return points[rng.permutation(len(points))[:4]]


@pytest.mark.parametrize("on_error", ["skip", "mask"])
def test_a_decoder_gets_files_random_numbers_and_on_error(tmp_path, on_error):
    for n in range(9):
        (tmp_path / f"{n}.xyz").write_bytes(np.arange(30 + (n == 4), dtype=np.float32).tobytes())
    files = fl.read(tmp_path, format="files").select("path").shuffle()
    with pytest.raises(fl.DataError, match=r"decode\(path, points\).*4.xyz: ValueError") as raised:
        list(files.decode("path", Points()).rows())
    assert isinstance(raised.value.__cause__, ValueError)
    ext.register(Points)
    clouds = files.decode("path", "points", into="cloud", on_error=on_error)
    check_contract(clouds, resumes=3)
    loader = fl.Loader(clouds, 9)
    epochs = [next(iter(list(loader)))["cloud"] for _ in range(2)]
    assert epochs[0].shape == (8 if on_error == "skip" else 9, 4, 3)
    assert len({cloud.tobytes() for epoch in epochs for cloud in epoch}) >= 16

    later = type("Later", (Points,), {"version": 2})
    changed = fl.Loader(files.decode("path", later, into="cloud", on_error=on_error), 9)
    with pytest.raises(fl.StateError, match=r"points v1.*points v2"):
        changed.load_state_dict(pickle.loads(pickle.dumps(loader.state_dict())))


def test_feedlines_own_readers_use_only_what_anyone_can():
    allowed = {f"feedline.ext.{name}" for name in ext.__all__}
    for path in Path(fl.__file__).parent.glob("readers/[a-z]*.py"):
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        names = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
        own = ("feedline.readers.", "feedline.errors.")
        assert {n for n in names if n.startswith("feedline") and not n.startswith(own)} <= allowed
