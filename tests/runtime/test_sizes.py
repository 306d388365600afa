"""What a function's results hold is what the budget counts."""

import numpy as np
import pytest
from contract import LARGE, cut_by

import feedline as fl
from feedline.data import column

NUMBERS = fl.source({"n": np.arange(20)})


def crop():
    return np.ones(1000)[:10]


@pytest.mark.parametrize(
    "pipeline",
    [
        NUMBERS.map(lambda row: {"x": [{"crop": crop()}]}),
        NUMBERS.flat_map(lambda row: ({"x": [{"crop": each}]} for each in np.split(crop(), 2))),
        NUMBERS.map_batches(lambda batch: {"x": [[{"crop": crop()}] for _ in batch["n"]]}),
    ],
)
def test_a_view_does_not_keep_a_larger_array_alive(pipeline):
    assert all(row["x"][0]["crop"].base is None for row in pipeline.rows())


def test_the_rows_of_one_array_stay_views():
    whole = np.ones((20, 10))
    with cut_by(LARGE):
        rows = list(NUMBERS.map(lambda row: {"x": whole[row["n"]]}).rows())
    assert all(row["x"].base is whole for row in rows[1:])


def test_a_dict_that_rows_share_is_measured_once_and_counts_for_each_copy_to_come():
    measured = []

    class Item:
        @property
        def nbytes(self):
            measured.append(self)
            return 1

    shared = dict.fromkeys(range(1000), 0) | {"item": Item()}
    nbytes = column.nbytes([shared] * 50)
    assert len(measured) == 1
    assert nbytes == pytest.approx(50 * column.nbytes([shared]), rel=0.01)
