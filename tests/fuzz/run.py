"""Reads damaged files through the public API, under a cap on memory and time.

    python tests/fuzz/run.py --cases 1000 --seed 0 [TARGET ...]

A read must end in a feedline error that names the file, or in right rows. Rows may also be wrong or
missing if a warning or a skipped row names the file. Each failure is printed with the arguments
that repeat it. It needs Linux.
"""

import argparse
import mmap
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import pandas  # noqa: F401 (pyarrow imports it on first use, which each child would repeat.)
import psutil
from fuzz.damage import damaged
from fuzz.references import unchecked
from fuzz.targets import TARGETS

import feedline as fl

SPARE_BYTES = 512 << 20
"""What a read may allocate beyond what the process holds before it."""
CPU_SECONDS = 5
WAITING_SECONDS = 120
SIGNALS = {signal.SIGPROF: "it runs too long", signal.SIGALRM: "it hangs"}


def pipelines(target, folder):
    """The ways to read, each as a function, since `read` itself may fail."""
    ways = {
        "in order": lambda: target.read(folder),
        "shuffled": lambda: target.read(folder).shuffle(),
    }
    if target.skips:
        ways["skipping"] = lambda: target.read(folder, on_error="skip")
    return ways


def outcome(make):
    """The rows, and all that the user was told about them."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with fl.Loader(make(), 64, collate=list, workers=0) as loader:
            rows = [row for batch in loader for row in batch]
            told = [str(each.message) for each in seen if each.category is fl.FeedlineWarning]
            return rows, [*told, *loader.stats().errors]


def fault_in(target, folder, sound):
    """What is wrong with how the files in `folder` are read. `sound` are the undamaged rows."""
    for way, make in pipelines(target, folder).items():
        try:
            rows, told = outcome(make)
        except Exception as error:
            if fault := fault_of(error, folder):
                return f"{way}: {fault}"
            continue
        same = target.same_in_any_order if way == "shuffled" else target.same
        if same(rows, sound) or any(folder.name in message for message in told):
            continue
        if target.reference is None:
            return f"{way}: {len(rows)} rows that are not the {len(sound)} that were written"
        try:
            with warnings.catch_warnings(action="ignore"):
                stated = target.reference(folder)
        except Exception as error:
            return f"{way}: {len(rows)} rows of {len(sound)} and no word, despite {error!r:.120}"
        if stated is not None and not same(rows, stated):
            return f"{way}: {len(rows)} rows that are not the {len(stated)} of the reference"
    return None


def fault_of(error, folder):
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    if isinstance(error, fl.FeedlineError) and not isinstance(cause, MemoryError):
        return None if folder.name in str(error) else f"no file is named in {error!r:.200}"
    frames = traceback.extract_tb(cause.__traceback__)
    place = next((f for f in frames[::-1] if "feedline" in f.filename), frames[-1])
    return f"{cause!r:.200} at {Path(place.filename).name}:{place.lineno}"


def accident(name, files, seed):
    """The name of one of the files, its damaged content, and what happened to it."""
    target, rng = TARGETS[name], random.Random(f"{name} {seed}")
    file = rng.choice(list(files))
    fields = [field for find in target.fields for field in find(files[file])]
    data, what = damaged(files[file], fields, target.seal, rng)
    return file, data, f"{file}: {what}"


def run_cases(name, folder, files, seeds, report, progress):
    """In the child. A signal ends it if a case takes too long, as C code heeds nothing else."""
    target = TARGETS[name]
    sound, told = outcome(lambda: target.read(folder))
    assert sound, "the sound files give no rows"
    assert not told or target.reference is unchecked, told
    stated = target.reference and target.reference(folder)
    assert stated is None or target.same(sound, stated), "the reference reads other rows"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for seed in seeds:
        progress[:] = (seed + 1).to_bytes(8)
        file, data, _ = accident(name, files, seed)
        (folder / file).write_bytes(data)
        most = psutil.Process().memory_info().vms + SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(WAITING_SECONDS)
        if fault := fault_in(target, folder, sound):
            report(seed, fault)
        (folder / file).write_bytes(files[file])


def fuzz(name, seeds, scratch, keep):
    """Returns the number of failures. One child runs all cases, unless a case ends it."""
    folder = scratch / "fuzzed"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    TARGETS[name].write(folder)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    progress, failures = mmap.mmap(-1, 8), mmap.mmap(-1, 8)

    def report(seed, fault):
        failures[:] = (int.from_bytes(failures[:]) + 1).to_bytes(8)
        print(f"--cases 1 --seed {seed} {name}  # {accident(name, files, seed)[2]}: {fault}")
        sys.stdout.flush()
        if keep:
            shutil.copytree(folder, keep / f"{name}-{seed}", dirs_exist_ok=True)

    while seeds:
        progress[:] = bytes(8)
        if not (child := os.fork()):
            try:
                run_cases(name, folder, files, seeds, report, progress)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if not (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            break
        if not (begun := int.from_bytes(progress[:])):
            sys.exit(f"{name}: the sound files cannot be read.")
        report(begun - 1, SIGNALS.get(-code, f"the process ended with {code}"))
        seeds = range(begun, seeds.stop)
        for file, data in files.items():
            (folder / file).write_bytes(data)
    return int.from_bytes(failures[:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--cases", type=int, default=1000, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--keep", type=Path, help="a folder for the files of failed cases")
    given = parser.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}. The targets are {', '.join(TARGETS)}.")
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.targets or TARGETS:
            seeds = range(given.seed, given.seed + given.cases)
            failed += (count := fuzz(name, seeds, Path(scratch), given.keep))
            print(f"{name}: {len(seeds)} cases, {count} failed", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
