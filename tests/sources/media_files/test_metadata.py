"""`metadata.csv` beside media. The folder builders of Datasets are the oracle."""

import gc
import shutil
import warnings
from itertools import permutations

import pytest
from contract import check_batches, check_contract
from format_files import read, save
from media_files import flat, recorded, tone

import feedline as fl

EXTENSIONS = ["csv", "jsonl", "parquet"]


def grow(folder, extension="csv", count=4):
    rows = [{"file_name": f"sub/{n} é.png", "text": f"a, {n}", "n": n} for n in range(count)][::-1]
    for row in rows:
        save(folder / row["file_name"], flat(row["n"]))
    save(folder / f"metadata.{extension}", rows)
    return [row | {"file_name": f"{folder}/{row['file_name']}"} for row in rows]


def metadata(location, **options):
    return read(location, format="metadata", **options)


def by_datasets(builder, folder, split):
    """With each file as its path, under the name of its column in the metadata."""
    import datasets

    def paths(cell):
        return cell and (list(map(paths, cell)) if isinstance(cell, list) else cell["path"])

    names = {"image": "file_name", "audio": "file_name", "mask": "mask_file_name"}
    names["frames"] = "frames_file_names"
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        rows = datasets.load_dataset(builder, data_dir=folder, split=split, streaming=True)
        gc.collect()  # Datasets leaves the metadata open, which would fail some later test.
    return [
        {
            names.get(name, name): paths(cell) if name in names else cell
            for name, cell in row.items()
        }
        for row in rows.decode(False)
    ]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestWarning")
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_splits_and_subfolders_give_the_rows_of_datasets(tmp_path, extension):
    expected = grow(tmp_path / "train/a", extension) + grow(tmp_path / "train/b", extension, 2)
    grow(tmp_path / "test", extension, 3)
    rows = metadata(tmp_path, split="train")
    assert rows == expected
    oracle = by_datasets("imagefolder", str(tmp_path), "train")
    assert sorted(rows, key=lambda row: row["file_name"]) == sorted(
        oracle, key=lambda row: row["file_name"]
    )
    with pytest.warns(fl.FeedlineWarning, match="splits 'train', 'test', and all are read"):
        assert len(metadata(tmp_path)) == 9


def shared_table(root, form):
    rows = [{"file_name": form.format(s, n), "n": n} for n, s in enumerate(["train", "val"] * 2)]
    for row in rows:
        save(root / row["file_name"], flat(row["n"]))
    save(root / "metadata.csv", rows)
    return [row | {"file_name": f"{root}/{row['file_name']}"} for row in rows]


@pytest.mark.parametrize("form", ["{}/{}.png", "images/{}_{}.png", "{}/bullet_train/{}.png"])
def test_one_table_above_the_splits_gives_each_its_own_rows(tmp_path, form):
    rows = shared_table(tmp_path, form)
    assert metadata(tmp_path, split="train") == rows[::2]
    check_contract(fl.read(tmp_path, format="metadata", split="val"), rows[1::2], resumes=2)
    with pytest.warns(fl.FeedlineWarning, match="into splits, and all are read"):
        assert metadata(tmp_path) == rows
    assert metadata(tmp_path / "metadata.csv") == rows
    with pytest.warns(fl.FeedlineWarning, match='metadata.csv. are left out.*format="metadata"'):
        assert len(read(tmp_path, split="train")) == 2


def readme(root, train, test):
    files = f"[{{split: train, path: {train}}}, {{split: test, path: {test}}}]"
    save(root / "README.md", f"---\nconfigs: [{{config_name: a, data_files: {files}}}]\n---\n")


@pytest.mark.parametrize("train", ["[train/*, metadata.csv]", "[train/*, '*.csv']", "'**'"])
@pytest.mark.filterwarnings("ignore:.*They are left out of 'train'")
def test_a_table_that_a_readme_gives_to_two_splits_leaks_no_row(server, train):
    rows = shared_table(root := server.folder / "shared", "{}/{}.png")
    readme(root, train, "[val/*, metadata.csv]")
    assert metadata(root, split="train") == rows[::2]
    assert metadata(root, split="test") == rows[1::2]
    server.publish("someone/shared", root)
    hub = {"split": "test", "storage_options": server.options("hf")}
    assert [row["n"] for row in metadata("hf://datasets/someone/shared", **hub)] == [1, 3]


@pytest.mark.parametrize("train", ["data/*", "data/**"])
@pytest.mark.filterwarnings("ignore:.*They are left out of 'train'")
def test_a_split_within_the_folder_of_another_keeps_its_table(tmp_path, train):
    rows, held_out = grow(tmp_path / "data"), grow(tmp_path / "data/heldout", count=2)
    readme(tmp_path, train, "data/heldout/**")
    assert metadata(tmp_path, split="train") == rows
    assert metadata(tmp_path, split="test") == held_out


def test_further_files_and_lists_are_those_of_datasets(tmp_path):
    for name in "abc":
        save(tmp_path / f"x/{name}.png", flat(0))
    rows = [
        {"mask_file_name": "x\\a.png", "frames_file_names": ["./x/b.png", "x/../x/c.png"]},
        {"mask_file_name": None, "frames_file_names": ["x/a.png"]},
    ]
    save(tmp_path / "metadata.jsonl", rows)
    assert metadata(tmp_path) == by_datasets("imagefolder", str(tmp_path), "train")


def test_sounds_are_those_of_datasets(tmp_path):
    save(tmp_path / "data/a.wav", recorded(tone(440, 0.1)))
    save(tmp_path / "metadata.jsonl", [{"file_name": "data/a.wav", "sentence": "Hello"}])
    assert metadata(tmp_path) == by_datasets("audiofolder", str(tmp_path), "train")


def test_sounds_are_decoded_with_their_transcripts(tmp_path):
    save(tmp_path / "a.wav", recorded(tone(440, 0.1)))
    save(tmp_path / "metadata.csv", "file_name;sentence;mask_file_name\r\na.wav;Hello;\r\n")
    (row,) = fl.read(tmp_path, format="metadata").decode_audio("file_name", into="audio").rows()
    assert (row["audio"].shape[-1], row["sentence"], row["mask_file_name"]) == (4410, "Hello", None)


def test_names_within_cells_become_paths_and_rows_share_nothing(tmp_path):
    save(tmp_path / "a.png", flat(0))
    save(tmp_path / "metadata.jsonl", [{"turns": [{"text": "a.png"}, {"file_name": "a.png"}]}])
    pipeline = fl.read(tmp_path, format="metadata")
    next(pipeline.rows())["turns"].clear()
    expected = [{"text": "a.png"}, {"file_name": f"{tmp_path}/a.png"}]
    assert list(pipeline.rows()) == [{"turns": expected}]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_the_contract_holds(tmp_path, extension):
    expected = grow(tmp_path / "a", extension, 9) + grow(tmp_path / "b", extension, 3)
    pipeline = fl.read(tmp_path, format="metadata").shuffle()
    assert len(fl.Loader(pipeline, 1)) == 12
    check_contract(pipeline, expected, resumes=4)
    check_batches(pipeline, 5)


def test_rows_keep_their_own_keys(tmp_path):
    save(tmp_path / "a.png", flat(0))
    rows = [{"n": 1, "file_name": "a.png"}, {"file_names": ["a.png"], "n": 2.5}] * 3
    save(tmp_path / "metadata.jsonl", rows)
    path = f"{tmp_path}/a.png"
    expected = [{"n": 1, "file_name": path}, {"file_names": [path], "n": 2.5}] * 3
    check_contract(fl.read(tmp_path, format="metadata"), expected, resumes=2)
    with pytest.warns(fl.FeedlineWarning, match="no file is named in 3 of the rows.*line 2"):
        rows = metadata(tmp_path, columns=["file_name"])
    assert rows == [{"file_name": path}, {"file_name": None}] * 3


@pytest.mark.parametrize("where", ["s3", "hf", "file in s3", "file in hf", "http"])
def test_buckets_the_hub_and_servers(server, where):
    grow(root := server.folder / "bucket/pets/train")
    grow(server.folder / "bucket/pets/test", count=2)
    server.publish("someone/pets", root.parent)
    location, options = {
        "s3": ("s3://bucket/pets", {"split": "train"}),
        "hf": ("hf://datasets/someone/pets", {"split": "train"}),
        "file in s3": ("s3://bucket/pets/train/metadata.csv", {}),
        "file in hf": ("hf://datasets/someone/pets/train/metadata.csv", {}),
        "http": (f"{server.url}/bucket/pets/train/metadata.csv", {}),
    }[where]
    options["storage_options"] = server.options(where.split()[-1])
    images = fl.read(location, format="metadata", **options).decode_image("file_name", size=2)
    batch = fl.Loader(images, 4).peek()
    assert batch["file_name"][:, 0, 0, 0].tolist() == batch["n"].tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../outside.png", "leads out of the folder"),
        ("sub/../../outside.png", "leads out of the folder"),
        ("..\\outside.png", "leads out of the folder"),
        ("{root}/outside.png", "leads out of the folder"),
        ("file://{root}/outside.png", "leads out of the folder"),
        ("~/outside.png", "does not exist"),
        ("sub", "does not exist"),
    ],
)
@pytest.mark.parametrize("location", ["", "metadata.csv"])
def test_a_bad_row_is_an_error_or_is_counted(tmp_path, location, name, message):
    save(tmp_path / "outside.png", flat(0))
    expected = grow(folder := tmp_path / "data")
    with open(folder / "metadata.csv", "a") as file:
        file.write(f"{name.format(root=tmp_path)},b,9\n")
    with pytest.raises(fl.DataError, match=rf"metadata\.csv, line 6: .*{message}.*on_error"):
        fl.read(folder / location, format="metadata")
    skipping = fl.read(folder / location, format="metadata", on_error="skip")
    with fl.Loader(skipping, 9, collate=list) as loader:
        assert list(loader) == [expected]
        (error,) = loader.stats().errors
        assert message in error


@pytest.mark.parametrize(("stored", "named"), list(permutations(["\xe9.png", "e\u0301.png"])))
def test_an_accent_may_be_spelled_either_way(tmp_path, stored, named):
    save(tmp_path / stored, flat(0))
    save(tmp_path / "metadata.csv", f"file_name\n{named}\n")
    assert metadata(tmp_path) == [{"file_name": f"{tmp_path}/{stored}"}]


def test_a_malformed_line_is_a_bad_row(tmp_path):
    grow(tmp_path, "jsonl")
    path = tmp_path / "metadata.jsonl"
    path.write_bytes(b'{"n": \n' + path.read_bytes())
    with pytest.raises(fl.DataError, match="line 1: not valid JSON"):
        metadata(tmp_path)
    loader = fl.Loader(fl.read(tmp_path, format="metadata", on_error="skip"), 4)
    assert [origin.row for (origin,) in loader.origin(0)] == [1, 2, 3, 4]


def test_files_without_a_row_draw_a_warning(tmp_path):
    expected = grow(tmp_path)
    save(tmp_path / "more/clip.mp4", b"")
    with pytest.warns(fl.FeedlineWarning, match=r"no row of the metadata names .*clip\.mp4"):
        assert metadata(tmp_path) == expected
    assert metadata(shutil.copy(tmp_path / "metadata.csv", tmp_path / "some.csv")) == expected


def test_files_that_listings_pass_over_and_columns_that_name_none(tmp_path):
    save(tmp_path / "_raw/a.png", flat(0))
    save(tmp_path / "metadata.csv", "file_name,upload_file_name\n_raw/a.png,IMG_1.png\n")
    with pytest.raises(fl.DataError, match=r"IMG_1\.png', which does not exist"):
        metadata(tmp_path)
    assert metadata(tmp_path, columns=["file_name"]) == [{"file_name": f"{tmp_path}/_raw/a.png"}]


def test_a_folder_must_have_one_table_with_a_column_of_files(tmp_path):
    save(tmp_path / "a.png", flat(0))
    with pytest.raises(fl.NotFoundError, match=r"none of 'metadata\.csv'"):
        metadata(tmp_path)
    save(tmp_path / "metadata.csv", "image,text\na.png,x\n")
    with pytest.raises(fl.DataError, match=r"no column file_name.*'image', 'text'"):
        metadata(tmp_path)
    save(tmp_path / "metadata.jsonl", [{"file_name": "a.png"}])
    with pytest.raises(fl.ArgumentError, match="has 2 metadata files"):
        metadata(tmp_path)


def test_a_plain_read_keeps_its_rows_and_names_the_format(tmp_path):
    grow(tmp_path, count=12)
    with pytest.warns(fl.FeedlineWarning, match='format="metadata"'):
        assert read(tmp_path) == read(tmp_path / "*/*.png")


def test_a_state_moves_with_the_folder_but_does_not_fit_other_rows(tmp_path):
    def loader(folder):
        rows = fl.read(folder, format="metadata", on_error="skip").shuffle()
        return fl.Loader(rows, 1, collate=lambda rows: rows[0]["n"])

    grow(tmp_path / "here")
    next(batches := iter(first := loader(tmp_path / "here")))
    state, rest = first.state_dict(), list(batches)
    second = loader(moved := (tmp_path / "here").rename(tmp_path / "elsewhere"))
    second.load_state_dict(state)
    assert list(second) == rest
    (moved / "sub/1 é.png").unlink()
    with pytest.raises(fl.StateError):
        loader(moved).load_state_dict(state)


@pytest.mark.parametrize("within", ["", "/metadata.csv"])
def test_an_archive_is_refused_and_not_taken_for_missing_files(tmp_path, within):
    grow(tmp_path / "photos")
    archive = shutil.make_archive(tmp_path / "photos", "zip", tmp_path / "photos")
    with pytest.raises(fl.ArgumentError, match="Unpack it"):
        metadata(archive + within, on_error="skip")
