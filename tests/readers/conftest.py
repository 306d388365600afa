import pytest
from servers import Server


@pytest.fixture(scope="package")
def running_server(tmp_path_factory):
    """It serves each test's `tmp_path` as a bucket."""
    with Server(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def in_bucket(server, tmp_path):
    return {"location": f"s3://{tmp_path.name}/data", "storage_options": server.options("s3")}
