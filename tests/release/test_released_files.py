"""Files that the release wrote open whole, are gone on from, and are not made again."""

import hashlib
import http.server
import pickle
import shutil
import sys
import threading
import zlib

import numpy as np
import pytest

import feedline as fl
from release import inputs, programs
from release.programs import STORED, Work
from release.runs import recorded, summary
from release.store import Store

EXPECTED = recorded("stored")
ROWS = EXPECTED["rows"]
named_by_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the release's fingerprints hash Python 3.11's bytecode"
)


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def parts(folder):
    """What changes if a part is written again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("part-*")}


@named_by_bytecode
def test_a_finished_cache_is_read_and_not_rebuilt(copy):
    folder, work = copy("cache"), Work()
    before = parts(folder)
    cached = programs.cache(folder, work)
    assert list(cached.rows(workers=0)) == ROWS
    assert cached.count() == len(ROWS)
    assert (work.seen, parts(folder)) == ([], before)


@named_by_bytecode
def test_a_state_over_a_cache_resumes_to_the_same_random_numbers(copy):
    with programs.going_on(programs.cache(copy("cache"), Work())) as loader:
        loader.load_state_dict(EXPECTED["state over the cache"])
        assert summary([[batch] for batch in loader]) == EXPECTED["rows after that state"]


@named_by_bytecode
def test_a_half_finished_cache_is_finished(copy):
    folder, work = copy("half-cache"), Work()
    before = parts(folder)
    assert list(programs.cache(folder, work).rows(workers=0)) == ROWS
    assert sorted(work.seen) == sorted(row["id"] for row in ROWS[EXPECTED["rows in half"] :])
    assert before.items() < parts(folder).items()
    assert len({path.parent for path in parts(folder)}) == 1


@named_by_bytecode
@pytest.mark.parametrize(
    ("name", "save"), [("half-cache", programs.cache), ("half-parquet", programs.write_parquet)]
)
def test_a_folder_that_was_gone_on_from_is_found_again(copy, name, save):
    folder, work = copy(name), Work()
    save(folder, Work())
    before = parts(folder)
    save(folder, work)
    assert (work.seen, parts(folder)) == ([], before)


@named_by_bytecode
def test_a_cache_gives_back_every_kind_of_value(copy):
    folder = copy("cache-of-values")
    before = parts(folder)
    cached = programs.cache_of_values(folder, make=pytest.fail)
    with fl.Loader(cached, 100, collate=list, workers=0) as loader:
        (rows,) = loader
    for row, original in zip(rows, programs.values(), strict=True):
        for name, value in original.items():
            assert type(row[name]) is type(value)
            assert np.all(np.asarray(row[name] == value))
    assert parts(folder) == before


@named_by_bytecode
def test_finished_parquet_output_is_not_written_again(copy):
    folder, work = copy("parquet"), Work()
    before = parts(folder)
    assert programs.write_parquet(folder, work) == sorted(before)
    assert (work.seen, parts(folder)) == ([], before)


def test_finished_parquet_output_is_read_whole():
    assert list(fl.read(STORED / "parquet").rows(workers=0)) == ROWS


@named_by_bytecode
def test_half_finished_parquet_output_is_finished(copy):
    folder, work = copy("half-parquet"), Work()
    before = parts(folder)
    paths = programs.write_parquet(folder, work)
    assert [path.name for path in paths] == sorted(p.name for p in parts(STORED / "parquet"))
    assert list(fl.read(folder).rows(workers=0)) == ROWS
    assert sorted(work.seen) == sorted(row["id"] for row in ROWS[EXPECTED["rows in half"] :])
    assert before.items() < parts(folder).items()


def test_the_parquet_output_of_another_pipeline_is_not_replaced(copy):
    with pytest.raises(fl.ArgumentError, match="overwrite"):
        programs.shuffled().write_parquet(copy("parquet"), **programs.SAVING)


def test_kept_downloads_are_not_fetched_again(copy):
    Store.fetched.clear()
    assert programs.downloaded(copy("downloads")) == EXPECTED["downloaded"]
    assert Store.fetched == []


@pytest.fixture
def web_file():
    """The URL and the bytes of a file of three blocks, and the ranges that were asked for."""
    data, asked = inputs.lines(range(500), inputs.of_length(5000)), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
            first, last = int(first), min(int(last or len(data)), len(data) - 1)
            asked.append((first, last))
            self.send_response(206)
            self.send_header("ETag", '"one"')
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            self.wfile.write(data[first : last + 1])

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}/a.txt", data, asked
        server.shutdown()
        thread.join()


def test_kept_blocks_of_a_large_web_file_are_not_fetched_again(web_file, tmp_path):
    """The port enters a block's name, so this lays the blocks out as the release does."""
    url, data, asked = web_file
    for number, at in enumerate(range(0, len(data), 1 << 20)):
        name = hashlib.sha256(f"{number} {url}&part=1 {len(data)} one".encode()).hexdigest()[:40]
        path, block = tmp_path / "downloads-1" / name[:2] / name, data[at : at + (1 << 20)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(block + zlib.crc32(block).to_bytes(4, "little"))
    rows = fl.read(f"{url}?part=1&signature=today", cache=tmp_path).rows(workers=0)
    assert [row["text"] for row in rows] == data.decode().splitlines()
    assert set(asked) == {(0, 0)}  # To learn the size and the version.


def test_an_encoder_loads():
    encoder = fl.Encoder.load(STORED / "encoder.json")
    assert programs.describe_encoder(encoder) == EXPECTED["encoder"]
    assert encoder == programs.fit()


def test_pickled_encoders_and_models_load():
    loaded = {name: pickle.loads(bytes.fromhex(data)) for name, data in recorded("pickles").items()}
    assert programs.describe_encoder(loaded["encoder"]) == EXPECTED["encoder"]
    assert loaded["encoder"] == programs.fit()
    rows = fl.source([{"a": 1, "b": "x"}, {"a": 3, "b": "y"}])
    assert rows.fit(*loaded["arguments"]) == rows.fit(fl.Scale("a"), fl.Categories("b"))
    loaded["model"].booster = fl.trees.Model.load(STORED / "model.json").booster
    assert programs.describe_model(loaded["model"]) == EXPECTED["model"]


@pytest.mark.parametrize("name", ["model.json", "model.ubj", "checkpoint.json"])
def test_a_tree_model_loads(name):
    assert programs.describe_model(fl.trees.Model.load(STORED / name)) == EXPECTED["model"]


def test_tree_training_goes_on_from_its_checkpoint(tmp_path):
    import xgboost

    trained = []

    class Noting(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            trained.append(epoch)

    path = shutil.copy(STORED / "checkpoint.json", tmp_path)
    model = programs.train(3, checkpoint=path, callbacks=[Noting()])
    assert (model.rounds, len(trained)) == (3, 1)
    assert model.history["all"]["mlogloss"][:2] == EXPECTED["model"]["history"]["all"]["mlogloss"]


@pytest.mark.slow
@pytest.mark.parametrize("name", programs.TRAINERS)
def test_a_trainer_goes_on_from_its_checkpoint(name, copy):
    seen = programs.TRAINERS[name](copy(name), resume=True)
    assert seen == EXPECTED["batches"][name][programs.SAVED_AFTER :]
