import io
import os
import subprocess
import sys
import wave

import pytest
from commands import report, run
from format_files import jsonl, parquet, people, save, shards, tar
from PIL import Image

import feedline as fl

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: train/*}
  - {split: test, path: test/*}
---
"""


def png(colour):
    out = io.BytesIO()
    Image.new("RGB", (12, 12), colour).save(out, "PNG")
    return out.getvalue()


def colours(path):
    with Image.open(path) as sheet:
        return {colour for count, colour in sheet.getcolors(1 << 20) if count > 10_000}


def test_peek_shows_sizes_schema_and_first_rows(tmp_path):
    rows = shards(tmp_path, "parquet", [3, 4])
    found = report("peek", tmp_path, "-n", 2)
    assert found["columns"] == {"id": "int64", "text": "string", "score": "double"}
    assert found["first_rows"] == rows[:2]
    assert (found["files"], found["rows"], found["rows_are_exact"]) == (2, 7, True)
    assert found["bytes"] == sum(path.stat().st_size for path in tmp_path.iterdir())
    text = run("peek", tmp_path).stdout
    assert all(word in text for word in ("2 parquet files", "7 rows", "score", "double", "café4"))


def test_peek_shows_a_wide_table_with_a_line_a_column(tmp_path):
    text = run("peek", save(tmp_path / "a.csv", [{f"name{n}": n for n in range(40)}])).stdout
    assert any("name39" in line and "int64" in line for line in text.splitlines())


def test_peek_lists_splits_and_shows_the_one_asked_for(tmp_path):
    save(tmp_path / "README.md", CARD)
    save(tmp_path / "train/a.jsonl", people(2))
    save(tmp_path / "test/a.jsonl", people(1, 5))
    found = report("peek", tmp_path)
    assert (found["splits"], found["first_rows"]) == ({"default": ["train", "test"]}, people(2))
    assert report("peek", tmp_path, "--split", "test")["first_rows"] == people(1, 5)
    assert "train (shown), test" in run("peek", tmp_path).stdout


def test_the_options_of_read_are_taken(tmp_path):
    path = save(tmp_path / "a.dat", "é\t1,500\t2\n".encode("cp850"))
    options = ["--format=csv", "--encoding=cp850", r"--delimiter=\t", "--decimal=,"]
    options += ["--header=a,b,c", "--type", "c=str", "--column=b", "--column=c"]
    assert report("peek", path, *options)["first_rows"] == [{"b": 1.5, "c": "2"}]


def test_control_characters_and_markup_never_reach_the_terminal(tmp_path):
    hostile = "\x1b[2J\x9b\u202e\r[red]:smile:"
    path = save(tmp_path / "a\x1b.jsonl", jsonl([{hostile: hostile}] * 40) + b'"\\u001b"')
    peeked, checked = (
        run("peek", path, "--column=absent", status=2),
        run("check", path, status=1),
    )
    shown = run("peek", save(tmp_path / "b.jsonl", [{hostile: hostile}]))
    assert shown.stdout.count(r"\x1b[2J\x9b\u202e\r[red]:smile:") == 2
    assert r"a\x1b.jsonl, line 41" in checked.stdout
    assert not set("\x1b\x9b\u202e\r") & set(peeked.output + checked.output + shown.output)


def test_json_output_is_strict_whatever_the_values(tmp_path):
    path = save(tmp_path / "a.parquet", [{"x": float("nan"), "blob": bytes(99)}])
    assert report("peek", path)["first_rows"] == [{"x": "nan", "blob": "<99 bytes>"}]


@pytest.mark.parametrize("command", ["peek", "check"])
def test_an_error_is_one_message_and_status_2(tmp_path, command):
    result = run(command, tmp_path / "absent", status=2)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert "does not exist" in report(command, tmp_path / "absent", status=2)["error"]


def test_a_warning_is_shown_once(tmp_path):
    path = save(tmp_path / "a.txt", "café\n".encode("cp1252"))
    assert run("check", path).stderr.count("Windows-1252") == 1
    assert len(report("check", path)["warnings"]) == 1


@pytest.mark.parametrize("extension", ["jsonl.gz", "csv", "parquet"])
def test_check_passes_sound_data(tmp_path, extension):
    shards(tmp_path, extension, [3, 9])
    assert run("check", tmp_path).stdout == "2 files, 12 sound rows, no problems.\n"


def test_check_lists_every_bad_line_and_file(tmp_path):
    lines = save(tmp_path / "a.jsonl.gz", b'{"n": 1}\n{\n' * 150)
    cut = save(tmp_path / "b.jsonl.gz", people(50))
    cut.write_bytes(cut.read_bytes()[:-9])
    save(tmp_path / "c.jsonl.gz", people(2))
    found = report("check", tmp_path, status=1)
    assert (found["ok"], found["files"], found["rows"]) == (False, 3, 152)
    places = [(problem["file"], problem.get("line")) for problem in found["problems"]]
    assert places == [(str(cut), None), *((str(lines), n) for n in range(2, 301, 2))]
    text = run("check", tmp_path, "--most", 1, status=1).stdout
    assert f"{lines}, line 2: not valid JSON (unexpected end).\n... and 149 more" in text
    assert f"{cut}: the gzip stream is cut short" in text
    assert "151 problems" in text


def test_check_holds_each_file_to_the_types_of_all(tmp_path):
    for number in range(9):
        save(tmp_path / f"{number}.csv", "n\nword\n" if number == 1 else "n\n1\n")
    (problem,) = report("check", tmp_path, status=1)["problems"]
    assert (problem["file"], problem["line"]) == (str(tmp_path / "1.csv"), 2)


def test_check_reads_the_pages_of_tables_and_not_only_their_footers(tmp_path):
    data = parquet(people(4))
    save(tmp_path / "a.parquet", data[:8] + bytes(40) + data[48:])
    save(tmp_path / "b.parquet", data[:-9])
    save(tmp_path / "c.parquet", data)
    found = report("check", tmp_path, status=1)
    assert sorted(problem["file"][-9:] for problem in found["problems"]) == [
        "a.parquet",
        "b.parquet",
    ]
    assert found["rows"] == 4


def test_check_covers_all_splits(tmp_path):
    save(tmp_path / "README.md", CARD)
    save(tmp_path / "train/a.jsonl", people(2))
    save(tmp_path / "test/a.jsonl", "{")
    assert report("check", tmp_path, status=1)["files"] == 2
    assert report("check", tmp_path, "--split=train")["ok"]


def test_check_decodes_the_images_and_sounds_that_a_table_names(tmp_path):
    save(tmp_path / "good.png", png("red"))
    save(tmp_path / "cut.png", png("red")[:45])
    with wave.open(str(tmp_path / "good.wav"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    lines = ["image,sound", "good.png,good.wav", "cut.png,good.wav", "good.png,absent.wav"]
    table = save(tmp_path / "table.csv", "\n".join(lines))
    assert report("check", table)["ok"]
    found = report("check", table, "--images=image", "--audio=sound", status=1)
    assert [problem["line"] for problem in found["problems"]] == [3, 4]
    assert "cut.png" in found["problems"][0]["reason"]
    assert "absent.wav" in found["problems"][1]["reason"]
    assert "no column 'img'" in run("check", table, "--images=img", status=2).stderr


def test_check_decodes_a_tree_and_a_shard(tmp_path):
    save(tmp_path / "tree/cat/1.png", png("red"))
    bad = save(tmp_path / "tree/dog/2.png", "no image")
    (problem,) = report("check", tmp_path / "tree", "--images=path", status=1)["problems"]
    assert problem["file"] == str(bad)
    shard = save(tmp_path / "a.tar", tar([("a.png", png("red")), ("b.png", b"no image")]))
    assert "a.tar, sample 'b': " in run("check", shard, "--images=png", status=1).stdout


def test_peek_saves_a_contact_sheet_of_stored_images(tmp_path):
    shard = save(tmp_path / "a.tar", tar((f"{c}.png", png(c)) for c in ("red", "blue", "lime")))
    run("peek", shard, "--sheet", tmp_path / "sheet.png", "--batch-size", 2)
    assert colours(tmp_path / "sheet.png") - {(255, 255, 255)} == {(255, 0, 0), (0, 0, 255)}
    table = save(tmp_path / "a.csv", people(2))
    assert "--images" in run("peek", table, "--sheet", tmp_path / "none.png", status=2).stderr


def test_peek_saves_a_contact_sheet_of_what_a_pipeline_gives(tmp_path, module):
    save(tmp_path / "tree/cat/1.png", png("red"))
    name = module("train = fl.read('tree').decode_image('path', into='image', size=8)")
    found = report("peek", f"{name}:train", "--sheet", "sheet.png")
    assert found["columns"]["image"] == "uint8[8][8][3]"
    assert (255, 0, 0) in colours(tmp_path / "sheet.png")


JOB = """
rows = fl.source([{"n": n} for n in range(100)]).filter(lambda row: row["n"] % 2)
endless = rows.repeat()
number = 3
def loader():
    return fl.Loader(rows, 10)
"""


def test_bench_runs_an_epoch_and_prints_the_stats(module):
    name = module(JOB)
    text = run("bench", f"{name}:rows", "--batch-size", 5).stdout
    assert "10 steps in" in text
    assert "filter" in text
    found = report("bench", f"{name}.py:loader")
    assert (found["steps"], found["stats"]["rows"]) == (5, 50)
    assert found["rows_per_second"] == pytest.approx(40 / found["seconds"])


def test_bench_plays_one_rank_of_a_job(module, tmp_path):
    size = save(tmp_path / "a.jsonl", jsonl(people(40))).stat().st_size
    name = module("rows = fl.read('a.jsonl')")
    options = ("bench", f"{name}:rows", "--world-size", 4, "--rank", 3, "--batch-size", 2)
    found = report(*options)
    assert (found["rank"], found["world_size"], found["steps"]) == (3, 4, 5)
    assert found["bytes_read"] > found["stats"]["bytes_read"] == size
    assert found["requests"] > found["stats"]["requests"] > 0
    assert found["job_rows_per_second"] == pytest.approx(4 * found["rows_per_second"])
    assert found["cpu_seconds"] > 0 < found["peak_memory_bytes"]
    assert "Rank 3 of 4" in run(*options).stdout


@pytest.mark.parametrize(
    ("pipeline", "lanes", "recommended", "advice"),
    [
        ("text.repeat()", 1, 6, "shared work for all of them. Use lanes=6."),
        ("text.repeat()", 4, 6, "up to 3.0 times its share. A new run may use lanes=6."),
        ("text.repeat()", 12, 12, "The work is divided"),
        ("text", 1, 1, "Pass index= to read, or add repeat() and use lanes=6."),
        ("text.filter(bool).take(9)", 1, 1, "Run it once with cache()."),
        ("text.map_batches(lambda b: b, batch_rows=4)", 1, 1, "Run it once with cache(), or add"),
        ("fl.source([{'n': 1}] * 9)", 1, 1, "without lanes"),
    ],
)
def test_bench_says_what_would_divide_a_job(module, tmp_path, pipeline, lanes, recommended, advice):
    save(tmp_path / "a.jsonl", jsonl(people(40)))
    name = module(f"text = fl.read('a.jsonl')\nrows = {pipeline}")
    options = ("--world-size=6", f"--lanes={lanes}", "--steps=1", "--batch-size=1")
    found = report("bench", f"{name}:rows", *options)
    assert found["recommended_lanes"] == recommended
    assert advice in found["recommendation"]


def test_bench_stops_an_endless_pipeline(module):
    name = module(JOB)
    assert report("bench", f"{name}:endless", "--steps", 7)["steps"] == 7
    assert report("bench", f"{name}:endless", "--seconds", 0)["steps"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{}"], "Expected module:name"),
        (["absent_{}:rows"], "There is no module"),
        (["{}:row"], "Its pipelines are 'rows', 'endless'"),
        (["{}:number"], "but it gives int"),
        (["{}:loader", "--workers=1"], "has its own 'workers'"),
        (["{}:rows", "--executor=fibres"], "executor must be"),
        (["{}:rows", "--rank=1"], "--rank needs --world-size"),
        (["{}:rows", "--world-size=2", "--rank=2"], "rank"),
        (["{}:rows", "--world-size=2", "--lanes=2"], "the pipeline ends"),
    ],
)
def test_bench_says_what_is_wrong_with_its_target(module, arguments, message):
    name = module(JOB)
    assert message in run("bench", *(each.format(name) for each in arguments), status=2).stderr


def test_the_version_is_shown():
    assert run("--version").stdout == f"feedline {fl.__version__}\n"


@pytest.mark.slow
def test_the_module_runs_and_shows_progress_on_a_terminal(tmp_path):
    path = save(tmp_path / "a.jsonl", jsonl(people(3)) + b"{")
    done = subprocess.run(
        [sys.executable, "-m", "feedline", "check", path],
        capture_output=True,
        text=True,
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"},
    )
    assert done.returncode == 1
    assert "line 4: not valid JSON" in done.stdout
    assert "3 rows" in done.stdout
