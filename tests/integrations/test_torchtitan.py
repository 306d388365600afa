"""torchtitan has an environment of its own, so all of it runs in `jobs/with_torchtitan.py`."""

import sys
from pathlib import Path

import pytest
from integrations.jobs.diverging import assert_refused
from integrations.jobs.killing import assert_resumed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(on_ranks):
    python = Path(f"{sys.prefix}-torchtitan/bin/python")
    assert python.exists(), "`make test` makes this environment."
    return on_ranks("with_torchtitan", 2, python=python, TORCH_COMPILE_DISABLE="1")


@pytest.mark.parametrize("case", ["plain", "lanes"])
def test_a_job_that_is_killed_resumes_to_the_same_batches_and_weights(results, case):
    assert_resumed(results[case], 6)


@pytest.mark.parametrize("case", ["plain", "lanes"])
def test_it_resumes_on_one_data_parallel_rank_whose_two_peers_share_their_rows(results, case):
    whole = (rank["whole"]["batches"][-6:] for rank in results[case])
    first, second = (rank["tensor-parallel"]["batches"] for rank in results[case])
    assert first == second
    assert list(map(sorted, first)) == [sorted(a + b) for a, b in zip(*whole, strict=True)]


def test_ranks_that_diverge_all_stop_and_save_nothing(results):
    assert_refused(results["diverging"])


def test_the_validator_reads_a_pipeline_too(results):
    for rank in results["validating"]:
        assert len(rank["batches"]) == 10
        assert rank["validated"] >= 3 * 2 * 2  # After steps 1, 2 and 4, two microbatches each.


def test_a_microbatch_marks_its_documents_and_its_padding(results):
    first, second = results["one_pass"]
    assert first == {
        "input": [1, 2, 3, 4, 5, 6, 7, 0, *[8] * 8],
        "labels": [2, 3, 4, -100, 6, 7, -100, -100, *[8] * 7, -100],
        "positions": [0, 1, 2, 3, 0, 1, 2, 0, *range(8)],
        "padding_mask": [*[False] * 7, True, *[False] * 8],
        "with loss": 12,
        "later": 0,
    }
    assert second["padding_mask"] == [False] * 7 + [True] * 9  # Its second row only fills the step.
    assert second["labels"] == [9] * 6 + [-100] * 10


def test_strict_can_be_turned_off_to_go_on_with_longer_rows(results):
    after, before = results["longer_rows"][0]
    assert after == before


def test_what_torchtitan_would_misread_is_refused(results):
    for wanted, message in results["refusals"][0].items():
        assert wanted in message
