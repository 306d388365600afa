"""`peek` and `check` on rows of tokens."""

import os
import subprocess
import sys

import numpy as np
import pytest
from commands import report, run
from format_files import save
from typer.testing import CliRunner

import feedline as fl
from feedline.cli import app

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO = -100
PRELUDE = """
def texts(*cells, **options):
    return fl.source([{"text": cell} for cell in cells]).tokenize("bytes", **options)
def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
"""


@pytest.fixture
def target(module):
    """Names the pipeline that an expression gives."""
    return lambda expression: module(f"{PRELUDE}data = {expression}") + ":data"


def decoded(*arguments):
    """The lines from the first row's heading on."""
    text = run("peek", *arguments).stdout
    return [line for line in text[text.index("\nrow 0,") :].splitlines() if line]


def test_peek_marks_the_replies_of_a_chat(target):
    chats = "fl.source([{'messages': chat('Hi?', 'Two\\nlines')}])"
    lines = decoded(target(f"{chats}.tokenize({SMOL!r}, column='messages', loss_on='assistant')"))
    assert lines[-5:] == [
        r"│ <|im_start|>user\n",
        r"│ Hi?<|im_end|>\n",
        r"│ <|im_start|>assistant\n",
        r"│ ⟦Two\n⟧",
        r"│ ⟦lines<|im_end|>⟧\n",
    ]
    assert "⟦" not in "".join(lines[:-5])


def test_peek_shows_the_documents_and_the_padding_of_packed_rows(target):
    assert decoded(target("texts('abc', 'defgh').pack(7)")) == [
        "row 0, input_ids: 7 tokens, 5 with loss",
        "├─ document 1: 4 tokens",
        "│ a⟦bc<eos>⟧",
        "├─ document 2: 3 tokens",
        "│ d⟦ef⟧",
        "row 1, input_ids: 3 tokens, 2 with loss, 4 of padding",
        "├─ document 1: 3 tokens",
        "│ g⟦h<eos>⟧",
    ]


def test_peek_marks_the_predicted_token_of_shifted_labels(target):
    name = target("texts('abc', 'defgh').pack(7, shift=True)")
    assert decoded(name)[:6] == [
        "row 0, input_ids: 7 tokens, 6 with loss",
        "├─ document 1: 4 tokens",
        "│ a⟦bc<eos>⟧",
        "├─ document 2: 3 tokens",
        "│ d⟦ef⟧",
        "└─ the last token predicts ⟦g⟧",
    ]
    assert "Labels are shifted" in run("peek", name).stdout


def test_peek_trusts_the_plan_where_labels_fit_either_way(target):
    rows = "fl.source([{'input_ids': [97] * 4, 'labels': [-100, -100, 97, -100]}])"
    assert decoded(target(f"{rows}.pack(4, shift=True)"), "--tokenizer=bytes")[-1] == "│ aa⟦a⟧a"


@pytest.mark.parametrize(
    ("row", "lines"),
    [
        ({"labels": [NO, 99, 100]}, ["│ ab⟦c⟧", "└─ the last token predicts ⟦d⟧"]),
        ({"labels": [NO, 120, NO]}, ["│ abc", "row 0, labels: 1 token, 1 with loss", "│ ⟦x⟧"]),
        ({"labels": [120, 121]}, ["│ abc", "row 0, labels: 2 tokens, 2 with loss", "│ ⟦xy⟧"]),
        ({"labels": [NO, NO, NO]}, ["│ abc"]),
        ({"completion_mask": [0, 1, 1], "attention_mask": [1, 1, 0]}, ["│ a⟦b⟧"]),
        ({"labels": [NO, 98, 99], "attention_mask": [0, 1, 0]}, ["│ ⟦bc⟧"]),
    ],
    ids=["shifted", "masked", "target", "no loss", "masks", "loss on padding"],
)
def test_peek_reads_stored_labels_for_what_they_are(tmp_path, row, lines):
    path = save(tmp_path / "a.jsonl", [{"input_ids": [97, 98, 99], **row}])
    assert decoded(path, "--tokenizer=bytes")[1:] == lines


def test_peek_decodes_a_source_and_its_target(target):
    rows = "fl.source([{'a': 'one', 'b': 'uno'}, {'a': 'two', 'b': 'zwei'}])"
    name = target(
        f"{rows}.tokenize('bytes', column='a').tokenize('bytes', column='b', into='labels')"
    )
    assert decoded(name)[1::2] == ["│ one<eos>", "│ ⟦uno<eos>⟧", "│ two<eos>", "│ ⟦zwei<eos>⟧"]
    counts = report("check", name)["tokens"]
    assert (counts["input_ids"]["tokens"], counts["input_ids"]["loss_tokens"]) == (8, None)
    assert (counts["labels"]["tokens"], counts["labels"]["loss_tokens"]) == (9, 9)


def test_a_target_is_told_from_its_source_though_they_are_equally_long(target):
    rows = "fl.source([{'text': 'Bern', 'b': 'Bern'}, {'text': 'one', 'b': 'uno'}])"
    name = target(f"{rows}.tokenize('bytes').tokenize('bytes', column='b', into='labels')")
    assert decoded(name, "-n1")[1::2] == ["│ Bern<eos>", "│ ⟦Bern<eos>⟧"]
    assert list(report("check", name)["tokens"]) == ["input_ids", "labels"]


def test_renamed_labels_stay_with_their_ids(target):
    rows = "fl.source([{'q': 'a', 'text': 'b'}]).tokenize('bytes', prompt='q')"
    name = target(f"{rows}.rename({{'input_ids': 'x', 'labels': 'y'}})")
    assert decoded(name) == ["row 0, x: 3 tokens, 2 with loss", "│ a⟦b<eos>⟧"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["peek", "check"])
def test_ids_of_two_vocabularies_draw_a_warning(target, command):
    name = target(f"fl.concat([texts('a'), fl.source([{{'text': 'a'}}]).tokenize({SMOL!r})])")
    assert "different vocabularies" in run(command, name).stderr


@pytest.mark.slow
def test_both_sides_of_a_preference_pair_are_shown_and_counted(target):
    rows = "fl.source([{'chosen': chat('Hi?', 'Hello'), 'rejected': chat('Hi?', 'Go away')}])"
    for side in ("chosen", "rejected"):
        rows += f".tokenize({SMOL!r}, column='{side}', into='{side}_ids', loss_on='assistant')"
    name = target(rows)
    assert [line for line in decoded(name) if "⟦" in line] == [
        r"│ ⟦Hello<|im_end|>⟧\n",
        r"│ ⟦Go away<|im_end|>⟧\n",
    ]
    counts = report("check", name)["tokens"]
    assert {side: each["loss_tokens"] for side, each in counts.items()} == {
        "chosen_ids": 2,
        "rejected_ids": 3,
    }


def test_peek_keeps_a_character_whole_unless_the_row_cuts_it(target):
    lines = decoded(target("texts('日本語').pack(7)"))
    assert lines[2::3] == [r"│ ⟦日本\xe8⟧", r"│ \xaa⟦\x9e<eos>⟧"]


def test_no_text_can_pass_for_a_mark_or_reach_the_terminal(target):
    hostile = "\x1b[2J\x9b\u202e\r[red]:smile:⟦x⟧\nrow 9, input_ids"
    assert decoded(target(f"texts({hostile!r})"))[1:] == [
        r"│ \x1b[2J\x9b\u202e\r[red]:smile:\u27e6x\u27e7\n",
        "│ row 9, input_ids<eos>",
    ]


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_colour_as_well_as_marks(target, no_colour):
    variables = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_colour or None}
    text = CliRunner().invoke(app, ["peek", target("texts('ab').pack(3)")], env=variables).stdout
    assert ("a⟦b<eos>⟧" if no_colour else "a\x1b[30;42m⟦b<eos>⟧\x1b[0m") in text


@pytest.mark.slow
def test_a_pipe_without_unicode_gets_plain_marks(target):
    command = [sys.executable, "-m", "feedline", "peek", target("texts('aé').pack(4)")]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert rb"| a[[\xe9<eos>]]" in done.stdout, done.stderr


def test_peek_leaves_out_the_middle_of_a_long_document(target):
    assert decoded(target("texts('abcdefghi').pack(10)"), "--max-tokens=4")[2:] == [
        "│ a⟦b⟧",
        "┆ 6 tokens not shown, 6 with loss",
        "│ ⟦i<eos>⟧",
    ]


@pytest.mark.parametrize("lanes", [1, 3])
def test_peek_shows_the_first_rows_of_a_loader(target, lanes):
    rows = "texts(*map(str, range(99))).shuffle().repeat()"
    name = target(f"fl.Loader({rows}, 5, seed=7, lanes={lanes}, collate=list)")
    found = report("peek", name)
    with sys.modules[name.partition(":")[0]].data as loader:
        first = next(iter(loader))
    assert found["first_rows"] == first
    assert [row["input_ids"]["documents"][0]["spans"] for row in found["decoded"]] == [
        [{"text": f"{bytes(row['input_ids'][:-1]).decode()}<eos>", "loss": False}] for row in first
    ]


def test_stored_ids_are_numbers_until_a_tokenizer_is_named(target, tmp_path):
    name = target("fl.source([{'input_ids': [104, 105, 33]}]).pack(4, pad_id=7).cache('cache')")
    assert "Pass --tokenizer" in run("peek", name).stdout
    assert decoded(name)[::2] == [
        "row 0, input_ids: 3 tokens, 2 with loss, 1 of padding",
        "│ 104 ⟦105 33⟧",
    ]
    assert decoded(name, "--tokenizer=bytes")[-1] == "│ h⟦i!⟧"
    words = save(tmp_path / "a.txt", "words")
    assert "found no ids" in run("peek", words, "--tokenizer=bytes", status=2).stderr


def save_ids(path, ids, dtype="uint16"):
    np.array(ids, dtype).tofile(path)
    return path


@pytest.mark.parametrize("shift", [False, True])
def test_peek_decodes_the_documents_and_windows_of_a_token_file(target, tmp_path, shift):
    path = save_ids(tmp_path / "a.bin", [*b"abc", 256, *b"defgh", 256])
    options = [path, "--format=tokens", "--dtype=uint16", "--eos=256"]
    assert decoded(*options)[1] == "│ 97 98 99 256"
    options.append("--tokenizer=bytes")
    assert decoded(*options)[1::2] == ["│ abc<eos>", "│ defgh<eos>"]
    packed = target(f"texts('abc', 'defgh').pack(7, shift={shift})")
    assert decoded(*options, "--length=7", *["--shift"] * shift) == decoded(packed)
    assert 'format="tokens"' in run("peek", path, "--length=7", status=2).stderr


@pytest.mark.parametrize("length", [[], ["--length=4"]])
def test_check_counts_token_files_and_names_each_damaged_one(tmp_path, length):
    save_ids(tmp_path / "a.bin", [5, 6, 9, 7, 8, 9], "int32")
    odd = save(tmp_path / "b.bin", bytes(7))
    negative = save_ids(tmp_path / "c.bin", [-3, 9], "int32")
    save_ids(tmp_path / "d.bin", [11, 9], "int32")
    options = ["--format=tokens", "--dtype=int32", "--eos=9", *length]
    found = report("check", tmp_path, *options, status=1)
    assert [problem["file"] for problem in found["problems"]] == [str(odd), str(negative)]
    counts = found["tokens"]["input_ids"]
    assert (found["files"], found["rows"], counts["tokens"], counts["largest_id"]) == (4, 3, 8, 11)
    assert (counts["padding"], counts["loss_tokens"]) == ((4, 4) if length else (0, None))
    assert report("check", odd, *options, status=1)["rows"] == 0
    assert report("check", negative, *options, status=1)["rows"] == 0


def test_groups_are_shown_and_their_padding_is_counted(target):
    name = target("texts('a', 'abcdefg', 'abc').batch_by_length('input_ids', max_total=8)")
    assert sorted(decoded(name)[1::2]) == ["│ a<eos>", "│ abc<eos>", "│ abcdefg<eos>"]
    found = report("check", name)
    assert (found["rows"], found["tokens"]["input_ids"]["padding"]) == (3, 2)


def untidy_documents(count):
    rng = np.random.default_rng(0)
    rows = []
    for length in rng.geometric(0.05, count) - 1:
        ids = rng.integers(1, 900, length)
        labels = np.where(rng.random(length) < rng.random() - 0.3, ids, NO)
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return rows


def percentiles(lengths):
    figures = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf").tolist()
    named = dict(zip(["min", "p50", "p90", "p99", "max"], figures, strict=True))
    return {"count": len(lengths), "mean": pytest.approx(np.mean(lengths)), **named}


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize(
    "how", ["'concat'", "'whole', too_long='truncate'", "'whole', too_long='skip'"]
)
def test_check_counts_what_packed_rows_hold(target, tmp_path, how, shift):
    documents = untidy_documents(700)
    save(tmp_path / "a.jsonl", documents)
    name = target(f"fl.read('a.jsonl').shuffle().pack(32, shift={shift}, mode={how})")
    found = report("check", name, "--seed=3")
    rows = list(sys.modules[name.partition(":")[0]].data.rows(3))
    ids, labels = (np.array([row[column] for row in rows]) for column in ("input_ids", "labels"))
    lengths = [len(row["input_ids"]) for row in documents]
    counts = found["tokens"]["input_ids"]
    assert (found["rows"], found["complete"]) == (len(rows), True)
    assert found["documents"] == percentiles(lengths)
    assert counts["lengths"] == percentiles((ids > 0).sum(1))
    assert (counts["tokens"], counts["padding"]) == ((ids > 0).sum(), (ids == 0).sum())
    assert counts["loss_tokens"] == (labels != NO).sum()
    assert counts["rows_without_loss"] == (labels == NO).all(1).sum() > 0
    assert counts["largest_id"] == ids.max()
    long = sum(length > 32 for length in lengths)
    assert (found["truncated"], found["skipped"]) == (
        long * ("trunc" in how),
        long * ("skip" in how),
    )
    if "trunc" in how:
        assert counts["document_lengths"] == percentiles([min(n, 32) for n in lengths if n])


def test_check_counts_the_padding_of_a_loaders_batches(target, tmp_path):
    documents = untidy_documents(333)
    path = save(tmp_path / "a.jsonl", documents)
    batches = fl.Loader(fl.read(path).shuffle(), 10, seed=5)
    padding = sum((batch["attention_mask"] == 0).sum() for batch in batches)
    counts = report("check", target("fl.Loader(fl.read('a.jsonl').shuffle(), 10, seed=5)"))
    assert counts["tokens"]["input_ids"]["padding"] == padding
    assert report("check", path)["tokens"] == {
        "input_ids": counts["tokens"]["input_ids"] | {"padding": 0}
    }
    assert counts["tokens"]["input_ids"]["lengths"] == percentiles(
        [len(row["labels"]) for row in documents]
    )


def test_check_prints_its_counts(target):
    text = run("check", target("texts('abc', 'defghijkl', max_length=6).pack(8)")).stdout
    assert (
        "input_ids: 10 tokens, 7 with loss (70.0%), 0 rows without any, 6 of padding (37.5%)"
        in text
    )
    assert "documents before pack │     2 │    5 │   4 │   4 │   6 │   6 │   6 │" in text
    assert text.endswith("tokenize: 1 truncated\n2 rows, no problems.\n")


def test_check_gives_each_sources_share_of_a_mix(target):
    sources = "{'short': texts(*['a'] * 999), 'long': texts(*['b' * 29] * 999)}"
    name = target(f"fl.sample({sources}, [0.25, 0.75], unit='tokens', until='never').pack(40)")
    sources = report("check", name, "--rows=300")["sources"]
    assert (sources["short"]["tokens"], sources["long"]["tokens"]) == (3000, 9000)
    assert "source long: 300 rows, 9,000 tokens (75.0%)" in run("check", name, "-n300").stdout


def test_an_endless_pipeline_needs_a_limit(target):
    name = target("texts('abc').repeat().pack(8)")
    assert "--rows or --seconds" in run("check", name, status=2).stderr
    found = report("check", name, "--rows=100")
    assert (found["rows"], found["complete"]) == (100, False)
    assert found["tokens"]["input_ids"]["tokens"] == 800
    assert run("check", name, "--seconds=0").stdout.endswith("The first 64 rows, no problems.\n")


def test_check_names_the_row_on_which_a_pipeline_fails(target, tmp_path):
    save(tmp_path / "a.jsonl", '{"text": "a"}\n{\n{"text": "b"}\n')
    (problem,) = report("check", target("fl.read('a.jsonl')"), status=1)["problems"]
    assert "a.jsonl, line 2" in problem["reason"]


def test_check_lists_the_rows_that_a_pipeline_lets_pass(target):
    rows = "fl.source([{'n': n} for n in (1, 0, 2)])"
    found = report(
        "check", target(f"{rows}.map(lambda r: {{'input_ids': [4 // r['n']]}}, on_error='mask')")
    )
    assert (found["rows"], found["tokens"]["input_ids"]["tokens"]) == (2, 2)
    assert "ZeroDivisionError" in found["errors"][0]
    printed = run("check", target(f"{rows}.map(lambda r: {{'n': 4 // r['n']}}, on_error='skip')"))
    assert printed.stdout.endswith("2 rows, 1 more skipped or masked, no problems.\n")


@pytest.mark.parametrize(("largest", "status"), [(256, 0), (257, 1)])
def test_check_finds_stored_ids_that_the_tokenizer_of_a_mix_lacks(target, largest, status):
    mix = f"fl.concat([texts('a'), fl.source([{{'input_ids': [1, {largest}]}}])]).pack(8)"
    problems = report("check", target(mix), status=status)["problems"]
    assert ["has the id 257, which bytes lacks" in each["reason"] for each in problems] == [
        1
    ] * status


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ("[{'input_ids': [1], 'labels': [-100]}]", "No token of input_ids gets loss"),
        ("[]", "no rows"),
    ],
)
def test_check_fails_a_pipeline_with_nothing_to_learn(target, rows, reason):
    assert reason in run("check", target(f"fl.source({rows})"), status=1).stdout


def test_cells_of_any_kind_are_counted_if_they_hold_ids(target):
    cells = "[[1, 2], None, 'text', (3,), __import__('numpy').arange(4), [[1], [2, 3]], [0.5], []]"
    name = target(f"fl.source([{{'input_ids': cell}} for cell in {cells}] + [{{'other': 1}}])")
    found = report("check", name)
    assert (found["rows"], found["tokens"]["input_ids"]["lengths"]) == (
        9,
        percentiles([2, 1, 4, 0]),
    )
    assert [bool(row) for row in report("peek", name)["decoded"]] == [
        True,
        False,
        False,
        True,
        True,
    ]


def test_options_that_do_not_apply_are_refused(target, tmp_path):
    name, path = target("texts('a')"), save(tmp_path / "a.txt", "a")
    assert "--window is for --shuffle" in run("check", name, "--window=5", status=2).stderr
    assert "--rows is for a pipeline" in run("check", path, "--rows=5", status=2).stderr
