import gc
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from offline import stay_local
from servers import Server

CLUSTERS = {"ray": "ray", "ray_cluster": "ray", "spark": "spark", "seaweedfs": "seaweedfs"}

stay_local()
pytest.register_assert_rewrite("contract")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Spares `make quick` the imports of modules whose tests are all slow."""
    if config.option.markexpr == "not slow" and collection_path.suffix == ".py":
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text("utf-8") or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One test process runs all tests that need a cluster, so that each is started once."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        needs = [*getattr(item, "fixturenames", ()), *(p for p in parameters if isinstance(p, str))]
        cluster = next((CLUSTERS[name] for name in needs if name in CLUSTERS), None)
        item.add_marker(pytest.mark.xdist_group(cluster or item.path.stem))


def pytest_collection_finish(session):
    """Spares the garbage collector a walk through all the libraries that the tests import."""
    gc.collect()
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)


@pytest.fixture
def own_threads():
    """Lists feedline's threads, of which there are none when the test begins.

    All loaders share the I/O threads, so one that an earlier test dropped without closing would
    keep them alive until the collector finds it.
    """

    def running():
        return [thread for thread in threading.enumerate() if thread.name.startswith("feedline")]

    gc.collect()
    for thread in running():
        thread.join(10)
    assert not running(), "An earlier test has left a loader open."
    return running


@pytest.fixture(scope="session")
def samples():
    """Public sample files, which lie beside a checkout and are no part of it."""
    folder = Path(__file__).parents[2] / "shared/data"
    if not folder.is_dir():
        pytest.skip(f"the public sample files are not at {folder}")
    return folder


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.reset()
    return running_server


@pytest.fixture(scope="module")
def light_training():
    """Tiny models gain nothing from torch's threads, which spin and starve other tests."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
