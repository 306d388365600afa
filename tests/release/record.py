"""Records what the release does. See `README.md` here."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "4d3a595"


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
    path = Path(__file__).with_name("recorded") / f"{name}.json"
    known = json.loads(path.read_text("utf-8")) if path.exists() else {}
    entries = {key: known[key] if key in known else make() for key, make in makers.items()}
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def record_rows(scratch):
    from functools import partial

    from release import cases, runs
    from release.inputs import Inputs

    inputs = Inputs(scratch / "inputs")
    for name, table in (("rows", cases.CASES), ("large", cases.LARGE)):
        update(name, {key: partial(runs.record, case, inputs) for key, case in table.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help=f"a checkout of {COMMIT}")
    use_release(parser.parse_args().checkout.resolve())
    from offline import stay_local

    stay_local()
    with tempfile.TemporaryDirectory() as scratch:
        record_rows(Path(scratch))


if __name__ == "__main__":
    main()
