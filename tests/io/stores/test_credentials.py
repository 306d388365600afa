"""Every client here has an endpoint on loopback, for data and for credentials alike."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest
from servers.tls import https_site

import feedline as fl
from feedline.io.stores import http

pytestmark = pytest.mark.usefixtures("confined")


@pytest.fixture
def no_keys(tmp_path, tmp_path_factory, server, monkeypatch):
    """A machine with no AWS keys. Returns the folder for its AWS files."""
    (tmp_path / "a.txt").write_text("one\n")
    home = tmp_path_factory.mktemp("aws")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(home / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(home / "credentials"))
    return home


def signed_with(server, location, **options):
    """The `Authorization` of the request for the data."""
    assert list(fl.read(location, storage_options=options).rows()) == [{"text": "one"}]
    return server.requests()[-1].headers.get("authorization")


@pytest.mark.slow
def test_keys_come_from_the_options_then_the_environment_then_profiles(
    tmp_path, server, no_keys, monkeypatch
):
    signer = partial(signed_with, server, f"s3://{tmp_path.name}")
    (no_keys / "credentials").write_text(
        "[default]\naws_access_key_id=USUAL\naws_secret_access_key=x\n"
        "[lab]\naws_access_key_id=LAB\naws_secret_access_key=x\nregion=eu-west-3\n"
    )
    assert "=USUAL/" in signer()
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert "=LAB/" in (signature := signer())
    assert "/eu-west-3/" in signature
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ENV")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    assert "=ENV/" in signer()
    assert "=USUAL/" in signer(profile="default")
    assert "=GIVEN/" in signer(key="GIVEN", secret="x", client_kwargs={"endpoint_url": server.url})
    assert signer(anon=True) is None
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of other keys")
    fl.read(f"s3://{tmp_path.name}", storage_options=server.options("s3"))
    assert "x-amz-security-token" not in server.requests()[-1].headers
    with pytest.raises(fl.DeniedError, match=r"profile \(nosuch\) could not be found"):
        signer(profile="nosuch")


@pytest.mark.slow
def test_a_profile_assumes_its_role(tmp_path, server, no_keys, moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", moto.meta.endpoint_url)
    (no_keys / "config").write_text(
        "[default]\nrole_arn=arn:aws:iam::123456789012:role/reader\nsource_profile=base\n"
        "region=us-east-1\n"
        "[profile base]\naws_access_key_id=BASE\naws_secret_access_key=x\n"
    )
    assert "=ASIA" in signed_with(server, f"s3://{tmp_path.name}")


def test_a_machines_role_is_used(tmp_path, server, no_keys):
    keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "x", "Token": "x"}
    server.inject("/latest/api/token", status=200, body="x")
    server.inject(
        "/reader", status=200, body=json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"})
    )
    server.inject("/security-credentials/", status=200, body="reader")
    assert "=ROLE/" in signed_with(server, f"s3://{tmp_path.name}", metadata_endpoint=server.url)


@pytest.mark.slow
def test_without_any_credentials_a_public_bucket_is_read(tmp_path, server, no_keys):
    bucket = tmp_path.name
    assert signed_with(server, f"s3://{bucket}") is None
    assert signed_with(server, f"s3://{bucket}", metadata_endpoint=server.url) is None
    azure = {"account_name": "test", "endpoint": server.url, "msi_endpoint": f"{server.url}/msi"}
    assert signed_with(server, f"az://{bucket}", **azure) is None

    server.inject(bucket, status=403, times=99)
    with pytest.raises(fl.StorageError, match="no credentials were found, and it is not public"):
        fl.read(f"az://{bucket}", storage_options=azure)


def test_a_bucket_in_another_region_is_found(tmp_path, server):
    (tmp_path / "a.txt").write_text("one\n")
    server.inject(status=301, headers={"x-amz-bucket-region": "ap-south-1"}, times=2)
    assert "/ap-south-1/" in signed_with(server, f"s3://{tmp_path.name}", **server.options("s3"))


def test_azure_takes_a_connection_string_and_google_a_token(tmp_path, server, monkeypatch):
    (tmp_path / "a.txt").write_text("one\n")
    text = (
        f"DefaultEndpointsProtocol=http;AccountName=acme;AccountKey=eA==;BlobEndpoint={server.url}"
    )
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", f"{server.url}/msi")
    assert signed_with(server, f"abfs://{tmp_path.name}").startswith("SharedKey acme:")
    full = f"abfss://{tmp_path.name}@acme.dfs.core.windows.net/a.txt"
    assert signed_with(server, full, endpoint=server.url).startswith("SharedKey acme:")
    google = partial(signed_with, server, f"gcs://{tmp_path.name}", endpoint_url=server.url)
    assert google(token="abc") == "Bearer abc"


@pytest.fixture
def fresh_connections():
    http._pools.clear()
    http._proxy.cache_clear()
    yield
    http._pools.clear()
    http._proxy.cache_clear()


def test_the_environments_proxy_is_used(tmp_path, server, at, fresh_connections, monkeypatch):
    (tmp_path / "a.txt").write_text("one\n")
    monkeypatch.setenv("http_proxy", server.url.replace("://", "://ada:x@"))
    monkeypatch.setenv("no_proxy", "")
    assert fl.read(**at("http", "a.txt")).count() == 1
    assert all("proxy-authorization" in request.headers for request in server.requests())


def test_https_checks_the_certificate(tmp_path, fresh_connections, monkeypatch):
    (tmp_path / "a.txt").write_text("one\n")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with https_site(handler, pem := tmp_path / "site.pem") as site:
        with pytest.raises(fl.StorageError, match="certificate is not trusted"):
            fl.read(f"{site}/a.txt")
        http._pools.clear()
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert list(fl.read(f"{site}/a.txt").rows()) == [{"text": "one"}]
