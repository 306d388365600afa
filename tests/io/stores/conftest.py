import os

import pytest
from servers import Server

from feedline.io.stores import client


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
    amazon = ("AWS_PROFILE", "AWS_ENDPOINT", "AWS_CONTAINER", "AWS_WEB_IDENTITY")
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "HF_TOKEN", *amazon)):
            monkeypatch.delenv(name)
