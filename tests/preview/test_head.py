"""`head`, and how it and a pipeline show in a terminal and in a notebook."""

import base64
import io
import itertools
import json
import pickle
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from data import KINDS, documents, stored, untidy
from format_files import save
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import encoded, flat, tone, write_table
from PIL import Image
from video_files import filmed

import feedline as fl
from feedline.preview import thumbnails
from feedline.preview.cells import escaped

RED = np.full((20, 30, 3), (255, 0, 0), np.uint8)
NASTY = "<img src=x onerror=f()>$a^2$ \\(b\\) [red]:cat:\x1b[2J\u202e"
OWN_TAGS = {"div", "table", "thead", "tbody", "tr", "th", "td", "code", "img", "p"}


class Page(HTMLParser):
    """What a browser would make of an object's HTML."""

    def __init__(self, shown):
        super().__init__()
        self.open, self.tags, self.pictures, self.code, self.prose = [], set(), [], [], []
        self.feed(shown._repr_html_())
        self.text = " ".join(self.code)
        assert self.tags <= OWN_TAGS
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag != "img":
            self.open.append(tag)
            return
        data = dict(attributes)["src"].removeprefix("data:image/jpeg;base64,")
        self.pictures.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))))

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        (self.code if "code" in self.open else self.prose).append(data)

    @property
    def levels(self):
        return [round(picture.mean() / 10) * 10 for picture in self.pictures]


def test_head_is_the_first_rows(tmp_path, own_threads):
    for kind in KINDS:
        (tmp_path / kind).mkdir()
        source = stored(kind, untidy(30), tmp_path / kind)
        for pipeline in (source, source.shuffle().filter(lambda row: row["id"] % 2)):
            assert pipeline.head(7, seed=3) == list(pipeline.rows(3))[:7]
    assert (len(source.head()), source.head(0), len(source.head(99))) == (5, [], 30)
    assert not own_threads()
    with pytest.raises(fl.ArgumentError, match="head: n must be an integer of at least 0"):
        source.head(-1)


def test_head_of_endless_grouped_packed_and_masked_rows(own_threads):
    counting = fl.source(lambda: ({"id": n, "text": "ab"} for n in itertools.count()))
    for pipeline in (
        counting,
        fl.sample([counting, fl.source(documents(3))], [1, 1], until="never"),
        counting.batch_by("text", 4),
        counting.tokenize("bytes").pack(4),
        counting.map(lambda row: {"x": 1 / (row["id"] % 2)}, on_error="mask"),
    ):
        assert pipeline.head(6) == list(itertools.islice(pipeline.rows(), 6))
    assert not own_threads()


def test_head_reads_little_and_runs_a_function_for_its_rows_only(server):
    rows = [{"id": n, "text": f"{n} " * 400} for n in range(8000)]
    size = save(server.folder / "long.jsonl", rows).stat().st_size
    calls = []
    pipeline = fl.read(f"{server.url}/long.jsonl").map(lambda row: calls.append(row) or row)
    assert pipeline.head(3) == calls == rows[:3]
    pq.write_table(pa.Table.from_pylist(rows), server.folder / "long.parquet", row_group_size=100)
    pipeline = fl.read(f"{server.url}/long.parquet")
    server.requests()
    assert pipeline.head(3) == rows[:3]
    assert sum(request.size for request in server.requests()) < size / 100


def test_head_is_a_list_and_pickles_without_its_pipeline():
    head = fl.source(documents(9)).map(lambda row: row).head(3)
    assert json.loads(json.dumps(head)) == head[:] == documents(3)
    assert pickle.dumps(head).count(b"feedline") == 0
    head.reverse()
    head.append({"new": "row"})
    assert Page(head).code[-5:] == ["1", "1:b", "0", "0:", "row"]
    head.append(5)
    assert (repr(head), head._repr_html_()) == (repr(list(head)), None)


def test_a_terminal_gets_a_table_of_short_cells(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    row = {"text": "a" * 9000, "ids": list(range(2048)), "sound": tone(440, 1, 16000)}
    text = repr(fl.source([row | {"image": {"bytes": flat(9), "path": None}}]).head())
    for part in (
        "(9,000 characters)",
        "[0, 1, 2, 3, 4, 5, 6, 7, …] (2,048 items)",
        "<float32 16000>",
        f"{{'bytes': <{len(flat(9))} bytes>, 'path': None}}",
        "1 row, 4 columns",
    ):
        assert part in text
    assert re.search("text .* ids .* sound .* image", text)
    assert "0 rows, 2 columns" in repr(fl.source(documents(3)).head(0))
    assert repr(fl.source([]).head()) == "0 rows, 0 columns"


def test_output_is_bounded(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    loop = []
    loop.append(loop)
    row = {f"c{n}": "x" * 1000 for n in range(100)} | {"c0": RED, "c1": RED, "c2": RED}
    head = fl.source([row] * 60).head(60)
    head[0]["c3"] = loop
    page = Page(head)
    assert page.prose == ["50 of 60 rows, 40 of 100 columns"]
    assert len(page.pictures) == 100
    assert max(map(len, page.code)) < 250
    assert repr(head).endswith("of 60 rows, 40 of 100 columns")
    assert max(map(len, repr(head).splitlines())) <= 80


def test_every_form_of_an_image_gets_a_thumbnail(tmp_path, own_threads):
    import torch

    path = save(tmp_path / "red.png", encoded(Image.fromarray(RED), "PNG"))
    normalised = ((RED / 255 - 0.45) / 0.25).astype(np.float32)
    cells = [
        *(encoded(Image.fromarray(RED), kind) for kind in ("JPEG", "PNG", "WEBP")),
        *(str(path), path, {"bytes": path.read_bytes(), "path": None}),
        {"bytes": None, "path": str(path)},
        *(RED, RED.transpose(2, 0, 1), normalised, normalised.transpose(2, 0, 1), RED.tolist()),
        Image.fromarray(RED),
    ]
    head = fl.source([{"cell": cell} for cell in [*cells, None]]).head(20)
    head[-1]["cell"] = torch.from_numpy(RED).permute(2, 0, 1)
    pictures = Page(head).pictures
    assert [picture.shape for picture in pictures] == [(64, 96, 3)] * len(head)
    assert all(np.abs(picture.astype(int) - (255, 0, 0)).max() < 12 for picture in pictures)
    assert not own_threads()


def test_a_video_is_a_strip_of_frames(tmp_path):
    path = save(tmp_path / "a.mp4", filmed(12))
    files = fl.source([{"clip": str(path)}, {"clip": path.read_bytes()}])
    decoded = files.decode_video("clip", frames=6, channels_first=True, normalize=True, size=32)
    assert [each.shape for each in Page(files.head()).pictures] == [(64, 396, 3)] * 2
    assert [each.shape for each in Page(decoded.head()).pictures] == [(96, 396, 3)] * 2


def test_arrays_that_are_no_images_are_only_described():
    row = {
        "stereo": np.zeros((2, 8000), "f4"),
        "boxes": np.zeros((30, 4), "f4"),
        "keypoints": np.zeros((2, 17, 3), "f4"),
        "ids": [[1, 2, 3]],
        "grey": np.full((28, 28), 100, np.uint8),
    }
    page = Page(fl.source([row]).head())
    assert page.levels == [100]
    assert "<float32 2 x 8000>" in page.code


def test_relative_paths_start_at_each_rows_table_and_use_its_credentials(server, own_threads):
    for name, level in (("a", 50), ("b", 200)):
        write_table(server.folder / "bucket" / name, 1, level)
    tables = [f"s3://bucket/{name}/table.csv" for name in "ab"]
    pipeline = fl.read(tables, storage_options=server.options("s3"))
    server.requests()
    head = pipeline.head()
    assert "media/0 #.png" in repr(head)
    assert not [request for request in server.requests() if request.path.endswith("png")]
    assert Page(head).levels == [50, 200]
    head.reverse()
    assert Page(head).levels == [200, 50]
    assert not own_threads()


def test_a_cell_that_cannot_be_drawn_says_why_and_spares_the_others(server, own_threads):
    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError(name) if name in ("shape", "getbands") else AttributeError(name)

    for name in ("good", "busy"):
        save(server.folder / f"{name}.png", flat(100))
    server.inject("busy", status=503, times=99)
    urls = [f"{server.url}/{name}" for name in ("busy.png", "gone.png", "good.png?size=2")]
    cells = [*urls, flat(9)[:50], "nowhere.mp4", np.full((4, 4, 3), np.nan), [[[1], [1, 2]]], 0]
    head = fl.source([{"cell": cell} for cell in cells]).head(9)
    head[-1]["cell"] = Hostile()
    page = Page(head)
    assert page.levels == [100, 0]
    assert page.text.count("No picture: ") == 4
    assert all(part in page.text for part in ("503", "no such file", "<Hostile>"))
    assert "<Hostile>" in repr(head)
    assert sum("busy" in request.path for request in server.requests()) == 1
    assert not own_threads()


@pytest.mark.slow
def test_retries_end_when_patience_does(server, own_threads, monkeypatch):
    monkeypatch.setattr(thumbnails, "_TIMEOUT_SECONDS", 0.2)
    write_table(server.folder / "slow", 1)
    head = fl.read("s3://slow/table.csv", storage_options=server.options("s3")).head()
    server.inject("png", status=503, times=99)
    assert "No picture: it took too long" in Page(head).code
    assert not own_threads()


def test_users_text_stays_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "600")

    def function(row):
        return row

    function.__name__ = NASTY
    source = fl.source([{NASTY: NASTY, "path": f"/{NASTY}.png", "nested": {NASTY: [NASTY]}}])
    pipeline = fl.concat({NASTY: source.map(function).filter(pc.field(NASTY) != "$x$")})
    for shown, least in ((pipeline, 2), (pipeline.head(), 4)):
        page = Page(shown)
        assert "".join(page.code).count(escaped(NASTY)) >= least
        assert not page.pictures
        assert not re.search(r"[$\\]", "".join(page.prose))
        assert 'class="tex2jax_ignore mathjax_ignore"' in shown._repr_html_()
        assert escaped(NASTY) in repr(shown)
        assert repr(shown).replace("\n", "").isprintable()


@settings(max_examples=30)
@given(st.text(st.characters() | st.sampled_from("<>&\"'$\ud800"), min_size=1, max_size=30))
def test_any_text_comes_back_from_the_html(text):
    head = fl.source([{"a": 0}]).head()
    head[0] = {text: text}
    assert Page(head).code == [escaped(text)] * 2
    assert repr(head).replace("\n", "").isprintable()


def test_a_pipeline_shows_its_steps_and_branches():
    web, code = fl.source(documents(3)).shuffle(), fl.source(documents(2))
    pipeline = fl.concat({"web": web, "code": code}).drop("id").take(4)
    assert repr(pipeline) == (
        "<Pipeline: [web: source(3 rows), shuffle()], [code: source(2 rows)], concat, drop(id), "
        "take(4)>"
    )
    assert "".join(Page(pipeline).code) == (
        "websource(3 rows)shuffle()codesource(2 rows)concatdrop(id)take(4)"
    )
    assert "[480 more]" in repr(fl.concat([code] * 500))


def display(pipeline):
    """As a notebook does it: it looks for each method that it knows, and for one that none has."""
    names = ["_ipython_canary_method_should_not_exist_", "_ipython_display_", "_repr_mimebundle_"]
    kinds = ["html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript"]
    methods = (getattr(pipeline, name, None) for name in names + [f"_repr_{k}_" for k in kinds])
    assert len([method() for method in methods if method]) == 1
    assert str(pipeline).startswith("<Pipeline: ")


def test_displaying_a_pipeline_asks_nothing_of_a_server(server):
    folder = Path(server.folder, "shown")
    for number in range(130):  # So many that counting the rows takes further requests.
        save(folder / f"tables/{number}.parquet", documents(1, number))
    save(folder / "a.jsonl", documents(5))
    save(folder / "photos/cat/a.png", flat(0))
    save(folder / "a.bin", np.arange(99, dtype=np.uint16).tobytes())
    options = {"storage_options": server.options("s3")}
    tables, lines, photos = (
        fl.read(f"s3://shown/{name}", **options) for name in ("tables", "a.jsonl", "photos")
    )
    tokens = fl.read("s3://shown/a.bin", format="tokens", dtype="uint16", length=8, **options)
    mix = fl.sample([tables.shuffle(), lines], [1, 1]).tokenize("bytes").pack(8)
    pipelines = [tables, lines, tokens, photos.decode_image("path"), mix]
    server.requests()
    for pipeline in pipelines:
        display(pipeline)
    assert server.requests() == []
    assert tables.count() == 130
    assert server.requests()


def test_displaying_a_pipeline_runs_none_of_the_users_code():
    calls = []

    def generator():
        calls.append("start")
        yield {"id": 0}

    class Iterable:
        def __iter__(self):
            calls.append("iter")
            return generator()

    class Dataset:
        def __len__(self):
            calls.append("len")
            return 3

        def __getitem__(self, index):
            calls.append("item")
            return {"id": index}

    sources = [fl.source(each) for each in (generator, Iterable(), Dataset())]
    pipelines = [*sources, fl.concat(sources).map(calls.append).shuffle().repeat()]
    calls.clear()
    for pipeline in pipelines:
        display(pipeline)
    assert calls == []
