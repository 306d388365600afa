import pytest
from servers import Server


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.reset()
    return running_server
