import os

import pytest
from servers import Server

from feedline.io.stores import client, http


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    with Server(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def server(running):
    """It serves each test's `tmp_path` as a folder of its site, and as a bucket."""
    running.reset()
    return running


@pytest.fixture
def at(server, tmp_path):
    """The arguments of `read` for a path within `tmp_path`, reached by a scheme."""

    def arguments(scheme, path="", **options):
        root = f"{server.url}/" if scheme == "http" else f"{scheme}://"
        return {
            "location": f"{root}{tmp_path.name}/{path}",
            "storage_options": server.options(scheme) | options,
        }

    return arguments


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.002)


@pytest.fixture(autouse=True)
def no_credentials_of_the_developer(monkeypatch):
    amazon = ("AWS_PROFILE", "AWS_ENDPOINT", "AWS_CONTAINER", "AWS_WEB_IDENTITY", "AWS_SESSION")
    files = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG")
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "HF_TOKEN", "HF_OIDC", *amazon, *files)):
            monkeypatch.delenv(name)


@pytest.fixture
def confined(server, monkeypatch):
    """A client that looks for a machine's role, or for any other host, reaches only `server`."""
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
        monkeypatch.setenv(name, server.url.removeprefix("http://"))
    for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, server.url)
    for name, value in (("http", server.url), ("https", server.url), ("no", "127.0.0.1")):
        monkeypatch.setenv(f"{name}_proxy", value)
        monkeypatch.setenv(f"{name.upper()}_PROXY", value)
    yield
    http._proxy.cache_clear()


@pytest.fixture(scope="package")
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()
