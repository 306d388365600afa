import random

import pytest
from contract import check_contract

import feedline as fl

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
