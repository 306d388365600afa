"""What the release saved under a fingerprint is found, whatever names new caches get."""

import contextlib
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import feedline as fl
from release import named
from release.programs import PLANTED, STORED
from release.runs import recorded

CACHES, OUTPUTS = recorded("cache_names"), recorded("output_names")

pytestmark = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11) or not Path(named.HERE).exists(),
    reason="the release's fingerprints hash Python 3.11's bytecode, and the paths need Linux",
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("named")):
        named.write_files()
        return Path.cwd()


@pytest.fixture(autouse=True)
def among_the_files(files):
    with contextlib.chdir(files):
        yield
        shutil.rmtree("caches")


def plant(stored, folder, fingerprint):
    """Copy a folder of the release, as if another pipeline had written it."""
    journal = next(shutil.copytree(stored, folder).glob("_feedline*.json*"))
    header, _, rest = journal.read_text().partition("\n")
    journal.write_text(f"{json.dumps(json.loads(header) | {'fingerprint': fingerprint})}\n{rest}")


def skip_under_other_libraries(entry):
    """The release itself gives another name there."""
    for library, version in entry["libraries"].items():
        if str(importlib.import_module(library).__version__) != version:
            pytest.skip(f"this name was recorded with {library} {version}")


@pytest.mark.parametrize("name", named.CACHES)
def test_a_cache_is_found_under_its_released_name(name):
    (build, options), (stored,) = named.CACHES[name], (STORED / "planted").iterdir()
    folders = {Path(f"caches/_cache-{each}"): each for each in CACHES[name]["fingerprints"]}
    for folder, fingerprint in folders.items():
        plant(stored, folder, fingerprint)
    skip_under_other_libraries(CACHES[name])
    may_be_cut = pytest.warns(fl.FeedlineWarning, match="cut joined Ogg, MP3 and FLAC files short")
    with may_be_cut if name.startswith("decode_audio") else contextlib.nullcontext():
        cached = build().cache("caches", workers=0, **options)
    assert list(cached.rows(workers=0)) == PLANTED
    assert {part.parent for part in Path("caches").rglob("part-*")} == folders.keys()


@pytest.mark.parametrize("name", named.OUTPUTS)
def test_parquet_output_is_known_by_its_released_fingerprint(name):
    build, options = named.OUTPUTS[name]
    plant(STORED / "parquet", Path("caches"), *OUTPUTS[name]["fingerprints"])
    skip_under_other_libraries(OUTPUTS[name])
    paths = build().write_parquet("caches", workers=0, **options)
    assert [path.read_bytes() for path in paths] == [
        path.read_bytes() for path in sorted(STORED.glob("parquet/part-*"))
    ]


def test_another_pipeline_does_not_take_a_released_cache_for_its_own():
    (stored,), (fingerprint,) = (STORED / "planted").iterdir(), CACHES["take"]["fingerprints"]
    plant(stored, Path(f"caches/_cache-{fingerprint}"), fingerprint)
    rows = named.table().take(3).cache("caches", workers=0).rows(workers=0)
    assert [row["id"] for row in rows] == [0, 1, 2]
