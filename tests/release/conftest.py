import shutil

import pytest

pytest.register_assert_rewrite("release.runs")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    from release.inputs import Inputs

    root = tmp_path_factory.mktemp("inputs")
    yield Inputs(root)
    shutil.rmtree(root)  # The large ones take most of a gigabyte.
