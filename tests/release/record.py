"""Records what the release does. See `README.md` here."""

import argparse
import contextlib
import importlib
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

COMMIT = "4d3a595"
RECORDED = Path(__file__).with_name("recorded")
LIBRARIES = ("datasets", "jinja2", "numpy", "pandas", "polars", "pyarrow", "torch", "xgboost")
"""Those whose versions may enter a fingerprint."""


def use_release(checkout):
    """Import feedline from the checkout, whose sources must be those of `COMMIT` exactly."""

    def git(*arguments, **options):
        command = ["git", "-C", Path(__file__).parents[2], *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    listing = [line.split() for line in git("ls-tree", "-r", COMMIT, "src").splitlines()]
    wanted = {path: blob for _, _, blob, path in listing if path.endswith(".py")}
    paths = list(checkout.glob("src/**/*.py"))
    blobs = git("hash-object", "--stdin-paths", input="".join(f"{p}\n" for p in paths)).split()
    if {str(p.relative_to(checkout)): b for p, b in zip(paths, blobs, strict=True)} != wanted:
        sys.exit(f"{checkout} is no unchanged checkout of {COMMIT}. Only the release may record.")
    sys.path[:1] = [str(checkout / "src"), str(Path(__file__).parents[1])]
    import feedline

    if not Path(feedline.__file__).is_relative_to(checkout):
        sys.exit(f"feedline came from {feedline.__file__}, and not from {checkout}.")


def update(name, makers):
    """Add the entries that a file lacks, one a line. Those that it has stay as they are."""
    path = RECORDED / f"{name}.json"
    known = json.loads(path.read_text("utf-8")) if path.exists() else {}
    entries = {key: known[key] if key in known else make() for key, make in makers.items()}
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def record_rows():
    from release import cases, runs
    from release.inputs import Inputs

    inputs = Inputs(Path("inputs").absolute())
    for name, table in (("rows", cases.CASES), ("large", cases.LARGE)):
        update(name, {key: partial(runs.record, case, inputs) for key, case in table.items()})
    update("shares", {key: partial(runs.shares, b, inputs) for key, b in cases.SHARES.items()})


def record_files():
    """All or nothing. Paths are relative, since checkpoints keep theirs."""
    import feedline as fl
    from release import programs, runs

    if programs.STORED.exists():
        return
    home = Path("stored")
    cached = programs.cache(home / "cache", programs.Work())
    programs.write_parquet(home / "parquet", programs.Work())
    for save, name in ((programs.cache, "half-cache"), (programs.write_parquet, "half-parquet")):
        with contextlib.suppress(fl.DataError):
            save(home / name, programs.Work(most=40))
    programs.cache_of_values(home / "cache-of-values", programs.values)
    programs.planted(home / "planted")
    programs.fit().save(home / "encoder.json")
    model = programs.train(2, checkpoint=home / "checkpoint.json")
    model.save(home / "model.json")
    model.save(home / "model.ubj")
    with programs.going_on(cached) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), runs.summary([[batch] for batch in batches])
    entries = {
        "rows": list(cached.rows()),
        "rows in half": fl.read(home / "half-parquet/part-*").count(),
        "state over the cache": state,
        "rows after that state": rest,
        "downloaded": programs.downloaded(home / "downloads"),
        "encoder": programs.describe_encoder(programs.fit()),
        "model": programs.describe_model(model),
        "batches": {k: train(home / k, resume=False) for k, train in programs.TRAINERS.items()},
    }
    shutil.copytree(home, programs.STORED)
    (RECORDED / "stored.json").unlink(missing_ok=True)
    update("stored", {key: lambda value=value: value for key, value in entries.items()})


def record_pickles():
    """What a user may have pickled. The booster is left out, since its pickle is XGBoost's."""
    import feedline as fl
    from release import programs

    encoder, model = programs.fit(), fl.trees.Model.load(programs.STORED / "model.json")
    programs.describe_encoder(encoder)  # An encoder that has been used holds more.
    model.booster = None
    objects = {"encoder": encoder, "model": model, "arguments": [fl.Scale("a"), fl.Categories("b")]}
    update("pickles", {name: lambda o=o: pickle.dumps(o).hex() for name, o in objects.items()})


def fingerprints(step, build, options):
    """Those of a pipeline and of the caches in it, and the libraries whose versions enter them."""

    def found():
        shutil.rmtree("caches", ignore_errors=True)
        getattr(build(), step)("caches", workers=0, **options)
        headers = [path.read_text().split("\n")[0] for path in Path("caches").rglob("*.json*")]
        return sorted(json.loads(header)["fingerprint"] for header in headers)

    names, libraries = found(), {}
    for module in filter(None, map(sys.modules.get, LIBRARIES)):
        with mock.patch.object(module, "__version__", "99.0.0"):
            changed = found() != names
        if changed:
            libraries[module.__name__] = str(module.__version__)
    if "tokenizer_object" in getattr(getattr(build, "__code__", None), "co_names", ()):
        libraries["tokenizers"] = sys.modules["tokenizers"].__version__  # It writes the JSON.
    return {"fingerprints": names, "libraries": libraries}


def record_names():
    from release import named

    named.write_files()
    for name, step, table in (
        ("cache_names", "cache", named.CACHES),
        ("output_names", "write_parquet", named.OUTPUTS),
    ):
        update(name, {key: partial(fingerprints, step, *each) for key, each in table.items()})


def record_trees():
    from release import named, trees

    named.write_files()
    update("tree_runs", {key: partial(trees.identity, b) for key, b in trees.PIPELINES.items()})


def record_surface():
    from release import surface

    update("signatures", {name: partial(surface.parameters, name) for name in surface.CALLABLES})
    update("flags", {name: partial(surface.flags, name) for name in surface.COMMANDS})
    modules = map(importlib.import_module, ["feedline", "feedline.trees"])
    update("exports", {module.__name__: partial(list, module.__all__) for module in modules})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help=f"a checkout of {COMMIT}")
    use_release(parser.parse_args().checkout.resolve())
    from offline import stay_local

    stay_local()
    warnings.simplefilter("ignore")
    recorders = (record_rows, record_files, record_pickles, record_names, record_trees)
    for record in (*recorders, record_surface):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            record()


if __name__ == "__main__":
    main()
