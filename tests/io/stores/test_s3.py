"""S3 as a real server speaks it. What the stand-in or moto can do as well runs on them too."""

import random
import shutil
from functools import partial
from itertools import chain, islice

import indexed_files
import mds_files
import numpy as np
import pyarrow as pa
import pytest
from contract import check_contract, joined, loader, stream
from format_files import jsonl, parquet, people, save, shards
from media_files import babble, levels, recorded, write_table
from servers.seaweedfs import BUCKET, KEYS, PUBLIC, SEAWEEDFS

import feedline as fl
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import find

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("confined", "seaweedfs")]

ODD_NAMES = ["a b", " a", "a+b", "a%20b", "100%", "%2F", "é", "e\u0301", "日本語", "🙂", "a&b<c>"]
ODD_NAMES += ["a#b", "a?b", "a=b;c,d", 'it\'s "so"', "~a:b@c$!", "{a}^`|", "d +%/a", "a\tb"]


class Folder:
    """A test's own folder of the bucket, to which boto3 writes."""

    def __init__(self, s3, name):
        self.s3, self.name, self.url = s3, name, f"s3://{BUCKET}/{name}"
        self.options = {"endpoint": s3.meta.endpoint_url} | KEYS

    def object(self, key):
        return {"Bucket": BUCKET, "Key": f"{self.name}/{key}"}

    def put(self, key, data=b""):
        self.s3.put_object(**self.object(key), Body=data)

    def put_in_parts(self, key, *parts):
        upload = self.object(key)
        upload["UploadId"] = self.s3.create_multipart_upload(**upload)["UploadId"]
        done = [
            {
                "PartNumber": n,
                "ETag": self.s3.upload_part(**upload, PartNumber=n, Body=part)["ETag"],
            }
            for n, part in enumerate(parts, 1)
        ]
        self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": done})

    def read(self, path="", **arguments):
        return fl.read(f"{self.url}/{path}", storage_options=self.options, **arguments)

    def files(self, path=""):
        return find(f"{self.url}/{path}", StorageContext(self.options))[0].files


@pytest.fixture(params=["moto", SEAWEEDFS])
def folder(request, tmp_path):
    return Folder(request.getfixturevalue(request.param), tmp_path.name)


def texts(pipeline):
    return [row["text"] for row in pipeline.rows()]


def check_like_local(remote, local):
    """Shuffled, both give one stream, and each goes on from a state of the other."""
    remote, local = remote.shuffle(), local.shuffle()
    (rows, _) = both = stream(local)
    assert len(rows) > 6
    assert stream(remote) == both
    for before, after in ((local, remote), (remote, local)):
        with loader(before, 3) as first, loader(after, 2, workers=2) as second:
            head = joined(islice(first, 2))
            second.load_state_dict(first.state_dict())
            assert head + joined(second) == rows


def test_odd_keys_are_listed_and_read(folder):
    names = sorted(f"{name}.txt" for name in ODD_NAMES)
    for number, name in enumerate(names):
        folder.put(name, b"%d\n" % number)
    assert [file.path for file in folder.files()] == [f"{folder.url}/{name}" for name in names]
    assert texts(folder.read()) == [str(number) for number in range(len(names))]
    for number, name in enumerate(names):
        assert texts(folder.read(name)) == [str(number)]
    assert texts(folder.read("d +%")) == texts(folder.read("d +%/a.txt"))


def test_folders_that_a_console_made_hold_only_their_files(folder):
    for marker in ("data/", "data/day=1/", "data/empty/"):
        folder.put(marker)
    for day in range(2):
        folder.put(f"data/day={day}/a b+é.parquet", parquet(pa.table({"n": range(4)}), 2))
    folder.put("data2.txt", b"one\n")
    expected = [{"n": n, "day": day} for n in range(4) for day in range(2)]
    check_contract(folder.read("data").shuffle(), expected, resumes=2)


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("path", ["out.parquet", "out.parquet/", ""])
def test_a_folder_that_is_named_like_a_file_gives_its_rows(folder, path, marked):
    """As Spark writes it. With `marked`, an empty object stands for the folder itself."""
    if marked:
        folder.put("out.parquet/")
    folder.put("out.parquet/day=1/a.parquet", parquet([{"n": 1}]))
    assert list(folder.read(path).rows()) == [{"n": 1, "day": 1}]


def test_any_range_of_an_object_in_parts_is_exact(folder):
    part = 5 << 20  # The least that S3 allows.
    data = random.Random(0).randbytes(part + 1000)
    folder.put_in_parts("a.bin", data[:part], data[part:])
    (listed,), (named,) = folder.files(), folder.files("a.bin")
    assert listed.version == named.version
    assert listed.version.endswith("-2")
    edges = [0, 1, part - 1, part, part + 1, len(data) - 1, len(data)]
    for start in edges:
        for stop in (start + 1, start + 500, len(data) + 1):
            assert listed.read(start, stop) == data[start:stop]
    assert named.stream(part - 7, part).read() == data[part - 7 :]

    folder.put_in_parts("a.bin", data[:part], data[part:][::-1])
    with pytest.raises(fl.StorageError, match=r"a\.bin changed while it was in use"):
        listed.read(0, 10)


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
@pytest.mark.parametrize("change", ["same size", "longer", "shorter", "emptied", "deleted"])
def test_an_object_that_changes_in_mid_run_gives_no_new_row(folder, extension, change):
    encode = {"jsonl": jsonl, "parquet": parquet}[extension]
    for number in range(2):
        folder.put(key := f"{number}.{extension}", old := encode(people(8, 8 * number)))
    # What was fetched ahead is still delivered, so the change may show only in the next epoch.
    epochs = fl.Loader(folder.read(on_error="skip"), 1, collate=list, workers=0)
    batches = chain.from_iterable([epochs, epochs])
    rows = next(batches)
    if change == "deleted":
        folder.s3.delete_object(**folder.object(key))
    else:
        new = {"same size": old.replace(b"plain", b"PLAIN"), "longer": old * 2, "shorter": old[:3]}
        folder.put(key, new.get(change, b""))
    error, problem = fl.StorageError, "changed while it was in use"
    if change == "deleted":
        error, problem = fl.NotFoundError, "does not exist"
    with epochs, pytest.raises(error, match=f"{key} {problem}"):
        rows += (row for (row,) in batches)
    assert rows == (people(16) + people(8))[: len(rows)]


def test_an_object_that_is_uploaded_again_as_it_was_is_the_same(folder):
    folder.put("a.txt", b"one\n")
    pipeline = folder.read()
    folder.put("a.txt", b"one\n")
    assert texts(pipeline) == ["one"]


def test_a_signed_url_is_read_as_a_web_servers(folder):
    from botocore.auth import S3SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    folder.put("a.parquet", parquet(people(9)))
    request = AWSRequest("GET", f"{folder.options['endpoint']}/{BUCKET}/{folder.name}/a.parquet")
    S3SigV4QueryAuth(Credentials(*KEYS.values()), "s3", "us-east-1").add_auth(request)
    assert list(fl.read(request.url).rows()) == people(9)


@pytest.mark.parametrize("kind", [*indexed_files.KINDS, "tree"])
def test_each_kind_of_file_is_shuffled_and_resumed(tmp_path, in_s3, kind):
    local = indexed_files.write(kind, tmp_path, [5, 7])
    both = [fl.read(**in_s3("data")), fl.read(local)]
    if kind == "tree":
        both = [each.read_bytes("path") for each in both]
    check_like_local(*both)


@pytest.mark.parametrize("kind", ["npy", "npz", "tokens"])
def test_arrays_and_tokens_are_shuffled_and_resumed(tmp_path, in_s3, kind):
    values = np.arange(60, dtype=np.uint16).reshape(12, 5)
    name, write, options = {
        "npy": ("a.npy", np.save, {}),
        "npz": ("a.npz", np.savez, {}),
        "tokens": ("a.bin", lambda path, a: a.tofile(path), {"dtype": "uint16", "length": 7}),
    }[kind]
    write(tmp_path / name, values)
    read = partial(fl.read, format=kind, **options)
    check_like_local(read(**in_s3(name)), read(tmp_path / name))


def test_token_files_are_found_by_their_prefix(folder):
    folder.put("a.bin", bytes(range(1, 8)))
    windows = folder.read("a", format="tokens", dtype="uint8", length=3, shift=True)
    labels = sorted(row["labels"] for row in windows.shuffle().rows())
    assert labels == [[-100] * 3, [2, 3, 4], [5, 6, 7]]


def test_media_that_a_table_names_come_from_beside_it(tmp_path, in_s3):
    write_table(tmp_path, 9)
    (tmp_path / "media/4 #.png").unlink()
    table = fl.read(**in_s3("table.csv"))
    assert levels(table.decode_image("image", on_error="skip")) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert [len(row["clip"]) for row in table.decode_audio("clip").rows()] == list(range(1, 10))
    with pytest.raises(fl.DataError, match=r"4 #\.png.*no such file"):
        levels(table.decode_image("image"))


def test_long_and_empty_media_files_are_opened_by_a_range(tmp_path, in_s3):
    save(tmp_path / "long.wav", recorded(babble(1).repeat(200), 16000))
    save(tmp_path / "empty.wav", b"")
    save(tmp_path / "a.csv", "clip,start\nlong.wav,150.5\nempty.wav,0\nlong.wav,3\n")
    remote, local = (
        table.decode_audio("clip", offset="start", duration=0.25, on_error="skip")
        for table in (fl.read(**in_s3("a.csv")), fl.read(tmp_path / "a.csv"))
    )
    assert [len(row["clip"]) for row in remote.rows()] == [4000, 4000]
    assert stream(remote) == stream(local)


@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "parquet"])
def test_an_index_fits_the_bucket_and_notices_a_change(tmp_path, in_s3, extension):
    shards(data := tmp_path / "data", extension, [5, 7])
    read = partial(fl.read, index=tmp_path / "built.index")
    check_like_local(read(**in_s3("data")), read(data))
    check_like_local(fl.read(**in_s3("data"), index=in_s3("built.index")["location"]), read(data))
    save(data / f"part-001.{extension}", people(7, 6))
    with pytest.raises(fl.StorageError, match=r"part-001.* differs from the file that the index"):
        list(read(**in_s3("data")).rows())


@pytest.mark.parametrize("kind", ["delta", "lance"])
def test_a_versioned_table_gives_its_current_rows(tmp_path, in_s3, kind):
    rows, path = pa.Table.from_pylist(people(12)), tmp_path / "a table"
    if kind == "delta":
        import deltalake

        deltalake.write_deltalake(
            path, rows.append_column("day", [["a b", "1%+é"] * 6]), partition_by=["day"]
        )
        deltalake.DeltaTable(path).delete("id = 4")
    else:
        import lance

        lance.write_dataset(rows, path, max_rows_per_file=5).delete("id = 4")
    remote = fl.read(**in_s3("a table"), format=kind)
    assert sorted(row["id"] for row in remote.rows()) == [n for n in range(12) if n != 4]
    check_like_local(remote, fl.read(path, format=kind))


def test_mds_shards_are_shuffled_and_resumed(tmp_path, in_s3):
    local = shutil.copytree(mds_files.MOSAIC / "gz", tmp_path / "packed")
    check_like_local(fl.read(**in_s3("packed"), format="mds"), fl.read(local, format="mds"))
    rows = [[mds_files.simple(n) for n in range(first, first + 6)] for first in (0, 6)]
    local = mds_files.write(tmp_path / "plain", rows)
    check_like_local(fl.read(**in_s3("plain"), format="mds"), fl.read(local, format="mds"))


def test_a_listing_of_several_pages_has_each_key_once(seaweedfs, tmp_path):
    """The server keeps keys as a tree, in which `b/` sorts otherwise than among whole keys."""
    folder = Folder(seaweedfs, tmp_path.name)
    keys = [f"a/{number:03}.txt" for number in range(990)]
    keys += [f"b{mark}{number} +é.txt" for mark in "-./0" for number in range(8)]
    for key in keys:
        folder.put(key)
    assert [file.path for file in folder.files()] == [f"{folder.url}/{key}" for key in keys]


@pytest.mark.parametrize("path", ["", "a.txt", "a\tb.txt"])
@pytest.mark.parametrize(
    "login", [{"secret_access_key": "n0t-the-secret"}, {"access_key_id": "n"}, {"anonymous": True}]
)
def test_wrong_keys_are_denied(seaweedfs, tmp_path, login, path):
    folder = Folder(seaweedfs, tmp_path.name)
    folder.put(path or "a.txt", b"one\n")
    folder.options |= login
    with pytest.raises(fl.DeniedError, match=r"access is denied.*403.*Check the cred") as denied:
        folder.read(path)
    assert folder.options["secret_access_key"] not in str(denied.value)


def test_the_keys_of_the_environment_and_of_a_profile_sign(seaweedfs, tmp_path, monkeypatch):
    folder = Folder(seaweedfs, tmp_path.name)
    folder.put("a.txt", b"one\n")
    settings = {f"aws_{name}": value for name, value in KEYS.items()}
    settings["endpoint_url"] = seaweedfs.meta.endpoint_url
    lines = "".join(f"{name}={value}\n" for name, value in settings.items())
    monkeypatch.setenv("AWS_CONFIG_FILE", str(save(tmp_path / "config", f"[profile p]\n{lines}")))
    assert texts(fl.read(folder.url, storage_options={"profile": "p"})) == ["one"]
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name.removeprefix('aws_').upper()}", value)
    assert texts(fl.read(folder.url)) == ["one"]


def test_a_public_folder_is_read_without_keys(seaweedfs, monkeypatch):
    folder = Folder(seaweedfs, PUBLIC)
    folder.put("d/a.txt", b"one\n")
    folder.options = {"endpoint": seaweedfs.meta.endpoint_url, "anonymous": True}
    assert texts(folder.read("d")) == texts(folder.read("d/a.txt")) == ["one"]
    del folder.options["anonymous"]
    for name in KEYS:
        monkeypatch.delenv(f"AWS_{name.upper()}")
    assert texts(folder.read("d")) == ["one"]


@pytest.mark.parametrize("kind", ["delta", "lance"])
def test_a_versioned_table_refuses_wrong_keys(at, kind):
    with pytest.raises(fl.DeniedError):
        fl.read(**at("seaweedfs", "table", secret_access_key="wrong"), format=kind)
