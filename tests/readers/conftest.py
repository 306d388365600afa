import pytest
from servers import Server


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    with Server(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def server(running):
    """It serves each test's `tmp_path` as a bucket."""
    running.reset()
    return running


@pytest.fixture
def in_bucket(server, tmp_path):
    return {"location": f"s3://{tmp_path.name}/data", "storage_options": server.options("s3")}
