"""Lists of files in a cell, and files that several steps need."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_contract
from media_files import encoded, flat, picture, recorded, write_table

import feedline as fl
from feedline.media.image.step import DecodeImage

RANDOM = {"crop": "random", "flip": True}


def levels_in(cell):
    return [int(image[0, 0, 0]) for image in cell]


@pytest.mark.parametrize("size", [None, 4])
def test_the_hubs_lists_of_images_are_decoded(tmp_path, size):
    (tmp_path / "3.png").write_bytes(flat(3))
    held, named = {"bytes": flat(1), "path": "1.png"}, {"bytes": None, "path": "3.png"}
    pq.write_table(pa.table({"images": [[held, named], [], [named]]}), tmp_path / "t.parquet")
    pipeline = fl.read(tmp_path / "t.parquet").decode_image("images", size=size)
    assert [levels_in(row["images"]) for row in pipeline.rows()] == [[1, 3], [], [3]]
    for batch_size in (1, 3):
        cells = [cell for batch in fl.Loader(pipeline, batch_size) for cell in batch["images"]]
        assert list(map(levels_in, cells)) == [[1, 3], [], [3]]


def test_a_list_may_be_a_tuple_or_pandas_array_and_lie_among_single_files():
    cells = [(flat(1), picture()), flat(2), np.array([flat(3)], object)]
    pair, single, of_pandas = (
        row["x"] for row in fl.source([{"x": x} for x in cells]).decode_image("x", size=4).rows()
    )
    assert [image.shape for image in pair] == [(4, 4, 3)] * 2
    assert (single.shape, single[0, 0, 0], levels_in(of_pandas)) == ((4, 4, 3), 2, [3])


def test_each_image_of_a_list_draws_its_own_crop_whatever_its_neighbours():
    def crops(*counts):
        rows = fl.source([{"x": [encoded(picture())] * count} for count in counts])
        decoded = rows.decode_image("x", size=8, **RANDOM).rows()
        return [[image.tobytes() for image in row["x"]] for row in decoded]

    first, second = crops(5, 5)
    assert len({*first, *second}) == 10
    assert crops(0, 3) == [[], second[:3]]


def test_one_bad_file_in_a_list_makes_its_row_bad_and_no_other():
    cells = [[flat(1), b"junk", flat(2)], [flat(3), flat(4)], [None, "gone.png"], [flat(5)]]
    rows = fl.source([{"x": cell} for cell in cells])
    with pytest.raises(fl.DataError, match="file 2 of 3: not an image"):
        list(rows.decode_image("x").rows())
    loader = fl.Loader(rows.decode_image("x", size=4, on_error="skip"), 2, collate=list)
    assert [levels_in(row["x"]) for batch in loader for row in batch] == [[3, 4], [5]]
    assert loader.stats().skipped == 2


def test_a_list_is_decoded_here_even_if_single_images_go_to_the_device():
    rows = fl.source([{"x": [flat(9, "JPEG")]}]).decode_image("x", size=4, decoder="device")
    assert levels_in(next(rows.rows())["x"]) == [9]


def test_bytes_and_sounds_come_in_lists_too():
    files = [recorded(np.zeros(3), 8000), recorded(np.zeros(5), 16000)]
    rows = fl.source([{"x": files}, {"x": []}])
    assert [row["x"] for row in rows.read_bytes("x").rows()] == [files, []]
    two, none = rows.decode_audio("x").rows()
    assert (list(map(len, two["x"])), two["x_sample_rate"]) == ([3, 5], [8000, 16000])
    assert (none["x"], none["x_sample_rate"]) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["mask", "skip"])
def test_the_contract_holds_for_two_views_of_lists(monkeypatch, on_error):
    monkeypatch.setattr("feedline.media.step.DECODED_SLICE_BYTES", 200)
    cells = [[encoded(picture(16, 12, seed=n), "PNG")] * (n % 3) for n in range(9)]
    cells[4], cells[7] = [cells[4][0], b"junk"], cells[7][0]
    rows = fl.source([{"x": cell} for cell in cells]).shuffle()
    first = rows.decode_image("x", into="a", size=3, on_error=on_error, **RANDOM)
    check_contract(first.decode_image("x", size=2, on_error=on_error, **RANDOM), resumes=6)


def test_a_row_that_lacks_its_file_leaves_the_others_in_small_slices(monkeypatch):
    monkeypatch.setattr("feedline.media.step.DECODED_SLICE_BYTES", 1)
    rows = fl.source([{"n": n} for n in range(8)])
    rows = rows.map(lambda row: row | ({"x": flat(row["n"])} if row["n"] % 4 != 2 else {}))
    slices = []
    collect = DecodeImage.collect
    monkeypatch.setattr(
        DecodeImage, "collect", lambda step, made: slices.append(len(made)) or collect(step, made)
    )
    (batch,) = fl.Loader(rows.decode_image("x", size=2, on_error="mask"), 8, workers=0)
    assert levels_in(batch["x"][batch["valid"]]) == [0, 1, 3, 4, 5, 7]
    assert max(slices) == 1
    seen = []
    with pytest.raises(fl.DataError, match=r"row 2 .* no column 'x'"):
        seen.extend(row["n"] for row in rows.decode_image("x").rows())
    assert seen == [0, 1]
    check_contract(rows.shuffle().decode_image("x", size=2, on_error="skip"), resumes=3)


def views(table, between=lambda pipeline: pipeline, **options):
    for into, size in (("a", 8), ("b", 4), ("c", 6)):
        table = between(table.decode_image("image", into=into, size=size, **RANDOM, **options))
    return table


def fetches(server):
    return [request.path for request in server.requests() if "/media/" in request.path]


@pytest.fixture
def photos(server):
    write_table(server.folder / "views", 12)
    for n in range(12):
        file = b"junk" if n == 5 else encoded(picture(seed=n))
        (server.folder / f"views/media/{n} #.png").write_bytes(file)
    return fl.read(f"{server.url}/views/table.csv").shuffle()


@pytest.mark.parametrize("on_error", ["mask", "skip"])
def test_several_views_cost_one_fetch_and_are_those_of_separate_fetches(server, photos, on_error):
    def run(pipeline):
        loader = fl.Loader(pipeline, 4, collate=list)
        rows = [row for batch in loader for row in batch if row.get("valid", True)]
        return [{name: np.asarray(cell).tolist() for name, cell in row.items()} for row in rows]

    together = run(views(photos, on_error=on_error))
    assert len(fetches(server)) == 12
    # A function might change the path, so each step after it fetches for itself.
    apart = run(views(photos, lambda each: each.map(dict), on_error=on_error))
    assert len(fetches(server)) == 12 + 11 + 11
    assert together == apart
    assert list(together[0])[:6] == ["n", "image", "clip", "a", "b", "c"]


def test_a_view_that_finds_its_files_elsewhere_fetches_them(tmp_path):
    write_table(tmp_path / "other", 1, first=7)
    first = fl.read(write_table(tmp_path, 1)).decode_image("image", into="a")
    (row,) = first.decode_image("image", folder=tmp_path / "other").rows()
    assert (levels_in([row["a"], row["image"]]), list(row)) == ([0, 7], ["n", "image", "clip", "a"])
