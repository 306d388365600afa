import numpy as np
import pytest
import torch
from contract import check_batches

import feedline as fl

X = -100
DOCUMENTS = [{"input_ids": ids} for ids in ([1, 2, 3], [4], [5, 6, 7, 8], [9, 10], [11, 12])]


def flattened_by_transformers(rows):
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for name, value in expected.items():
        assert type(batch[name]) is type(value)
        torch.testing.assert_close(batch[name], value, rtol=0, atol=0)


@pytest.mark.parametrize("labelled", [False, True])
def test_documents_become_the_batch_that_transformers_makes(labelled):
    rows = [row | {"labels": row["input_ids"][::-1]} if labelled else row for row in DOCUMENTS]
    (batch,) = fl.Loader(fl.source(rows), 5, format="torch", varlen=True)
    assert_same(batch, flattened_by_transformers(rows))


def test_packed_rows_keep_their_shape_and_count_as_laid_end_to_end():
    (batch,) = fl.Loader(fl.source(DOCUMENTS).pack(4), 3, format="torch", varlen=True)
    assert batch["input_ids"].shape == batch["seq_idx"].shape == (3, 4)
    for name in ("input_ids", "position_ids", "labels", "seq_idx"):
        batch[name] = batch[name].view(1, -1)
    assert_same(batch, flattened_by_transformers(DOCUMENTS))


def test_the_padding_of_a_packed_row_is_a_sequence_of_its_own():
    (batch,) = fl.Loader(fl.source(DOCUMENTS[:2]).pack(6), 1, varlen=True)
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 4, 6]


def test_documents_lose_their_own_padding_and_keep_their_other_columns():
    rows = [
        {"input_ids": [0, 1, 2], "attention_mask": [0, 1, 1], "weight": [0, 0.5, 1], "id": 7},
        {"input_ids": [3, 0], "attention_mask": [1, 0], "weight": [2.0, 0], "id": 8},
    ]
    (batch,) = fl.Loader(fl.source(rows), 2, varlen=True)
    found = {name: np.asarray(values).tolist() for name, values in batch.items()}
    assert "attention_mask" not in found
    assert (found["input_ids"], found["labels"]) == ([[1, 2, 3]], [[X, 2, X]])
    assert (found["weight"], found["id"]) == ([[0.5, 1, 2]], [7, 8])
    assert (found["position_ids"], found["cu_seq_lens_k"]) == ([[0, 1, 0]], [0, 2, 3])


def test_a_row_that_only_fills_the_last_step_gets_no_loss():
    (batch,) = fl.Loader(fl.source(DOCUMENTS[:1]), 2, varlen=True, last="pad")
    assert batch["labels"].tolist() == [[X, 2, 3, X, X, X]]


def test_a_batch_depends_on_its_own_rows():
    documents = fl.source(DOCUMENTS * 3)
    check_batches(fl.sample([documents, documents.pack(4, shift=True)], [1, 2]), 2, varlen=True)


@pytest.mark.parametrize(
    ("row", "options", "error", "message"),
    [
        ({"input_ids": [1]}, {"collate": list}, fl.ArgumentError, "no effect with collate"),
        ({"input_ids": [1]}, {"format": "arrow"}, fl.ArgumentError, "no effect with collate"),
        ({"text": "a"}, {}, fl.ArgumentError, "no column 'input_ids'"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, fl.DataError, "labels and ids differ"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(row, options, error, message):
    with pytest.raises(error, match=message):
        list(fl.Loader(fl.source([row]), 1, varlen=True, **options))


def test_masks_and_restarts_are_obeyed_as_in_pack():
    row = {"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}
    for more in ({"completion_mask": [0, 0, 1, 1]}, {"position_ids": [0, 1, 0, 1]}):
        rows = fl.source([row | more] * 2)
        (batch,) = fl.Loader(rows, 2, varlen=True)
        assert batch["labels"].ravel().tolist() == next(rows.pack(8).rows())["labels"]
