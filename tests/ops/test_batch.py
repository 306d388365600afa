from itertools import islice

import pytest
from data import ids_of, small

import feedline as fl

CLIPS = small(fl.source([{"id": n, "seconds": 1 + n * 7 % 10} for n in range(120)])).shuffle()
GROUPS = CLIPS.batch_by_length("seconds", max_total=24, window=64)


def groups(loader):
    return [batch["id"].tolist() for batch in loader]


def test_groups_are_within_the_total_and_waste_little():
    batches = list(fl.Loader(GROUPS, None))
    assert sorted(ids_of(batches)) == list(range(120))
    padded = [len(batch["id"]) * batch["seconds"].max() for batch in batches]
    assert max(padded) <= 24
    assert sum(batch["seconds"].sum() for batch in batches) / sum(padded) > 0.85
    assert [row["id"] for row in GROUPS.rows()] == ids_of(batches)


def test_ranks_take_a_group_each_and_resume_at_any_step():
    whole = groups(fl.Loader(GROUPS, None, workers=3))
    for done in range(0, len(whole), 3):
        first = fl.Loader(GROUPS, None, workers=0)
        list(islice(first, done))
        shares = []
        for rank in range(3):
            loader = fl.Loader(GROUPS, None, rank=rank, world_size=3, last="pad", workers=0)
            loader.load_state_dict(first.state_dict())
            shares.append([batch["id"][batch["valid"]].tolist() for batch in loader])
        rest = [group for step in zip(*shares, strict=True) for group in step if group]
        assert rest == whole[done:]


def test_later_transforms_see_single_rows_of_the_own_groups_only():
    seen = []
    pipeline = GROUPS.shuffle().map(lambda row: seen.append(row["id"]) or row)
    delivered = ids_of(fl.Loader(pipeline, None, rank=0, world_size=2))
    assert sorted(seen) == sorted(delivered)
    assert len(seen) < 90


def test_sequences_are_measured_and_padded():
    texts = fl.source([{"text": "x" * n} for n in (1, 9, 2, 8)]).tokenize("bytes")
    batches = fl.Loader(texts.batch_by_length("input_ids", max_total=20), None)
    assert sorted(batch["input_ids"].shape for batch in batches) == [(2, 3), (2, 10)]


def test_a_row_that_fits_no_group_is_an_error_or_is_skipped():
    with pytest.raises(fl.DataError, match="has the length 10, but max_total is 9"):
        list(CLIPS.batch_by_length("seconds", max_total=9).rows())
    loader = fl.Loader(CLIPS.batch_by_length("seconds", max_total=9, too_long="skip"), None)
    assert (len(ids_of(loader)), loader.stats().skipped) == (108, 12)
    with pytest.raises(fl.DataError, match=r"row 1 .* not None"):
        list(fl.source([{"n": 1}, {"n": None}]).batch_by_length("n", max_total=9).rows())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.Loader(GROUPS, 4), "Pass batch_size=None"),
        (lambda: fl.Loader(CLIPS, None), "without batch_by_length"),
        (lambda: GROUPS.filter(bool), "must come before batch_by_length"),
        (lambda: fl.Loader(fl.concat([GROUPS, CLIPS]), None), "Only some"),
        (lambda: CLIPS.batch_by_length("seconds", max_total=0), "positive number"),
    ],
)
def test_misuse_is_refused(build, message):
    with pytest.raises(fl.ArgumentError, match=message):
        build()
