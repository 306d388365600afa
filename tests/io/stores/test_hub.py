import json
import pickle
import shutil

import pytest
from contract import check_contract, joined, loader, stream
from data import in_order
from huggingface_hub import HfApi, constants

import feedline as fl
from feedline.sources.discovery.hub import splits_of
from feedline.sources.discovery.split_names import splits_by_name

README = """---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: [en/late-*.jsonl, en/early-*.jsonl]
  - split: validation
    path: ./en/held out.jsonl
- config_name: fr
  data_files: fr/**/*.jsonl
- config_name: de
  data_dir: de
---
# A data set
"""
FILES = ["en/early-1", "en/early-10", "en/early-2", "en/late-1", "en/held out", "fr/x/a", "fr/b"]
FILES += ["de/train", "de/test"]
REPO = "hf://datasets/acme/corpus"


def write(folder, names, readme=None):
    for name in names:
        path = folder / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"file": name, "row": n}) + "\n" for n in range(3)))
    (folder / ".gitattributes").write_text("*.jsonl filter=lfs\n")
    if readme is not None:
        (folder / "README.md").write_text(readme)
    return folder


@pytest.fixture
def hub(server):
    def read(path="", token=None, **arguments):
        options = server.options("hf") | {"token": token}
        return fl.read(REPO + path, storage_options=options, **arguments)

    return read


@pytest.fixture
def commit(tmp_path, server):
    return server.publish("acme/corpus", write(tmp_path / "repo", FILES, README))


def files_of(pipeline):
    return list(dict.fromkeys(row["file"] for row in pipeline.rows()))


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ({"split": "train"}, ["en/late-1", "en/early-1", "en/early-10", "en/early-2"]),
        ({"config": "en", "split": "validation"}, ["en/held out"]),
        ({"config": "fr"}, ["fr/b", "fr/x/a"]),
        ({"config": "de", "split": "test"}, ["de/test"]),
    ],
)
def test_the_readme_chooses_the_files_on_the_hub_on_disk_and_in_a_bucket(
    tmp_path, hub, at, commit, arguments, files
):
    assert files_of(hub(**arguments)) == files
    assert files_of(fl.read(tmp_path / "repo", **arguments)) == files
    assert files_of(fl.read(**at("s3", "repo"), **arguments)) == files


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # huggingface_hub keeps a global client.
def test_a_clone_by_huggingface_hub_gives_the_same_stream_and_takes_the_same_state(
    tmp_path, server, hub, commit
):
    api = HfApi(endpoint=server.url, token=False)
    assert api.dataset_info("acme/corpus").sha == commit
    clone = api.snapshot_download("acme/corpus", repo_type="dataset", cache_dir=tmp_path / "clone")
    copies = [hub(split="train").shuffle(), fl.read(clone, split="train").shuffle()]
    rows = stream(copies[0])
    assert stream(copies[1]) == rows
    for saved, resumed in (copies, copies[::-1]):
        first, second = loader(saved, 5), loader(resumed, 2)
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert joined(second) == rows[0][5:]


def test_the_hub_keeps_the_contract(hub, commit):
    check_contract(hub(config="fr").shuffle(), resumes=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "es"}, "no config 'es'. Its configs are 'en', 'fr', 'de'"),
        ({"split": "test"}, "no split 'test'. Its splits are 'train', 'validation'"),
        ({"config": "de", "split": "dev"}, "Its splits are 'train', 'test'"),
        ({"split": "train[:10%]"}, "use take or skip"),
        ({}, "has the splits 'train', 'validation'. Choose one with split="),
    ],
)
def test_an_unknown_or_missing_choice_lists_what_there_is(
    tmp_path, hub, commit, arguments, message
):
    for read in (hub, lambda **given: fl.read(tmp_path / "repo", **given)):
        with pytest.raises(fl.ArgumentError, match=message):
            read(**arguments)


def test_configs_and_splits_can_be_listed(tmp_path, server, commit):
    expected = {"en": ["train", "validation"], "fr": ["train"], "de": ["train", "test"]}
    assert splits_of(REPO, storage_options=server.options("hf")) == expected
    assert splits_of(tmp_path / "repo") == expected
    assert splits_of(tmp_path / "repo/de") == splits_of(tmp_path / "repo/fr/b.jsonl") == {}


@pytest.mark.parametrize(
    ("path", "arguments", "files"),
    [
        ("/en/held out.jsonl", {}, ["en/held out"]),
        ("/en/early-?.jsonl", {}, ["en/early-1", "en/early-2"]),
        ("/en/early-{1..2}.jsonl", {}, ["en/early-1", "en/early-2"]),
        ("/fr", {}, ["fr/b", "fr/x/a"]),
        ("/de", {"split": "train"}, ["de/train"]),
    ],
)
def test_a_path_within_a_repository_is_read_as_in_any_folder(hub, commit, path, arguments, files):
    assert files_of(hub(path, **arguments)) == files


def test_the_commit_is_pinned_and_a_revision_chooses_it(tmp_path, server, hub, commit):
    before = pickle.dumps(hub(config="fr"))
    server.publish("acme/corpus", write(tmp_path / "new", ["new"]))
    server.publish("acme/corpus", write(tmp_path / "pr", ["proposed"]), revision="refs/pr/1")
    assert files_of(pickle.loads(before)) == ["fr/b", "fr/x/a"]
    assert files_of(hub()) == ["new"]
    assert files_of(hub(config="fr", revision=commit)) == ["fr/b", "fr/x/a"]
    assert files_of(hub(revision="refs/pr/1")) == files_of(hub("@refs/pr/1")) == ["proposed"]
    assert files_of(hub("@refs%2Fpr%2F1/*.jsonl")) == ["proposed"]


def test_only_the_splits_own_folder_is_listed_and_only_once(tmp_path, server, hub):
    names = [f"fr/{number}" for number in range(1500)]
    server.publish("acme/corpus", write(tmp_path, [*FILES, *names], README))
    assert "1,502 json files" in hub(config="fr").explain()
    requests = server.requests()
    api = [request.path for request in requests if request.path.startswith("/api")]
    assert [path.rpartition("/")[2] for path in api] == ["main", "fr", "fr"]
    assert len(requests) < 25


def test_ranges_spend_no_quota_and_an_expired_link_is_renewed(tmp_path, server, hub):
    (tmp_path / "a.txt").write_text(f"{'x' * 999}\n" * 1000)
    server.publish("acme/corpus", tmp_path)
    pipeline = in_order(hub(), text_fragment_bytes=100_000)
    server.expire_links()
    assert sum(map(len, loader(pipeline, 100))) == 1000
    server.requests()
    assert sum(map(len, loader(pipeline, 100))) == 1000
    assert all(request.path.startswith("/cdn/") for request in server.requests())
    server.expire_links()
    assert sum(map(len, loader(pipeline, 100))) == 1000
    assert [request.method for request in server.requests()].count("HEAD") == 1


def test_the_hubs_limits_and_failures_are_waited_out(server, hub, commit):
    for part in ("/revision/", "README", "/tree/", "/resolve/", "/cdn/"):
        server.inject(part, status=429, headers={"RateLimit": '"api";r=0;t=0'})
        server.inject(part, cut=5)
    assert files_of(hub(config="fr")) == ["fr/b", "fr/x/a"]


def test_a_cache_outlasts_a_commit_that_leaves_the_files_alone(tmp_path, server, hub, commit):
    assert hub(config="fr", cache=tmp_path / "cache").count() == 6
    assert server.publish("acme/corpus", tmp_path / "repo") != commit
    server.requests()
    assert hub(config="fr", cache=tmp_path / "cache").count() == 6
    assert ".jsonl" not in str([request.path for request in server.requests()])


def test_a_gated_set_opens_with_the_usual_token_which_the_cdn_never_sees(
    tmp_path, server, hub, monkeypatch
):
    server.publish("acme/corpus", write(tmp_path, ["a"]), token="hf_abc")
    with pytest.raises(fl.DeniedError, match=r"is gated. Accept its terms.*hf auth login"):
        hub(token=False)
    assert hub(token="hf_abc").count() == 3
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    assert hub().count() == 3
    downloads = [request for request in server.requests() if request.path.startswith("/cdn/")]
    assert downloads
    assert all("authorization" not in request.headers for request in downloads)


def test_what_is_not_on_the_hub_is_named(server, hub, commit, monkeypatch):
    with pytest.raises(fl.NotFoundError, match="corpus2 does not exist, or is private"):
        hub("2")
    with pytest.raises(fl.NotFoundError, match="has no revision 'v9'"):
        hub(revision="v9")
    with pytest.raises(fl.NotFoundError, match="es holds no file"):
        hub("/es")
    with pytest.raises(fl.ArgumentError, match="names another"):
        hub("@v1", revision="v2")
    with pytest.raises(fl.ArgumentError, match="location is a glob"):
        hub("/de/*", split="train")
    with pytest.raises(fl.ArgumentError, match="owner/name"):
        fl.read("hf://datasets/squad", storage_options=server.options("hf"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(fl.StorageError, match="HF_HUB_OFFLINE is set"):
        hub()


def test_files_that_fall_in_no_split_never_vanish_in_silence(tmp_path, server, hub):
    server.publish("acme/corpus", write(tmp_path, ["part-1", "dev-1"], "# No header"))
    with pytest.raises(fl.ArgumentError, match=r"'part-1.jsonl' .* in no split"):
        hub()
    with pytest.warns(fl.FeedlineWarning, match=r"'part-1.jsonl' .* left out"):
        assert files_of(hub(split="validation")) == ["dev-1"]


def test_a_logo_beside_the_only_split_needs_no_argument(tmp_path, server, hub):
    (tmp_path / "logo.png").write_text("png")
    server.publish("acme/corpus", write(tmp_path, ["train"]))
    assert files_of(hub()) == ["train"]


def test_an_ordinary_folder_is_read_whole_unless_a_split_is_asked_for(tmp_path):
    write(tmp_path, ["train", "test"], "---\nlicense: mit\n---\n")
    assert files_of(fl.read(tmp_path)) == ["test", "train"]
    assert files_of(fl.read(tmp_path, split="train")) == ["train"]


def test_the_classes_of_a_split_are_the_folders_within_it(tmp_path, server, hub):
    for name in ("data/train/cat/1.jpg", "data/train/dog/1.jpg", "data/test/dog/1.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    server.publish("acme/corpus", tmp_path)
    rows = hub(split="train").read_bytes("path", into="data").rows()
    assert [(row["folder"], row["data"]) for row in rows] == [
        ("cat", b"data/train/cat/1.jpg"),
        ("dog", b"data/train/dog/1.jpg"),
    ]


@pytest.mark.parametrize(
    ("header", "error", "message"),
    [
        ("configs: [", fl.DataError, "configs cannot be understood"),
        ("configs:\n- data_files: a.jsonl", fl.DataError, "'config_name' is missing"),
        ("configs:\n- {config_name: a, data_files: 7}", fl.DataError, "cannot be understood"),
        ("configs:\n- {config_name: a, data_files: ../x/*}", fl.NotFoundError, "matches no file"),
        ("configs:\n- {config_name: a}\n- {config_name: b}", fl.ArgumentError, "config="),
    ],
)
def test_a_readme_that_settles_nothing_is_refused(tmp_path, header, error, message):
    write(tmp_path, ["repo/a", "x/a"])
    (tmp_path / "repo/README.md").write_text(f"---\n{header}\n---\n")
    with pytest.raises(error, match=message):
        fl.read(tmp_path / "repo")


def test_a_clone_without_its_large_files_says_so(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    (tmp_path / "train.txt").write_text(pointer)
    with pytest.raises(fl.DataError, match="git lfs pull"):
        fl.read(tmp_path, split="train")


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["a", "b/c", "contest", "retrained"],
        ["train", "my_test_1", "x/val2", "dev.more", "other"],
        ["train/a", "x/testing-2/y/b", "x/my_valid/c", "test", "trainer/d"],
        ["data/train-00000-of-00002", "data/odd_one-00000-of-00001-abc", "test/a"],
    ],
)
def test_default_splits_are_those_of_the_datasets_library(tmp_path, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    write(tmp_path, names)
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), str(tmp_path))
    ours = splits_by_name(sorted(f"{name}.jsonl" for name in names))
    assert {split: sorted(paths) for split, paths in theirs.items()} == {
        split: [f"{tmp_path}/{path}" for path in paths] for split, paths in ours.items()
    }


@pytest.mark.slow
def test_folders_written_by_save_to_disk_open(tmp_path, at):
    from datasets import Dataset, DatasetDict

    train, odd = Dataset.from_dict({"n": range(30)}), Dataset.from_dict({"n": [-1]})
    DatasetDict(train=train, odd=odd).save_to_disk(tmp_path, num_shards={"train": 12, "odd": 1})
    shutil.copy(next((tmp_path / "odd").glob("*.arrow")), tmp_path / "train/cache-1.arrow")
    assert list(fl.read(tmp_path, split="train").rows()) == train.to_list()
    assert list(fl.read(tmp_path / "train").rows()) == train.to_list()
    assert list(fl.read(**at("s3"), split="odd").rows()) == odd.to_list()
    with pytest.raises(fl.ArgumentError, match="has the splits 'train', 'odd'"):
        fl.read(tmp_path)
    (tmp_path / "train/data-00003-of-00012.arrow").unlink()
    with pytest.raises(fl.DataError, match=r"data-00003-of-00012.arrow' is missing"):
        fl.read(tmp_path, split="train")
