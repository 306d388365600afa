"""Which files a split has, and which labels. Datasets is the oracle, except where it leaks."""

import itertools
import json
import random
import warnings
from functools import partial

import pytest
import yaml
from contract import check_contract
from format_files import save

import feedline as fl

CLASSES = ["bullet_train", "cat", "test_tube", "train"]


def lay_out(root, paths, configs=None):
    """Each file holds one row, which is its path."""
    for path in paths:
        save(root / path, json.dumps({"file": path}) + "\n")
    if configs:
        save(root / "README.md", f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    return root


def card(**patterns):
    files = [{"split": split, "path": globs} for split, globs in patterns.items()]
    return [{"config_name": "default", "data_files": files}]


def files(location, **options):
    return [row["file"] for row in fl.read(location, **options).rows()]


def labels(root, **options):
    rows = fl.read(root, **options).rows()
    return {row["path"][len(str(root)) + 1 :]: (row["folder"], row["label"]) for row in rows}


def numbers(root, **options):
    return dict(labels(root, **options).values())


def tree(root, **classes):
    return lay_out(
        root, [f"{s}/{name}/1.jpg" for s, own in classes.items() for name in own.split()]
    )


@pytest.mark.slow
@pytest.mark.parametrize("classes", [CLASSES, ["bullet_train", "test_tube"], ["test", "train"]])
@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("Train", "Val"),
        ("TRAINING", "Validation"),
        ("train", "Dev"),
        ("split=train", "split=val"),
        ("train2017", "val2017"),
        ("seg_train", "seg_val"),
        ("Training Set", "Valid-Images"),
        ("pets.train.v2", "pets.val.v2"),
        ("data/train", "data/val"),
        ("training_data/train", "training_data/val"),
        ("train_test_split/train", "train_test_split/val"),
        ("training/train", "training/val"),
        ("dev_train", "dev_val"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*'test', 'train' .* named like splits")
def test_the_outermost_folder_decides_however_it_is_written(tmp_path, train, val, classes):
    names = ["test_1.jpg", "train_2.jpg", "x.jpg"]
    lay_out(tmp_path, map("/".join, itertools.product([train, val], classes, names)))
    for split, folder in (("train", train), ("validation", val), ("val", val)):
        assert labels(tmp_path, split=split) == {
            f"{folder}/{name}/{file}": (name, label)
            for label, name in enumerate(classes)
            for file in names
        }


@pytest.mark.parametrize("form", ["{}/{}/1.jpg", "{}/{}_1.jpg", "{}/a-{}.jpg"])
@pytest.mark.parametrize("words", [("train", "val"), ("Train", "Val")])
def test_splits_may_lie_within_the_classes(tmp_path, form, words):
    train, val = words
    expected = {form.format(name, train): (name, n) for n, name in enumerate(CLASSES[:3])}
    lay_out(tmp_path, [*expected, form.format("cat", val)])
    lay_out(tmp_path, [form.format(name, "test") for name in CLASSES[:3]])
    assert labels(tmp_path, split="train") == expected
    assert labels(tmp_path, split="val") == {form.format("cat", val): ("cat", 1)}


@pytest.mark.parametrize(
    ("train", "val", "others"),
    [
        ("Train", "VAL", ""),
        ("train", "val", "images/bullet_train/a images/cat/a"),
        ("train/a", "val/train", "train_stats"),
        ("train", "val", "train_val train_val_merged"),
        ("train", "train_val", ""),
        ("eval_train", "eval_val", ""),
        ("Train_bullet_train Train_cat", "Val_bullet_train Val_cat", ""),
        ("train/x/bullet_train/a", "val/x/bullet_train/a", "holdout/x/bullet_train/a"),
        ("bullet_train_train cat_train", "bullet_train_val cat_val", ""),
        ("train_Car train_Train", "val_Car val_Train", ""),
        ("cat/train/a test_tube/train/a", "bullet_train/val/a cat/val/a", ""),
        ("train/a train/b/c", "val/a", "Train/a"),
        ("train/bullet_train/a train/cat/a", "val/cat/a", "holdout/bullet_train/a holdout/cat/a"),
        ("train/bullet_train/a", "val/bullet_train/a", "holdout/bullet_train/a"),
        ("training_data/train", "training_data/val", ""),
        ("train", "val", "Eval/a"),
    ],
)
def test_no_file_joins_a_split_that_it_only_mentions(tmp_path, train, val, others):
    train, val, others = (
        [f"{name}.jsonl" for name in each.split()] for each in (train, val, others)
    )
    lay_out(tmp_path, train + val + others)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert files(tmp_path, split="train") == train
        assert files(tmp_path, split="validation") == val
    assert ["are in no split" in str(each.message) for each in said] == [True] * 2 * bool(others)


def test_a_class_named_like_a_split_in_another_spelling_divides_nothing(tmp_path):
    tree(tmp_path, **{".": " ".join(names := ["Bus", "Car", "Dev_Patel", "Train", "Van"])})
    assert numbers(tmp_path, split="train") == {name: n for n, name in enumerate(names)}


@pytest.mark.parametrize(
    ("train", "others", "named"),
    [
        ("train/train train/val", "test/a", "'train.jsonl', 'val.jsonl'"),
        ("train/a train/b train/c train/train train/val", "test/a", "'train.jsonl', 'val.jsonl'"),
        ("training/x/train training/x/val", "", "'train.jsonl', 'val.jsonl'"),
        ("cat/train/a test_tube/train/a", "", "'test_tube'"),
        ("Test_data/a Train_images/a extra/a", "", "'Test_data'"),
        ("Bus/a Dev_Patel/a Train/a", "", "'Dev_Patel'"),
        ("cat_train test_tube_train", "cat_val", "'test_tube_train.jsonl'"),
        ("Test", "", "'Test.jsonl'"),
        ("train_cat_1 train_test_tube_1 val_bullet_train_1", "val_cat_1", "'val_bullet_train_1"),
        ("bullet_train_val cat_train test_tube_train", "cat_val", "'bullet_train_val.jsonl'"),
    ],
)
def test_names_that_may_be_another_split_draw_a_warning(tmp_path, train, others, named):
    train, others = ([f"{name}.jsonl" for name in each.split()] for each in (train, others))
    lay_out(tmp_path, train + others)
    with pytest.warns(fl.FeedlineWarning, match=f"{named}.* other than 'train'.*glob or a list"):
        assert files(tmp_path, split="train") == train
    assert files([tmp_path / path for path in train]) == train


def test_a_name_that_is_in_two_splits_draws_a_warning_unless_it_is_all_of_train(tmp_path):
    lay_out(tmp_path, ["train_val.jsonl", "test.jsonl"])
    assert files(tmp_path, split="train") == ["train_val.jsonl"]
    with pytest.warns(fl.FeedlineWarning, match="'train_val.jsonl' .* other than 'validation'"):
        assert files(tmp_path, split="validation") == ["train_val.jsonl"]


@pytest.mark.parametrize("form", ["{1}/{0}/a.jsonl", "{0}_{1}.jsonl", "{1}_{0}.jsonl"])
@pytest.mark.filterwarnings("ignore:.*other than 'train'")
def test_a_class_takes_no_file_from_train_beside_an_unknown_split(tmp_path, form):
    train, extra = ([form.format(s, c) for c in ("cat", "test_tube")] for s in ("train", "extra"))
    lay_out(tmp_path, train + extra)
    with pytest.warns(fl.FeedlineWarning, match="are in no split"):
        assert files(tmp_path, split="train") == train


def test_a_class_that_is_taken_for_the_only_split_is_named(tmp_path):
    lay_out(tmp_path, ["cat/train_0.jpg", "test_tube/train_0.jpg"])
    with pytest.raises(fl.ArgumentError, match=r"no split 'train'.*'test_tube'.*glob or a list"):
        fl.read(tmp_path, split="train")
    with pytest.warns(fl.FeedlineWarning, match="'cat/train_0.jpg' .* in no split"):
        assert fl.read(tmp_path, split="test").count() == 1


def test_a_split_whose_classes_lie_in_a_second_folder_of_its_name_draws_a_warning(tmp_path):
    tree(tmp_path, **{f"seg_{split}/seg_{split}": "forest sea" for split in ("train", "test")})
    with pytest.warns(fl.FeedlineWarning, match="'seg_train' .* taken for the classes"):
        assert numbers(tmp_path, split="train") == {"seg_train": 0}
    assert numbers(tmp_path / "seg_train", split="train") == {"forest": 0, "sea": 1}


def test_a_lone_split_has_its_classes_or_draws_a_warning(tmp_path):
    tree(tmp_path / "a", train="bullet_train cat test_tube")
    assert numbers(tmp_path / "a", split="train") == {"bullet_train": 0, "cat": 1, "test_tube": 2}
    with pytest.warns(fl.FeedlineWarning, match="'Train' .* taken for the classes"):
        assert numbers(tree(tmp_path / "b", Train="cat dog"), split="train") == {"Train": 0}


def test_folders_of_several_splits_count_for_more_than_the_tables_above_them(tmp_path):
    train = ["data/train_audio/a.jsonl"]
    lay_out(tmp_path, [*train, "data/test_soundscapes/a.jsonl", "train.csv", "test.csv"])
    assert files(tmp_path, split="train") == train


def test_the_test_split_keeps_its_development_part(tmp_path):
    lay_out(tmp_path, [f"{name}/a.jsonl" for name in ("train", "val", "test", "test-dev")])
    with pytest.warns(fl.FeedlineWarning, match="'test-dev' .* other than 'test'"):
        assert files(tmp_path, split="test") == ["test-dev/a.jsonl", "test/a.jsonl"]


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("form", "train", "validation", "test"),
    [
        ("{}/1.jsonl", "train2017", "val2017", "test2017"),
        ("x/{}/19/1.jsonl", "train-clean-100 train-other-500", "dev-clean dev-other", "test-clean"),
        ("audio/en/{0}/en_{0}_0.jsonl", "train", "dev", "test"),
        ("mnli/{}-00000-of-00001.jsonl", "train", "validation_matched", "test_matched"),
        ("en/c4-{}.00000-of-01024.jsonl", "train", "validation", "test"),
        ("split={}/part-00000-c000.jsonl", "train", "val", "test"),
    ],
)
def test_well_known_layouts(tmp_path, server, on_hub, form, train, validation, test):
    splits = {"train": train, "validation": validation, "test": test}
    splits = {split: list(map(form.format, own.split())) for split, own in splits.items()}
    name = tmp_path.name
    place = {"location": lay_out(server.folder / name, itertools.chain(*splits.values()))}
    if on_hub:
        server.publish(f"acme/{name}", place["location"])
        place = {"location": f"hf://datasets/acme/{name}", "storage_options": server.options("hf")}
    assert {split: files(**place, split=split) for split in splits} == splits


def test_a_partition_by_split_keeps_its_column_and_may_be_read_whole(server):
    root = lay_out(server.folder / "hive", ["split=test/a.jsonl", "split=train/a.jsonl"])
    server.publish("acme/hive", root)
    hub = {"location": "hf://datasets/acme/hive", "storage_options": server.options("hf")}
    expected = [{"file": "split=train/a.jsonl", "split": "train"}]
    assert list(fl.read(**hub, split="train").rows()) == expected
    with pytest.warns(fl.FeedlineWarning, match="splits 'train', 'test', and all are read"):
        assert fl.read(**hub).count() == 2


@pytest.mark.parametrize(
    "folders", ["train val", "Train Test", "split=train split=val", "train_x test_x notes", "train"]
)
@pytest.mark.parametrize("within", ["", "**/*.jpg"])
def test_splits_that_are_taken_for_classes_draw_a_warning(tmp_path, folders, within):
    tree(tmp_path, **dict.fromkeys(folders := sorted(folders.split()), "cat dog"))
    with pytest.warns(fl.FeedlineWarning, match="taken for the classes.*split="):
        rows = list(fl.read(tmp_path / within).rows())
    assert [row["folder"] for row in rows[::2]] == folders
    assert list(fl.read(tmp_path / within, classes=folders).rows()) == rows


@pytest.mark.parametrize("form", ["pets/{1}/{0}/1.jpg", "{0}/{1}/1.jpg", "{0}/{1}_1.jpg"])
def test_splits_further_down_draw_a_warning_unless_a_glob_names_them(tmp_path, form):
    lay_out(tmp_path, itertools.starmap(form.format, itertools.product("ab", ["train", "val"])))
    with pytest.warns(fl.FeedlineWarning, match="into splits, and all are read"):
        assert fl.read(tmp_path).count() == 4
    assert fl.read(tmp_path / "**/*.jpg").count() == 4


@pytest.mark.parametrize("classes", [CLASSES, ["bullet_train", "test_tube"], ["car", "train"]])
def test_classes_that_mention_a_split_draw_none(tmp_path, classes):
    assert list(numbers(tree(tmp_path, **{".": " ".join(classes)}))) == classes


@pytest.mark.parametrize("asked", ["validation", "val", "valid", "dev", "Val", "eval"])
@pytest.mark.parametrize("layout", ["val/a", "Dev", "data/valid-00000-of-00001", "readme"])
def test_a_split_is_found_by_any_usual_spelling(tmp_path, layout, asked):
    configs = card(train="data/*", dev="readme.*") if layout == "readme" else None
    train = "data/train-00000-of-00001" if "-" in layout or configs else "train/a"
    held_out = f"{layout}.jsonl".replace("readme", "readme.x")
    lay_out(tmp_path, [held_out, "Train.jsonl" if layout == "Dev" else f"{train}.jsonl"], configs)
    assert files(tmp_path, split=asked) == [held_out]
    with pytest.raises(fl.ArgumentError, match="no split 'test'"):
        fl.read(tmp_path, split="test")


def test_a_spelling_never_stands_for_more_than_it_names(tmp_path):
    lay_out(tmp_path, [f"{name}/a.jsonl" for name in ("dev", "test", "train", "val")])
    assert files(tmp_path, split="dev") == ["dev/a.jsonl"]
    assert files(tmp_path, split="validation") == ["dev/a.jsonl", "val/a.jsonl"]
    with pytest.raises(fl.ArgumentError, match="no split 'eval'"):
        fl.read(tmp_path, split="eval")


@pytest.mark.parametrize("options", [{}, {"format": "files"}])
@pytest.mark.parametrize("readme", [None, "data/{}/**", "data/{}/*/*.jpg", "data/{}/*"])
def test_a_split_that_lacks_a_class_has_the_labels_of_train(tmp_path, readme, options):
    train, test = ("a", "b") if readme else ("train", "test")
    tree(tmp_path / "data", **{train: "cat dog eel", test: "cat eel"})
    if readme:
        lay_out(tmp_path, [], card(train=readme.format(train), test=readme.format(test)))
    assert numbers(tmp_path, split="train", **options) == {"cat": 0, "dog": 1, "eel": 2}
    assert numbers(tmp_path, split="test", **options) == {"cat": 0, "eel": 2}
    assert numbers(tmp_path, split="test", classes=["eel", "cat"]) == {"cat": 1, "eel": 0}


def test_a_class_that_train_lacks_comes_after_its_own(tmp_path):
    tree(tmp_path, train="cat eel", val="ant cat eel")
    assert numbers(tmp_path, split="train") == {"cat": 0, "eel": 1}
    with pytest.warns(fl.FeedlineWarning, match="lacks the classes 'ant' .* at 2"):
        assert numbers(tmp_path, split="val") == {"cat": 0, "eel": 1, "ant": 2}
    with pytest.warns(fl.FeedlineWarning, match="lacks the classes"):
        check_contract(fl.read(tmp_path, split="val").shuffle(), resumes=2)


def test_a_split_that_shares_no_class_with_train_numbers_its_own(tmp_path):
    tree(tmp_path, train="cat dog", val="ant eel", test=".")
    assert numbers(tmp_path, split="val") == {"ant": 0, "eel": 1}
    assert numbers(tmp_path, split="test") == {"test": 0}


def test_only_what_train_would_read_counts_as_its_classes(tmp_path):
    lay_out(tree(tmp_path, train="cat dog", val="dog"), ["train/boxes/a.json"])
    assert numbers(tmp_path, split="val") == {"dog": 1}
    assert numbers(tmp_path, split="val", format="files") == {"dog": 2}


def test_a_split_in_several_folders_or_under_a_data_dir_has_its_classes(tmp_path):
    tree(tmp_path / "a", train1="cat dog", train2="dog eel", val="eel")
    assert numbers(tmp_path / "a", split="train") == {"cat": 0, "dog": 1, "eel": 2}
    assert numbers(tmp_path / "a", split="val") == {"eel": 2}
    lay_out(tree(tmp_path / "b", pets="cat dog"), [], [{"config_name": "x", "data_dir": "pets"}])
    assert numbers(tmp_path / "b") == {"cat": 0, "dog": 1}


def test_a_copy_without_train_numbers_its_own_classes(tmp_path):
    lay_out(tree(tmp_path, test="dog"), [], card(train="train/**", test="test/**"))
    assert numbers(tmp_path, split="test") == {"dog": 0}


TOP, HELD_OUT, MORE = "data/a.jsonl", "data/heldout/b.jsonl", "data/more/c.jsonl"


@pytest.mark.parametrize(
    ("train", "other", "expected", "warning"),
    [
        ("data/*", {"test": "data/heldout/*", "x": "data/more/*"}, [TOP], None),
        ("data/*", {"test": "data/heldout/*"}, [TOP], "more/c.jsonl' .* not reach into folders"),
        ("data/**", {"test": "data/heldout/*"}, [TOP, MORE], "left out of 'train'"),
        ("data/?*e*", {"heldout": "data/heldout/*"}, [MORE], None),
        ("data", {"test": "data/heldout"}, [TOP, MORE], None),
        ("data/**", {"heldout": "data/heldout/*"}, [TOP, HELD_OUT, MORE], "and they are read"),
        ([TOP, HELD_OUT], {"test": HELD_OUT}, [TOP, HELD_OUT], "and they are read"),
        ("data/**", {"train_small": TOP}, [TOP, HELD_OUT, MORE], None),
        (TOP, {"all": "data/**"}, [TOP], None),
        ("data/*/**", {}, [HELD_OUT, MORE], None),
        ([MORE, "data/**"], {}, [MORE, TOP, HELD_OUT], None),
        ([TOP, "gone/*"], {}, [TOP], r"'gone/\*', which matches no file"),
    ],
)
def test_what_a_readme_gives_to_another_split_stays_out_of_train(
    tmp_path, train, other, expected, warning
):
    lay_out(tmp_path, [TOP, HELD_OUT, MORE], card(train=train, **other))
    with warnings.catch_warnings(record=True, action="always") as said:
        assert files(tmp_path, split="train") == expected
    assert len(said) == bool(warning)
    if warning:
        with pytest.raises(fl.FeedlineWarning, match=warning):
            fl.read(tmp_path, split="train")


RELEASED_STATE = {
    "format": 1,
    "seed": "0",
    "lanes": 1,
    "epoch": 0,
    "rows": 1,
    "earlier_rows": 0,
    "position": "[1,0]",
    "carried": "{}",
    "reweighted": 0,
    "eras": "{}",
    "weights": "{}",
    "pipeline": '{"":"read(2 json, 58 bytes, 3d4ebe3e4d54d672)"}',
    "check": "86b9962842042c1f",
}
"""What release 0.1.0 saved after the first row of the split below."""


def test_a_state_from_a_split_that_leaked_says_why_it_does_not_fit(tmp_path):
    lay_out(tmp_path, [TOP, HELD_OUT], card(train="data/*", test="data/heldout/*"))
    with pytest.raises(fl.StateError, match=r"took in 'data/heldout/b.jsonl'.*give read a list"):
        fl.Loader(fl.read(tmp_path, split="train"), 1).load_state_dict(RELEASED_STATE)
    former = fl.Loader(fl.read([tmp_path / TOP, tmp_path / HELD_OUT]), 1)
    former.load_state_dict(RELEASED_STATE)
    assert [batch["file"] for batch in former] == [[HELD_OUT]]


def test_an_index_keeps_the_labels_of_train(tmp_path):
    root = tree(tmp_path / "pets", Train="cat dog eel", Val="cat eel")
    for _ in range(2):
        assert numbers(root, split="val", index=tmp_path / "index") == {"cat": 0, "eel": 2}


def test_format_chooses_among_the_files_of_a_split(tmp_path):
    lay_out(tmp_path, ["train/a.jsonl", "train/b.txt"])
    save(tmp_path / "train/c.parquet", [{"file": "c"}])
    with pytest.raises(fl.ArgumentError, match=r"several formats.*format="):
        fl.read(tmp_path, split="train")
    save(tmp_path / "train/logo.png", b"png")
    assert files(tmp_path, split="train", format="parquet") == ["c"]
    assert files(tmp_path, split="train", format="json") == ["train/a.jsonl", "train/b.txt"]


FOLDERS = ["data", "en", "x y", "train", "test", "val2", "my_dev", "contest", ".old", "__tmp__"]
NAMES = ["a", "b-1", "b-10", "b-2", "B", "train", "x_test", "valid.2", "retrained", ".hidden"]
SHARDS = ["train-00000-of-00002", "train-00001-of-00002-ab", "odd_one-00000-of-00001"]
SEEDS = 32


def random_paths(rng):
    folders = rng.sample(FOLDERS, 4)
    paths = {
        "/".join([*rng.choices(folders, k=rng.randrange(3)), f"{rng.choice(NAMES)}.jsonl"])
        for _ in range(rng.randrange(4, 12))
    }
    paths |= {f"data/{name}.jsonl" for name in SHARDS if rng.random() < 0.1}
    return sorted({*paths, "a.jsonl", rng.choice(["config.json", "data/dataset_info.json"])})


def random_glob(rng, paths):
    """One that a file suggests."""
    *folders, name = rng.choice([path for path in paths if path.endswith("l")]).split("/")
    parts = [rng.choice([folder, folder, folder, "*", f"{folder[:2]}*"]) for folder in folders]
    last = rng.choice([name, "*", "*.json*", f"{name[0]}*", f"?{name[1:]}", "[a-c]*"])
    deep = parts[: rng.randrange(len(parts) + 1)]
    return "/".join(rng.choice([[*parts, last]] * 3 + [[*deep, "**"], [*deep, "**", last]]))


def random_config(rng, name, paths):
    config = {"config_name": name}
    folders = sorted({p.split("/")[0] for p in paths if "/" in p and p.endswith("l")})
    if folders and rng.random() < 0.3 and (folder := rng.choice(folders))[0] not in "._":
        config["data_dir"] = folder
        paths = [path[len(folder) + 1 :] for path in paths if path.startswith(f"{folder}/")]

    def globs():
        return rng.choice([random_glob(rng, paths), [random_glob(rng, paths) for _ in range(2)]])

    if (form := rng.random()) < 0.6:
        splits = ["train", *rng.sample(["validation", "test", "extra"], rng.randrange(3))]
        config["data_files"] = [{"split": split, "path": globs()} for split in splits]
    elif form < 0.85:
        config["data_files"] = globs()
    return config


def random_data_set(root, seed):
    """With the configs that can be asked for."""
    rng = random.Random(seed)
    paths = random_paths(rng)
    names = rng.choice([[], ["a"], ["a", "default"], ["a", "b"]])
    configs = [random_config(rng, name, paths) for name in names]
    if "b" in names:
        configs[1]["default"] = True
    lay_out(root, paths, configs)
    return [None, *names[:-1]]


def by_datasets(root, config):
    """Each split's files, and whether globs chose them. Nothing if Datasets refuses the folder."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(str(root), config, cache_dir=f"{root}-cache")
    except (FileNotFoundError, ValueError):
        return {}, False
    splits = {
        str(split): list(dict.fromkeys(path[len(str(root)) + 1 :] for path in paths))
        for split, paths in builder.config.data_files.items()
    }
    header = (root / "README.md").read_text()[4:-4] if (root / "README.md").exists() else "{}"
    configs = {each["config_name"]: each for each in yaml.safe_load(header).get("configs", ())}
    return splits, "data_files" in configs.get(builder.config.name, ())


def compare_with_datasets(root, config, read):
    """How many splits Datasets does not leak into. Those must be as it has them."""
    theirs, by_globs = by_datasets(root, config)
    same, shared = 0, {}
    for split, expected in theirs.items():
        others = {path for name, paths in theirs.items() if name != split for path in paths}
        if not expected or not others.isdisjoint(expected):
            if expected and by_globs:
                shared[split] = ours = read(config=config, split=split)
                assert [path for path in expected if path in ours or path not in others] == ours
            continue
        # Where the names decide, Datasets goes word by word. The order here is that of the paths.
        assert read(config=config, split=split) == (expected if by_globs else sorted(expected))
        same += 1
    # A file that is taken out of one split stays in another.
    assert {p for split in shared for p in theirs[split]} == set().union(*shared.values())
    return same


def listed_files(location, **options):
    rows = fl.read(location, format="files", columns=["path"], **options).read_bytes("path").rows()
    return [json.loads(row["path"])["file"] for row in rows]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_random_data_sets_have_the_files_that_datasets_picks(tmp_path, server):
    same = 0
    for seed in range(SEEDS):
        configs = random_data_set(root := tmp_path / str(seed), seed)
        places = [{"location": root}]
        if seed % 8 == 0:
            server.publish(f"acme/set{seed}", root)
            location = f"hf://datasets/acme/set{seed}"
            places.append({"location": location, "storage_options": server.options("hf")})
        for config, place in itertools.product(configs, places):
            same += compare_with_datasets(root, config, partial(listed_files, **place))
    assert same > SEEDS


@pytest.mark.parametrize("scheme", ["", "s3", "hf"])
def test_a_readme_may_spell_out_hidden_folders(server, scheme):
    paths = [".old/a.jsonl", "_raw/b.jsonl", "x/__y__/c.jsonl", "x/d.jsonl", "_raw/.e.jsonl"]
    configs = card(train=[".old/a.jsonl", "_raw/*", "*/__y__/*"], test="**")
    root = lay_out(server.folder / f"bucket/hidden[{scheme}]".replace("[s3]", ""), paths, configs)
    server.publish("acme/hidden", root)
    location = {"": root, "s3": "s3://bucket/hidden", "hf": "hf://datasets/acme/hidden"}[scheme]
    options = {"storage_options": server.options(scheme)} if scheme else {}
    assert files(location, split="train", **options) == paths[:3]
    assert files(location, split="test", **options) == ["x/d.jsonl"]
