"""The main job, on text that every Python has: its own source, and its documentation strings."""

import ast
import json
import sysconfig
import tempfile
import time
import warnings
from itertools import islice
from pathlib import Path

from rich.console import Console
from rich.progress import track

import feedline as fl

LENGTH, ROWS_A_STEP, STEPS = 2048, 12, 1500
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
say = Console(highlight=False, markup=False).print


def write_corpus(folder):
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*library.glob("*.py"), *library.glob("[a-km-r]*/*.py")]
    with open(folder / "code.jsonl", "w") as code, open(folder / "prose.jsonl", "w") as prose:
        for path in sorted(paths):
            source = path.read_text(errors="replace")
            print(json.dumps({"text": source}), file=code)
            with warnings.catch_warnings(action="ignore"):
                nodes = ast.walk(ast.parse(source))
            for node in nodes:
                if isinstance(node, DOCUMENTED) and (text := ast.get_docstring(node)):
                    print(json.dumps({"text": text}), file=prose)


def build(folder, tokenizer):
    # Weights count rows, so packing each source first makes them count tokens.
    sources = {
        name: fl.read(folder / f"{name}.jsonl").shuffle().tokenize(tokenizer).pack(LENGTH)
        for name in ("code", "prose")
    }
    return fl.sample(sources, {"code": 0.9, "prose": 0.1}, until="never")


def rows_of(batches):
    return sorted(row.tobytes() for batch in batches for row in batch["input_ids"])


def main(folder):
    write_corpus(folder)
    try:
        pipeline = build(folder, "openai-community/gpt2")
    except fl.NotFoundError:
        say('GPT-2\'s tokenizer cannot be downloaded, so the built-in "bytes" takes its place.\n')
        pipeline = build(folder, "bytes")
    say(pipeline.explain(), end="\n\n")

    with fl.Loader(pipeline, ROWS_A_STEP) as loader:
        start = time.perf_counter()
        batches = track(islice(loader, STEPS), "One rank", total=STEPS)
        tokens = sum(batch["input_ids"].size for batch in batches)
        say(f"{tokens:,} tokens, {tokens / (time.perf_counter() - start):,.0f} a second.")
        saved = json.dumps(loader.state_dict())
        unbroken = [rows_of([batch]) for batch in islice(loader, 20)]
    say(f"Stopped after step {STEPS:,}, with a state of {len(saved):,} bytes.")

    shares = []
    for rank in range(3):
        with fl.Loader(pipeline, ROWS_A_STEP // 3, rank=rank, world_size=3) as loader:
            loader.load_state_dict(json.loads(saved))
            shares.append(list(islice(loader, 20)))
    if [rows_of(step) for step in zip(*shares, strict=True)] != unbroken:
        raise SystemExit("The resumed steps differ from those of the unbroken run.")
    say("Resumed on three ranks: the next 20 steps match the unbroken run, row for row.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
