"""The release's rows come in the release's order, and its states resume to them."""

import pytest

import feedline as fl
from release.cases import CASES, SHARES
from release.runs import check, recorded, shares, started

GOLDEN = recorded("rows")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * bool(n % 4)) for n, name in enumerate(CASES)],
)
def test_rows_and_states(name, inputs):
    check(CASES[name], inputs, GOLDEN[name])


@pytest.mark.parametrize("name", SHARES)
def test_shares_of_tree_workers(name, inputs):
    assert shares(SHARES[name], inputs) == recorded("shares")[name]


def test_every_recorded_case_is_still_run():
    assert GOLDEN.keys() == CASES.keys()


@pytest.mark.parametrize(
    ("saved_by", "loaded_by"),
    [
        ("jsonl window", "jsonl whole"),
        ("jsonl window", "files in order"),
        ("jsonl window", "take"),
        ("jsonl window", "parquet window"),
        ("128 tables", "129 tables"),
        ("4096 rows", "4097 rows"),
        ("cache in order", "files in order"),
        ("sample until longest", "sample until once"),
        ("sample until longest", "round_robin until longest"),
        ("sample, then shuffle", "sample, then draw"),
        ("pack whole, split", "pack whole, skip"),
        ("seed 0", "huge seed"),
        ("4 lanes, 15 files", "4 lanes, 17 files"),
        ("2 lanes, mix", "sample until never"),
    ],
)
def test_a_released_state_of_another_pipeline_is_refused(saved_by, loaded_by, inputs):
    with started(CASES[loaded_by], inputs, ordered=False) as job, pytest.raises(fl.StateError):
        job.loaders[0].load_state_dict(GOLDEN[saved_by]["states"][0])


def test_a_released_state_that_was_edited_is_refused(inputs):
    state = GOLDEN["whole"]["states"][0]
    with started(CASES["whole"], inputs, ordered=False) as job, pytest.raises(fl.StateError):
        job.loaders[0].load_state_dict(state | {"rows": state["rows"] + 1})
