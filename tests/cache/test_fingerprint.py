"""A cache is never stale in silence, and is not made again for nothing."""

import functools
import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models

import feedline as fl

ROWS = [{"n": n, "text": "ab"} for n in range(6)]


def check_noticed(folder, make, variants=(1, 2)):
    """Each variant gets a cache of its own rows, and finds that again."""
    seen = set()
    for variant in variants * 2:
        pipeline = make(variant)
        rows = list(pipeline.cache(folder).rows())
        assert rows == list(pipeline.rows())
        seen.add(repr(rows))
    assert len(seen) == len(list(folder.iterdir())) == len(variants)


def defined(code):
    scope = {"__name__": "script"}
    exec(code, scope)
    return scope["f"]


@pytest.mark.parametrize(
    "code",
    [
        "def f(row): return {'x': VALUE}",
        "def f(row, x=VALUE): return {'x': x}",
        "def f(row, *, x=VALUE): return {'x': x}",
        "X = {'deep': [VALUE]}\ndef f(row): return {'x': X['deep']}",
        "X = VALUE\ndef f(row): return {'x': [X for _ in 'a']}",
        "def g(n): return g(n - 1) if n else VALUE\ndef f(row): return {'x': g(2)}",
        "def make(x): return lambda row: {'x': x}\nf = make(VALUE)",
        "import functools\nf = functools.partial(lambda x, row: {'x': x}, VALUE)",
        "import functools\n@functools.cache\ndef g(): return VALUE\nf = lambda row: {'x': g()}",
        "import contextlib\n@contextlib.contextmanager\ndef g(): yield VALUE\n"
        "def f(row):\n with g() as x: return {'x': x}",
        "class F:\n def __call__(self, row): return {'x': self.x}\nf = F(); f.x = VALUE",
        "class A:\n x = property(lambda self: VALUE)\n"
        "class B(A):\n def run(self, row): return {'x': self.x}\nf = B().run",
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n x: int = VALUE\n"
        "def f(row): return {'x': C().x}",
        "import enum\nclass E(enum.Enum):\n A = VALUE\ndef f(row): return {'x': E.A.value}",
        "import re\nR = re.compile('aVALUE')\ndef f(row): return {'x': R.pattern}",
        "import numpy\nA = numpy.zeros(5000); A[2500] = VALUE\ndef f(row): return {'x': A.sum()}",
        "import torch\nM = torch.nn.Linear(1, 1, bias=False); M.weight.data.fill_(VALUE)\n"
        "def f(row): return {'x': M(torch.ones(1)).item()}",
        "import logging, threading\nL, G = threading.Lock(), logging.getLogger('a')\n"
        "def f(row):\n with L: G.debug('');  return {'x': VALUE}",
    ],
)
def test_a_change_in_a_function_or_in_what_it_uses_is_noticed(tmp_path, code):
    check_noticed(tmp_path, lambda n: fl.source(ROWS).map(defined(code.replace("VALUE", str(n)))))


def test_values_that_are_equal_but_of_other_types_are_told_apart(tmp_path):
    values = (1, 1.0, True, "1", b"1", [1], (1,), {1: 1})
    check_noticed(tmp_path, lambda value: fl.source(ROWS).map(lambda row: {"x": value}), values)


def test_comments_and_line_numbers_do_not_count(tmp_path):
    for code in ("def f(row): return row", "\n\ndef f(row):\n    # Keep it.\n    return (row)"):
        fl.source(ROWS).map(defined(code)).cache(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda n: fl.source([*ROWS, {"n": n}]),
        lambda n: fl.source(pd.DataFrame({"n": [0, n]})),
        lambda n: fl.source(pa.table({"n": [0, 1, 2]}).slice(n, 1)),
        lambda n: fl.source({"n": np.array([0, n])}),
        lambda n: fl.source(lambda: [*ROWS * 20, {"n": n}]),
        lambda n: fl.source(ROWS).take(n),
        lambda n: fl.source(ROWS).shuffle(3 * n),
        lambda n: fl.source(ROWS).filter(pc.field("n") > n),
        lambda n: fl.source(ROWS).rename({"n": f"n{n}"}),
        lambda n: fl.source(ROWS).split([0.5, 0.5])[n - 1],
        lambda n: fl.source(ROWS).tokenize("bytes", eos=n),
        lambda n: fl.source(ROWS).tokenize("bytes").pack(7, pad_id=n),
        lambda n: fl.sample([fl.source(ROWS), fl.source(ROWS[:1])], [n, 1]),
        lambda n: fl.source(ROWS).map_batches(lambda b: {"x": b["n"][:1]}, batch_rows=n),
        lambda n: fl.source(ROWS).map_batches(fl.source(ROWS[n:]).fit(fl.Scale(["n"]))),
    ],
)
def test_a_change_in_a_source_or_in_a_step_is_noticed(tmp_path, make):
    check_noticed(tmp_path, make)


def test_a_tokenizer_that_changed_under_the_same_name_is_noticed(tmp_path):
    def make(n):
        tokenizer = Tokenizer(models.WordLevel({"?": 0, "ab": n, "cd": 3 - n}, unk_token="?"))
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return fl.source(ROWS).tokenize(tmp_path / "tokenizer.json", eos=False)

    check_noticed(tmp_path / "cache", make)


def test_a_cache_of_a_cache_follows_the_first(tmp_path):
    check_noticed(tmp_path / "b", lambda n: fl.source(ROWS).take(n).cache(tmp_path / "a").skip(0))


def write(path, n):
    """Files of one size, whose times differ however coarse the clock is."""
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"n": [n]}), path)
    else:
        path.write_text(json.dumps({"n": n}))
    os.utime(path, (n, n))
    return path


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_file_that_changed_but_kept_its_size_is_noticed(tmp_path, name):
    check_noticed(tmp_path / "cache", lambda n: fl.read(write(tmp_path / name, n)))


def test_a_file_that_changed_after_it_was_listed_is_noticed(tmp_path):
    pipeline = fl.read(write(tmp_path / "rows.jsonl", 1))
    check_noticed(tmp_path / "cache", lambda n: write(tmp_path / "rows.jsonl", n) and pipeline)


def test_the_arguments_of_read_count(tmp_path):
    path = write(tmp_path / "rows.jsonl", 1)
    check_noticed(tmp_path / "cache", lambda kind: fl.read(path, types={"n": kind}), (int, float))


def test_a_file_that_a_generator_names_is_watched(tmp_path):
    path = tmp_path / "rows.jsonl"

    def rows():
        yield from ROWS * 20
        yield json.loads(path.read_text())

    check_noticed(tmp_path / "cache", lambda n: write(path, n) and fl.source(rows))


def test_what_cannot_be_looked_into_needs_a_key_which_then_stands_for_the_code(tmp_path):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        lock = threading.Lock()

        def ask(value, row):
            with lock:
                return {"x": database.execute("select ?", [value]).fetchone()[0]}

        def first(value, rows=6, **key):
            pipeline = fl.source(ROWS[:rows]).map(functools.partial(ask, value))
            return next(pipeline.cache(tmp_path, **key).rows())["x"]

        with pytest.raises(fl.ArgumentError, match=re.escape("sqlite3.Connection") + ".*Pass key="):
            first(1)
        assert [first(1, key="v1"), first(2, key="v1"), first(2, key="v2")] == [1, 1, 2]
        assert first(3, rows=5, key="v1") == 3


@pytest.mark.slow
def test_it_is_the_same_in_every_process_and_follows_the_users_modules(tmp_path):
    script = """
import feedline as fl, cleaning

def late(row):
    from extra import value
    return {**row, "y": value()}

rows = fl.source([{"text": "a b"}]).map(lambda row: cleaning.clean(row)).map(late)
print(*next(rows.cache("cache").rows()).values())
"""

    def run(x, y, hash_seed):
        (tmp_path / "cleaning.py").write_text(
            f"STOP = set('abcdefgh')\ndef clean(row): return {{'x': len(STOP) * {x}}}"
        )
        (tmp_path / "extra.py").write_text(f"def value(): return {y}")
        env = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        command = [sys.executable, "-B", "-c", script]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    assert [run(1, 1, 1), run(1, 1, 2), run(2, 1, 1), run(2, 2, 1)] == [
        "8 1",
        "8 1",
        "16 1",
        "16 2",
    ]
    assert len(list((tmp_path / "cache").iterdir())) == 3
