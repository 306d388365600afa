"""Programs and scripts that were written for the release still run. Additions are welcome."""

import importlib.metadata
import json
import warnings
from pkgutil import resolve_name

import numpy as np
import pytest

import feedline as fl
from release import inputs, programs, surface, writers
from release.runs import recorded
from release.surface import command

SIGNATURES, FLAGS = recorded("signatures"), recorded("flags")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
MEDIA = {
    "folder": None,
    "storage_options": None,
    "concurrency": None,
    "max_file_bytes": 1_000_000_000,
    "on_error": "raise",
    "max_errors": None,
}
OPTIONS = {
    "read_bytes": MEDIA,
    "decode_image": {
        **MEDIA,
        "scale": (0.08, 1.0),
        "ratio": (3 / 4, 4 / 3),
        "crop_fraction": 1.0,
        "interpolation": "bilinear",
        "gray": False,
        "channels_first": False,
        "normalize": False,
        "format": "numpy",
        "decoder": "cpu",
        "background": (255, 255, 255),
        "max_pixels": 80_000_000,
    },
    "decode_audio": MEDIA | {"max_duration": None, "max_file_duration": 3600},
}
"""What the media steps take as `**options`. They may come to name these outright."""


def breaks(released, now, options=None):
    """The ways in which a call that suited `released` may fail or mean something else `now`."""
    if options is not None:
        released = [each for each in released if each[1] != "VAR_KEYWORD"]
        released += [[name, kind, repr(options[name])] for name, kind, _ in now if name in options]
    found, by_name = [], {name: (kind, default) for name, kind, default in now}
    before, after = (
        [name for name, kind, _ in each if kind in POSITIONAL] for each in (released, now)
    )
    if after[: len(before)] != before:
        found.append(f"the positional parameters were {before}, and are {after}")
    for name, kind, default in released:
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in now] or (
                kind == "VAR_POSITIONAL" and after != before
            ):
                found.append(f"*{name} is gone or has moved")
        elif default is None and by_name.get(name, [None])[0] == kind:
            continue  # Every caller passes it, so it may gain a default.
        elif by_name.get(name) != (kind, default):
            found.append(f"{name} was {(kind, default)}, and is {by_name.get(name)}")
    known = [name for name, _, _ in released]
    new = [each for each in now if each[0] not in known and not each[1].startswith("VAR_")]
    return found + [f"{name} is new, and has no default" for name, _, value in new if value is None]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * ("integrations" in n)) for n in SIGNATURES],
)
def test_a_signature_is_the_released_one_or_adds_to_it(name):
    with warnings.catch_warnings(action="ignore"):  # Those of importing a trainer.
        now = surface.parameters(name)
    assert breaks(SIGNATURES[name], now, OPTIONS.get(name.rpartition(".")[2])) == []


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ([A, B, ["c", "KEYWORD_ONLY", "None"]], False),
        ([A, B, ["c", "KEYWORD_ONLY", None]], True),
        ([["a", "POSITIONAL_OR_KEYWORD", "None"], B], False),
        ([A, ["b", "POSITIONAL_OR_KEYWORD", None]], True),
        ([A], True),
        ([B, A], True),
        ([A, ["b", "KEYWORD_ONLY", "1"]], True),
        ([A, ["b", "POSITIONAL_OR_KEYWORD", "2"]], True),
    ],
)
def test_only_additions_pass_for_the_same_signature(now, broken):
    assert bool(breaks([A, B], now)) == broken


@pytest.mark.parametrize("step", OPTIONS)
def test_a_media_step_takes_the_released_options_and_has_their_defaults(step):
    data = writers.wav(range(800)) if step == "decode_audio" else writers.ppm(24, 20, 0)
    add = getattr(fl.source([{"file": data}]), step)
    shape = {"size": 7, "crop": "random"} if step == "decode_image" else {}
    (plain,), (spelled,) = (add("file", **shape | o).rows(workers=0) for o in ({}, OPTIONS[step]))
    np.testing.assert_array_equal(spelled["file"], plain["file"], strict=True)


@pytest.mark.parametrize(
    ("name", "bases"),
    {
        "FeedlineError": [Exception],
        "ArgumentError": [fl.FeedlineError, ValueError],
        "NotFoundError": [fl.FeedlineError, FileNotFoundError],
        "DataError": [fl.FeedlineError],
        "StorageError": [fl.FeedlineError],
        "DeniedError": [fl.StorageError],
        "StateError": [fl.FeedlineError, ValueError],
        "WorkerError": [fl.FeedlineError],
        "LengthError": [fl.FeedlineError, TypeError],
        "MissingExtraError": [fl.FeedlineError, ImportError],
        "FeedlineWarning": [UserWarning],
        "Origin": [tuple],
    }.items(),
)
def test_a_class_keeps_its_bases(name, bases):
    assert [base for base in bases if not issubclass(getattr(fl, name), base)] == []


@pytest.mark.parametrize("module", ["feedline", "feedline.trees"])
def test_a_star_import_gives_the_released_names(module):
    given = {}
    exec(f"from {module} import *", given)
    assert set(recorded("exports")[module]) <= given.keys()


def lacking(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def test_a_loader_and_its_stats_have_the_released_attributes():
    pipeline = fl.source([{"id": 1}]).map(lambda row: row)
    with fl.Loader(pipeline, 2, seed=3, workers=0) as loader:
        ((origin,),) = loader.origin(0)
        list(loader)
        stats = loader.stats()
    assert (loader.pipeline, loader.batch_size, loader.seed, loader.lanes) == (pipeline, 2, 3, 1)
    assert (loader.rank, loader.world_size, loader.epoch) == (0, 1, 1)
    assert (type(origin), origin.file, origin.row) == (fl.Origin, "<source>", 0)
    assert isinstance(pipeline, fl.Pipeline)
    assert isinstance(stats, fl.Stats)
    assert not lacking(stats, "steps rows skipped masked dropped repeated events errors work mix")
    assert not lacking(stats, "waited elapsed bottleneck diagnosis")
    assert not lacking(stats.diagnosis, "advice")
    assert not lacking(stats.work["map(<lambda>)"], "rows nbytes seconds")
    assert stats.as_dict().keys() >= {"steps", "rows", "waited", "elapsed", "map(<lambda>)/rows"}
    assert isinstance(fl.__version__, str)


def test_the_classes_of_trees_have_the_released_attributes():
    trees = fl.trees
    assert not lacking(trees.Model.load(programs.STORED / "model.json"), "booster history")
    assert not lacking(trees.Share(0, 1), "rank world_size ref")
    assert not lacking(trees.Settings(), "device max_bin threads ref cache_prefix feature_types")
    batch = trees.Batch(np.zeros((2, 1), np.float32), np.zeros(2))
    assert not lacking(batch, "features label weight base_margin query rows")
    assert trees.Builder().device == "cpu"


@pytest.mark.slow
def test_the_integrations_have_the_released_bases_and_attributes():
    with programs.quietly(), programs.loader() as loader:
        from accelerate import Accelerator

        prepared = resolve_name("feedline.integrations.accelerate:prepare")(
            Accelerator(cpu=True), loader
        )
        assert (prepared.loader, prepared.epoch, len(prepared)) == (loader, 0, len(loader))
        for ours, theirs in [
            ("lightning:DataModule", "lightning:LightningDataModule"),
            ("transformers:Trainer", "transformers:Trainer"),
        ]:
            assert issubclass(resolve_name(f"feedline.integrations.{ours}"), resolve_name(theirs))


def test_the_console_script_is_installed():
    assert importlib.metadata.entry_points(group="console_scripts", name="feedline")


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_has_the_released_flags_and_defaults(name):
    now = surface.flags(name)
    assert {flag: now.get(flag, "gone") for flag in FLAGS[name]} == FLAGS[name]


def test_the_version_flag():
    assert command("--version") == (0, f"feedline {fl.__version__}\n")


READING = [
    *("--format", "csv", "--encoding", "cp1252", "--delimiter", ";", "--decimal", ","),
    *("--header", "1", "--max-record-bytes", "1000", "--max-depth", "5", "--json"),
    *("--column", "id", "--column", "price", "--type", "id=int32", "--type", "price=float32"),
    *("--storage-option", "retries=1", "--storage-option", "timeout=5"),
]


@pytest.fixture
def prices(tmp_path):
    (tmp_path / "prices.data").write_text("id;price;more\n1;2,5;a\n2;3,5;b\n")
    return tmp_path / "prices.data"


def test_peek_takes_its_flags_and_gives_its_keys(prices):
    status, output = command("peek", prices, "-n", 1, *READING)
    result = json.loads(output)
    assert (status, result["first_rows"]) == (0, [{"id": 1, "price": 2.5}])
    keys = "format files bytes rows rows_are_exact splits config split columns first_rows warnings"
    assert result.keys() >= set(keys.split())


def test_check_takes_its_flags_and_gives_its_keys_and_statuses(prices):
    status, output = command("check", prices, "--most", 5, *READING)
    assert (status, json.loads(output)["ok"]) == (0, True)
    assert json.loads(output).keys() >= {"ok", "files", "rows", "unlisted", "problems", "warnings"}
    prices.with_name("bad.jsonl").write_bytes(inputs.jsonl([1]) + b"{\n")
    status, output = command("check", prices.with_name("bad.jsonl"), "--json")
    (problem,) = json.loads(output)["problems"]
    assert (status, problem["line"]) == (1, 2)
    assert problem.keys() >= {"file", "reason", "place"}
    status, output = command("check", prices.with_name("missing.jsonl"), "--json")
    assert (status, "error" in json.loads(output)) == (2, True)


def test_bench_takes_its_flags_and_gives_its_keys(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # So that what the command adds to the path is undone.
    script = tmp_path / "released_bench.py"
    script.write_text("import feedline as fl\nrows = fl.source({'id': range(99)})\n")
    status, output = command(
        *("bench", f"{script}:rows", "--seconds", 60, "--steps", 2, "--step-seconds", 0),
        *("--batch-size", 4, "--workers", 0, "--executor", "threads", "--memory", "64MB", "--json"),
    )
    result = json.loads(output)
    assert (status, result["steps"]) == (0, 2)
    keys = "seconds first_batch_seconds steps_per_second rows_per_second array_bytes_per_second"
    assert result.keys() >= {*keys.split(), "stats"}
