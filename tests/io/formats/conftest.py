import pytest


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """A folder for property tests, whose examples overwrite one file."""
    return tmp_path_factory.mktemp("scratch")
