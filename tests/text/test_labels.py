import pytest
from contract import check_batches, check_contract

import feedline as fl

X = -100
CHATS = [{"input_ids": [1, 2, 3], "labels": [X, X, 3]}] * 2
TEXTS = [{"input_ids": [4, 5]}, {"input_ids": [6, 7, 8]}]


def as_lists(batch):
    if isinstance(batch, list):
        return {name: [row[name] for row in batch] for name in batch[0]}
    return {name: values.tolist() for name, values in batch.items()}


@pytest.mark.parametrize("options", [{}, {"format": "arrow"}, {"collate": list}])
def test_a_source_without_labels_gets_them_even_in_a_batch_of_its_own(options):
    both = fl.concat([fl.source(CHATS), fl.source(TEXTS)])
    _, batch = map(as_lists, fl.Loader(both, 2, **options))
    assert batch["labels"] == [[X, 5] if options else [X, 5, X], [X, 7, 8]]


@pytest.mark.parametrize("options", [{}, {"format": "arrow"}, {"collate": list}])
def test_columns_that_a_function_made_are_filled_within_a_batch(options):
    both = fl.round_robin([fl.source(CHATS).map(dict), fl.source(TEXTS).map(dict)])
    _, batch = map(as_lists, fl.Loader(both, 2, **options))
    assert batch["labels"] == [[X, X, 3], [X, 7, 8]]


@pytest.mark.parametrize("shift", [False, True])
def test_documents_beside_packed_rows_are_as_pack_would_make_them(shift):
    masked = [{"input_ids": [6, 7, 8, 9], "completion_mask": [0, 0, 1, 1]}]
    packed = fl.source(TEXTS).pack(4, shift=shift)
    *_, last = fl.concat([packed, fl.source(masked)]).rows()
    assert last == masked[0] | next(fl.source(masked).pack(4, shift=shift).rows())


def test_padding_gets_neither_loss_nor_positions_and_a_missing_mask_is_all_ones():
    padded = [{"input_ids": [0, 6, 7, 0], "attention_mask": [0, 1, 1, 0]}]
    (batch,) = fl.Loader(fl.concat([fl.source(TEXTS[:1]).pack(2), fl.source(padded)]), 2)
    assert as_lists(batch) == {
        "input_ids": [[4, 5, 0, 0], [0, 6, 7, 0]],
        "position_ids": [[0, 1, 0, 0], [0, 0, 1, 0]],
        "labels": [[X, 5, X, X], [X, X, 7, X]],
        "attention_mask": [[1, 1, 0, 0], [0, 1, 1, 0]],
    }


def test_classes_are_not_filled_with_tokens():
    classified = fl.source([{"input_ids": [1, 2], "labels": 1}])
    for first in (classified, classified.map(dict)):
        (batch,) = fl.Loader(fl.concat([first, fl.source(TEXTS)]), 3)
        assert batch["labels"] == [1, None, None]


@pytest.mark.slow
def test_a_filled_mix_keeps_the_contract():
    partly = fl.source((CHATS + TEXTS) * 3).map(dict)
    mix = fl.sample([fl.source(TEXTS * 4).pack(3), partly], [1, 1])
    check_contract(mix, resumes=4)
    check_batches(mix, 3)


def test_shifted_and_unshifted_labels_are_not_joined():
    shifted = fl.source(TEXTS).pack(4, shift=True)
    with pytest.raises(fl.ArgumentError, match="of 'a' are shifted, but those of 'b' are not"):
        fl.sample({"a": shifted, "b": fl.source(TEXTS).pack(4)}, [1, 1])
    with pytest.raises(fl.DataError, match="row 0 of the source: its labels are not shifted"):
        list(fl.concat([shifted, fl.source(CHATS).map(dict)]).rows())


def test_labels_that_a_text_had_before_it_was_tokenised_are_not_about_its_tokens():
    sources = [fl.source([row]) for row in ({"text": "a", "labels": [1, 0, 1]}, {"text": "b"})]
    (batch,) = fl.Loader(fl.concat([s.tokenize("bytes") for s in sources]), 2, pad={"labels": -1})
    assert batch["labels"].tolist() == [[1, 0, 1], [-1, -1, -1]]


def test_a_mix_says_so_if_labels_that_only_a_function_makes_are_missing_from_a_batch():
    both = fl.concat([fl.source(rows).map(dict) for rows in (CHATS, TEXTS)])
    with pytest.warns(fl.FeedlineWarning, match="Some batches of this mix have labels"):
        assert ["labels" in batch for batch in fl.Loader(both, 2)] == [True, False]
