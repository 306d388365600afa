import os
from contextlib import closing
from functools import partial

import pytest
from servers import Server
from servers.seaweedfs import BUCKET, KEYS, SEAWEEDFS, running_seaweedfs

from feedline.io.stores import client, http


def pytest_collection_modifyitems(items):
    """SeaweedFS 4.18 holds writes back in its first 15 seconds, so other tests fill that time.

    `test_s3.py` starts the server, and the tests that have it as a parameter go last.
    """
    items.sort(key=lambda item: "seaweedfs" in getattr(getattr(item, "callspec", None), "id", ""))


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
def at(server, tmp_path, request):
    """The arguments of `read` for a path within `tmp_path`, reached by a scheme.

    For "seaweedfs", each call first uploads or deletes whatever has changed in `tmp_path`.
    """
    uploaded = {}

    def on_seaweedfs(path, options):
        s3 = request.getfixturevalue("seaweedfs")
        files = (file for file in tmp_path.rglob("*") if file.is_file())
        now = {str(file.relative_to(tmp_path.parent)): file.read_bytes() for file in files}
        for key, data in now.items() - uploaded.items():
            s3.put_object(Bucket=BUCKET, Key=key, Body=data)
        for key in uploaded.keys() - now.keys():
            s3.delete_object(Bucket=BUCKET, Key=key)
        uploaded.clear()
        uploaded.update(now)
        return {
            "location": f"s3://{BUCKET}/{tmp_path.name}/{path}",
            "storage_options": {"endpoint": s3.meta.endpoint_url} | KEYS | options,
        }

    def arguments(scheme, path="", **options):
        if scheme == "seaweedfs":
            return on_seaweedfs(path, options)
        root = f"{server.url}/" if scheme == "http" else f"{scheme}://"
        return {
            "location": f"{root}{tmp_path.name}/{path}",
            "storage_options": server.options(scheme) | options,
        }

    return arguments


@pytest.fixture(params=["s3", SEAWEEDFS])
def in_s3(at, request):
    """`at` for S3. A test that takes it runs on the stand-in, and on the real server."""
    return partial(at, request.param)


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


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    """A boto3 client of a real S3 server."""
    with running_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as url, with_bucket(url) as s3:
        yield s3


@pytest.fixture(scope="package")
def moto():
    """A boto3 client of moto, which also has STS, and keeps keys with `//` as they are."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with with_bucket(f"http://127.0.0.1:{server.get_host_and_port()[1]}") as s3:
        yield s3
    server.stop()


def with_bucket(url):
    import boto3

    keys = {f"aws_{name}": value for name, value in KEYS.items()}
    s3 = boto3.Session(region_name="us-east-1", **keys).client("s3", endpoint_url=url)
    s3.create_bucket(Bucket=BUCKET)
    return closing(s3)
