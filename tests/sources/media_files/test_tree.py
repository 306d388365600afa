import shutil

import pytest
from contract import check_contract
from media_files import flat

import feedline as fl

NAMES = ["dog/b.png", "dog/a.png", "cat/more/c.PNG", "cat/d.jpg", "ant/e.png"]


def grow(root, names=NAMES):
    for level, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(flat(level))
    return root


def classes_of(pipeline):
    return {row["folder"]: row["label"] for row in pipeline.rows()}


def test_a_tree_of_media_gives_paths_folders_and_sorted_class_numbers(tmp_path):
    grow(tmp_path, [*NAMES, "dog/._a.png", ".cache/x.png", "README.md"])
    assert list(fl.read(tmp_path).rows()) == [
        {"path": str(tmp_path / name), "folder": name[:3], "label": label}
        for name, label in zip(sorted(NAMES), [0, 1, 1, 2, 2], strict=True)
    ]


def test_format_files_lists_any_kind_of_file(tmp_path):
    grow(tmp_path, ["a/x.txt", "b/y.bin"])
    rows = fl.read(tmp_path, format="files", columns=["path"]).read_bytes("path").rows()
    assert list(rows) == [{"path": flat(0)}, {"path": flat(1)}]


def test_folders_and_globs_give_the_same_classes(tmp_path):
    grow(tmp_path)
    expected = {"ant": 0, "cat": 1, "dog": 2}
    assert classes_of(fl.read(tmp_path / "*/*.*")) == expected
    assert classes_of(fl.read([tmp_path / "dog", tmp_path / "ant"])) == {"ant": 0, "dog": 1}


def test_classes_keeps_the_numbers_where_a_folder_is_missing(tmp_path):
    grow(tmp_path, ["dog/a.png"])
    assert classes_of(fl.read(tmp_path, classes=["ant", "cat", "dog"])) == {"dog": 2}
    for classes, message in [(["cat"], "lacks 'dog'"), (["dog"] * 2, "once"), ("dog", "a list")]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.read(tmp_path, classes=classes)


def test_key_value_folders_become_columns(tmp_path):
    grow(tmp_path, ["label=10/a.png", "label=9/b.png"])
    assert [row["label"] for row in fl.read(tmp_path).rows()] == [10, 9]


def test_a_tree_in_a_bucket_is_listed_and_decoded(server):
    grow(server.folder / "bucket/tree")
    tree = fl.read("s3://bucket/tree", storage_options=server.options("s3"))
    (batch,) = fl.Loader(tree.decode_image("path", into="image", size=2), 5)
    assert batch["label"].tolist() == [0, 1, 1, 2, 2]
    assert batch["image"][:, 0, 0, 0].tolist() == [4, 3, 2, 1, 0]


def test_a_moved_tree_resumes_with_the_same_images(tmp_path):
    def loader(root):
        images = fl.read(root).shuffle().decode_image("path", size=2, flip=True)
        return fl.Loader(images, 1, collate=lambda rows: rows[0]["path"].tolist())

    first = loader(grow(tmp_path / "here"))
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), list(batches)
    second = loader(shutil.move(tmp_path / "here", tmp_path / "a much longer name"))
    second.load_state_dict(state)
    assert list(second) == rest


def test_a_new_file_leaves_the_others_in_their_parts_of_a_split(tmp_path):
    def held_out():
        return {row["path"] for row in fl.read(tmp_path).split([0.5, 0.5])[1].rows()}

    grow(tmp_path, [f"{folder}/{n}.png" for folder in "ab" for n in range(20)])
    before = held_out()
    grow(tmp_path, ["a/!.png"])
    assert 10 < len(before) < 30
    assert held_out() - {str(tmp_path / "a/!.png")} == before


def test_origin_names_the_file(tmp_path):
    loader = fl.Loader(fl.read(grow(tmp_path)).shuffle(), 5)
    assert [origins[0].file for origins in loader.origin(0)] == loader.peek()["path"]


@pytest.mark.parametrize("window", [None, 4])
def test_the_contract_holds_for_a_tree(tmp_path, window):
    grow(tmp_path, [f"{folder}/{n}.png" for folder in "abc" for n in range(5)])
    check_contract(fl.read(tmp_path).shuffle(window))


def test_a_tree_of_videos_reads_like_one_of_images(server):
    root = server.folder / "clips"
    grow(root, ["train/run/a.mp4", "train/run/b.MOV", "train/jump/c.avi", "test/run/d.mkv"])
    server.publish("someone/clips", root)
    hub = {"storage_options": server.options("hf")}
    for pipeline in (
        fl.read(root / "train"),
        fl.read(root, split="train"),
        fl.read("hf://datasets/someone/clips", split="train", **hub),
    ):
        found = [(row["path"].rpartition("/")[2], row["label"]) for row in pipeline.rows()]
        assert found == [("c.avi", 0), ("a.mp4", 1), ("b.MOV", 1)]


@pytest.mark.parametrize("other", ["cover.jpg", "a.webm"])
def test_one_image_or_sound_among_videos_is_still_the_data(server, other):
    root = server.folder / other
    grow(root, [*(f"train/a/{n}.mp4" for n in range(30)), f"train/a/{other}"])
    server.publish(repository := f"someone/{other}", root)
    hub = {"storage_options": server.options("hf")}
    for location, options in (
        (root, {}),
        (root, {"split": "train"}),
        (f"hf://datasets/{repository}", hub),
    ):
        with pytest.warns(fl.FeedlineWarning, match=r'left out.*format="files".*/\*\*/\*.mp4'):
            (row,) = fl.read(location, **options).rows()
        assert row["path"].endswith(other)
    assert fl.read(f"{root}/train/**/*.mp4", format="files").count() == 30
    assert fl.read(f"hf://datasets/{repository}/**/*.mp4", format="files", **hub).count() == 30


def test_a_table_among_videos_is_still_the_data(tmp_path):
    (grow(tmp_path, [f"{n}.mp4" for n in range(30)]) / "labels.csv").write_text("clip\n0.mp4\n")
    with pytest.warns(fl.FeedlineWarning, match="left out.*a row for each video"):
        assert list(fl.read(tmp_path).rows()) == [{"clip": "0.mp4"}]


def test_a_split_says_that_it_leaves_arrays_out_for_a_video(tmp_path):
    grow(tmp_path, ["train/0.npy", "train/1.npy", "train/demo.mp4"])
    with pytest.warns(fl.FeedlineWarning, match="1.npy' are no videos"):
        fl.read(tmp_path, split="train")
