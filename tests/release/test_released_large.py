"""The release's order on data beyond its window of 48 MiB and its pieces of 8 MiB.

The tests of one file run in one process, so these inputs are written once.
"""

import pytest

from release.cases import LARGE
from release.runs import check, recorded

GOLDEN = recorded("large")


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_rows_and_states(name, inputs):
    check(LARGE[name], inputs, GOLDEN[name])


def test_every_recorded_case_is_still_run():
    assert GOLDEN.keys() == LARGE.keys()
