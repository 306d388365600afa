import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import LARGE, check_batches, check_contract, cut_by

import feedline as fl
from feedline.cache import format1

X = -100


def packed(documents, *args, **options):
    rows = [each if isinstance(each, dict) else {"input_ids": each} for each in documents]
    return fl.source(rows).pack(*args, **options)


def test_boundaries_come_from_lengths_and_not_from_eos():
    rows = list(packed([[1, 0, 2, 0], [3, 4, 5, 6, 7, 8, 0]], 5, pad_id=9).rows())
    assert [row["input_ids"] for row in rows] == [[1, 0, 2, 0, 3], [4, 5, 6, 7, 8], [0, 9, 9, 9, 9]]
    assert [row["position_ids"] for row in rows[:2]] == [[0, 1, 2, 3, 0], [0, 1, 2, 3, 4]]
    assert [row["labels"] for row in rows] == [[X, 0, 2, 0, X], [X, 5, 6, 7, 8], [X] * 5]


@pytest.mark.parametrize("mode", ["concat", "whole"])
def test_incoming_labels_are_kept(mode):
    documents = [{"input_ids": [1, 2, 3], "labels": [X, X, 3]}, {"input_ids": [4, 5]}]
    (row,) = packed(documents, 6, mode=mode).rows()
    assert row["labels"] == [X, X, 3, X, 5, X]


def test_whole_documents_fill_rows_tightly_and_each_appears_once():
    rng = random.Random(0)
    documents = [[n + 1] * rng.randint(1, 90) for n in range(3000)]
    rows = [row["input_ids"] for row in packed(documents, 128, mode="whole").rows()]
    found = [[n] * row.count(n) for row in rows for n in set(row) - {0}]
    assert sorted(found) == documents
    assert sum(map(len, documents)) / (128 * len(rows)) > 0.99


@pytest.mark.parametrize(
    ("too_long", "rows", "event"),
    [
        ("truncate", [[1, 2, 3], [6, 0, 0]], "truncated"),
        ("split", [[1, 2, 3], [4, 5, 6]], "split"),
        ("skip", [[6, 0, 0]], "skipped"),
    ],
)
def test_a_long_document_is_treated_as_asked_and_counted(too_long, rows, event):
    loader = fl.Loader(packed([[1, 2, 3, 4, 5], [], [6]], 3, mode="whole", too_long=too_long), 9)
    assert next(iter(loader))["input_ids"].tolist() == rows
    assert (loader.stats().total(event), loader.stats().total("empty")) == (1, 1)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([1] * 9, "the document has 9 tokens, but a row holds 4"),
        ("text", "input_ids must be a list of ids"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels and ids differ in length"),
    ],
)
def test_a_bad_document_is_named(document, message):
    with pytest.raises(fl.DataError, match=f"row 1 of the source: {message}"):
        list(packed([[1], document], 4, mode="whole").rows())


def test_a_document_longer_than_many_rows_resumes_within_itself():
    check_contract(packed([list(range(1, 100)), [7], list(range(40))], 8))


def untidy(seed, count=40):
    """Documents with and without labels, masks and padding; and each as its real tokens."""
    rng, rows, real = random.Random(seed), [], []
    for number in range(count):
        ids = [rng.randrange(1, 99) for _ in range(rng.randrange(12))]
        row, loss = {"input_ids": ids, "number": number}, [True] * len(ids)
        for name in ("labels", "completion_mask", "loss_mask", "assistant_masks"):
            if rng.random() < 0.25:
                mask = [rng.random() < 0.7 for _ in ids]
                loss = [a and b for a, b in zip(loss, mask, strict=True)]
                kind = rng.choice([bool, int, float])
                labels = [token if on else X for token, on in zip(ids, mask, strict=True)]
                row[name] = labels if name == "labels" else list(map(kind, mask))
        row["weight"] = [token / 2 for token in ids]
        real.append([(t, t if on else X, number) for t, on in zip(ids, loss, strict=True)])
        if rng.random() < 0.4:
            left, right = [0] * rng.randrange(3), [0] * rng.randrange(3)
            row["attention_mask"] = [1] * len(ids)
            for name in row.keys() - {"number"}:
                kind = type(row[name][0]) if ids else int
                row[name] = list(map(kind, left + row[name] + right))
        rows.append(row)
    return rows, real


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("length", [1, 5, 16])
def test_untidy_documents_are_cut_as_a_plain_loop_would(length, shift):
    rows, real = untidy(length)
    ids, labels, numbers = [], [], []
    for document in filter(None, real):
        targets = [label for _, label, _ in document[1:]]
        labels += [*targets, X] if shift else [X, *targets]
        ids += [token for token, _, _ in document]
        numbers += [number for _, _, number in document]
    if not shift:
        labels[::length] = [X] * len(labels[::length])
    pipeline = packed(rows, length, shift=shift, keep=["number", "weight"])
    found = list(pipeline.rows())
    padding = -len(ids) % length
    assert flat(found, "input_ids") == ids + [0] * padding
    assert flat(found, "labels") == labels + [X] * padding
    assert flat(found, "number") == numbers + [0] * padding
    assert flat(found, "weight") == [token / 2 for token in ids] + [0] * padding


def flat(rows, name):
    return [value for row in rows for value in row[name]]


@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_whole_rows_shift_within_documents_and_keep_columns_beside_their_tokens(too_long):
    rows, real = untidy(3)
    options = {"mode": "whole", "too_long": too_long, "keep": ["number", "weight"]}
    plain, shifted = (packed(rows, 7, shift=each, **options).rows() for each in (False, True))
    seen = []
    for row, other in zip(plain, shifted, strict=True):
        assert other == row | {"labels": [*row["labels"][1:], X]}
        assert row["weight"] == [token / 2 for token in row["input_ids"]]
        seen += [pair for pair in zip(row["input_ids"], row["number"], strict=True) if pair[0]]
    most = 7 if too_long == "truncate" else None
    assert sorted(seen) == sorted((t, n) for document in real for t, _, n in document[:most])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["concat", "whole"])
def test_shifted_rows_with_kept_columns_keep_the_contract(mode):
    rows = [row | {"some": [1, 0.5, True][row["number"] // 9]} for row in untidy(4, 25)[0]]
    pipeline = packed(rows, 12, mode=mode, shift=True, keep=["weight", "some"])
    check_contract(pipeline, resumes=4)
    check_batches(pipeline, 2)


def test_the_source_of_a_mix_is_kept_for_each_token():
    a, b = (fl.source([{"input_ids": ids}]) for ids in ([1, 2], [3]))
    (row,) = fl.concat({"web": a, "code": b}, into="from").pack(4, keep=["from"]).rows()
    assert row["from"] == ["web", "web", "code", None]
    (batch,) = fl.Loader(fl.concat([a, b], into="from").pack(4, keep=["from"]), 1)
    assert batch["from"].tolist() == [[0, 0, 1, 0]]


def test_a_kept_column_keeps_its_type_and_is_not_read_if_unused(tmp_path):
    weights = pa.array([[0.5, 1], [2]], pa.list_(pa.float32()))
    table = pa.table({"input_ids": [[1, 2], [3]], "weight": weights, "bad": [[1], [1, 2]]})
    pq.write_table(table, tmp_path / "a.parquet")
    pipeline = fl.read(tmp_path).pack(4, keep=["weight", "bad"])
    (batch,) = fl.Loader(pipeline.select("weight"), 1)
    assert (batch["weight"].dtype, batch["weight"].tolist()) == ("float32", [[0.5, 1, 2, 0]])
    with pytest.raises(fl.DataError, match="row 0: to be kept, 'bad' must be"):
        list(pipeline.rows())


def test_a_mask_without_a_zero_may_be_of_any_length():
    (row,) = packed([{"input_ids": [1, 2, 3], "attention_mask": [1, 1]}], 3).rows()
    assert row["labels"] == [X, 2, 3]
    with pytest.raises(fl.DataError, match="loss_mask has 2 values, but there are 3 ids"):
        list(packed([{"input_ids": [1, 2, 3], "loss_mask": [0, 1]}], 3).rows())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "id"}, "keep must be a list"),
        ({"keep": ["labels"]}, "pack makes 'labels' itself"),
        ({"keep": ["idd"]}, "there is no column 'idd'"),
        ({"shift": 1}, "shift must be True or False"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        packed([{"input_ids": [1], "id": 1}], 4, **options)


def test_shifted_rows_are_not_packed_again_after_any_steps(tmp_path):
    shifted = packed([[1, 2, 3]], 2, shift=True)
    later = shifted.shuffle().map(dict).select("input_ids", "labels").cache(tmp_path)
    with pytest.raises(fl.ArgumentError, match="shifted already"):
        later.pack(4)
    assert next(shifted.select("input_ids").pack(4).rows())["input_ids"] == [1, 2, 3, 0]


def test_stored_labels_are_not_shifted_twice(tmp_path):
    packed([[1, 1, 1], [1, 2, 3, 4]], 3, shift=True).write_parquet(tmp_path)
    with pytest.raises(fl.DataError, match="row 1: its labels are shifted already"):
        list(fl.read(tmp_path).pack(4, shift=True).rows())


@pytest.mark.parametrize("mode", ["concat", "whole"])
@pytest.mark.parametrize("shift", [False, True])
def test_documents_stay_apart_when_packed_rows_are_packed_again(shift, mode):
    documents = [[1, 2], [3, 4, 5, 6], [7], [8, 9], [10, 11, 12]]
    rows = list(packed(documents, 6).select("input_ids", "position_ids").rows())
    length = 3 if mode == "concat" else 12
    again = packed(rows, length, mode=mode, shift=shift)
    assert list(again.rows()) == list(packed(documents, length, shift=shift).rows())


def test_positions_that_do_not_fit_the_ids_are_passed_over():
    odd = {"input_ids": [1, 2], "position_ids": [[0, 0], [0, 1]]}
    rows = [odd, {"input_ids": [3, 4], "position_ids": [0, 0]}, odd | {"position_ids": [0]}]
    with cut_by(LARGE):
        assert next(packed(rows, 6).rows())["position_ids"] == [0, 1, 0, 0, 0, 1]


def masked(row):
    return row | {"loss_mask": [0, 0, 1]}


def test_a_cache_from_before_masks_were_obeyed_is_not_used_silently(tmp_path):
    rows = [{"input_ids": [1, 2, 3]}]
    assert format1.fingerprint(packed(rows, 3)._op, None, 0)
    assert not format1.fingerprint(packed(map(masked, rows), 3)._op, None, 0)
    unknown = fl.source(rows).map(masked).pack(3)
    unknown.cache(tmp_path)
    next(tmp_path.iterdir()).rename(
        tmp_path / f"_cache-{format1.fingerprint(unknown._op, None, 0)}"
    )
    with pytest.warns(fl.FeedlineWarning, match="was packed by a version that ignored"):
        unknown.cache(tmp_path)
