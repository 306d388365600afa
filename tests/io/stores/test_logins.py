"""Buckets as people have set them up. Every endpoint here, for data or tokens, is on loopback."""

import json
import os
import pickle
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

import boto3
import pyarrow as pa
import pytest
from servers.tls import https_site

import feedline as fl
from feedline.io.stores.context import StorageContext

pytestmark = pytest.mark.usefixtures("confined")

ROWS = [{"text": "one"}]
ACCOUNT = "/v1/projects/-/serviceAccounts/reader@acme.iam.gserviceaccount.com:generateAccessToken"


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    return tmp_path.name


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HOME", str(folder := tmp_path_factory.mktemp("home")))
    (folder / ".aws").mkdir()
    return folder


@pytest.fixture
def last_request(server):
    def read(location, **options):
        assert list(fl.read(location, storage_options=options).rows()) == ROWS
        return server.requests()[-1]

    return read


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, str(value))


NO_KEYS = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"])
KEYS = "aws_access_key_id=FILE\naws_secret_access_key=x\n"
SERVICES = "services=lab\n[services lab]\ns3=\n  endpoint_url=RIGHT\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "variables", "options"),
    [
        (f"[default]\n{KEYS}endpoint_url=WRONG\n{SERVICES}", NO_KEYS, {}),
        ("[default]\nendpoint_url=RIGHT\n", {}, {}),
        (f"[profile p]\n{SERVICES}", {"AWS_PROFILE": "p"}, {"anonymous": True}),
        (f"[profile p]\n{SERVICES}", {}, {"profile": "p", "key": "GIVEN", "secret": "x"}),
        ("[default]\nendpoint_url=WRONG\n", {"AWS_ENDPOINT_URL": "RIGHT"}, {}),
        (None, {"AWS_ENDPOINT_URL": "WRONG", "AWS_ENDPOINT_URL_S3": "RIGHT"}, {}),
    ],
)
def test_the_endpoint_is_the_one_that_boto3_takes(
    server, home, bucket, last_request, monkeypatch, config, variables, options
):
    def filled(text):
        return text and text.replace("RIGHT", server.url).replace("WRONG", f"{server.url}/wrong")

    if config:
        (home / ".aws/config").write_text(filled(config))
    set_all(monkeypatch, {name: filled(value) for name, value in variables.items()})
    theirs = boto3.Session(profile_name=options.get("profile")).client("s3")
    assert theirs.meta.endpoint_url == server.url
    assert last_request(f"s3://{bucket}", **options).path == f"/{bucket}/a.txt"


@pytest.mark.slow
def test_a_profiles_other_settings_hold_too(server, home, monkeypatch):
    from feedline.io.stores.aws import amazon_login, bucket_url

    def url(settings):
        (home / ".aws/config").write_text(f"[default]\nregion=eu-west-3\n{settings}")
        return bucket_url("s3://corpus", amazon_login("s3://corpus", {}).config)

    monkeypatch.delenv("AWS_REGION")
    virtual = "endpoint_url=https://store.test\ns3=\n  addressing_style=virtual\n"
    assert url(virtual) == "https://corpus.store.test"
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    ignoring = "ignore_configured_endpoint_urls=true\n"
    assert url(ignoring) == "https://s3.eu-west-3.amazonaws.com/corpus"


def test_aws_files_that_cannot_be_used_draw_a_warning(
    server, home, bucket, last_request, monkeypatch
):
    from feedline.io.stores.aws import amazon_login

    (home / ".aws/config").write_text(f"[default]\nendpoint_url={server.url}\n")
    with monkeypatch.context() as patch:
        set_all(patch, {"AWS_PROFILE": "gone", "AWS_ENDPOINT_URL": server.url})
        with pytest.warns(fl.FeedlineWarning, match=r"profile \(gone\) could not be found"):
            last_request(f"s3://{bucket}")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.warns(fl.FeedlineWarning, match="name an endpoint_url, but reading them needs"):
        amazon_login("s3://corpus", {})


@pytest.mark.parametrize("name", ["endpoint", "endpoint_url", "AWS_ENDPOINT_URL_S3"])
def test_an_explicit_endpoint_wins(server, bucket, last_request, monkeypatch, name):
    for variable in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        monkeypatch.setenv(variable, f"{server.url}/wrong")
    assert last_request(f"s3://{bucket}", **{name: server.url}).path == f"/{bucket}/a.txt"


@pytest.mark.parametrize("path", ["", "/", "/a.txt"])
def test_a_400_that_names_the_region_is_followed(server, bucket, last_request, path):
    read = partial(last_request, f"s3://{bucket}{path}", **server.options("s3"))
    server.set(region="eu-south-1")
    assert "/eu-south-1/" in read().headers["authorization"]
    server.reset()
    in_the_header = {"x-amz-bucket-region": "me-south-1"}
    server.inject(status=400, headers=in_the_header, times=2 + (path == "/a.txt"))
    assert "/me-south-1/" in read().headers["authorization"]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_keys_with_two_slashes_are_listed_and_read(moto, scheme):
    moto.create_bucket(Bucket=(name := f"slashes{scheme}"), ACL="public-read")
    keys = ["d//a.txt", "d/b.txt", "d/c//é +%41&.txt", "d/tab\t.txt"]
    for key in [*keys, "d2/other.txt"]:
        moto.put_object(Bucket=name, Key=key, Body=f"{key}\n".encode(), ACL="public-read")
    moto.put_object(Bucket=name, Key="d/marker//")
    options = {"endpoint": moto.meta.endpoint_url, "anonymous": scheme == "gs"}
    read = partial(fl.read, storage_options=options)
    assert [row["text"] for row in read(f"{scheme}://{name}/d").rows()] == keys
    assert list(read(f"{scheme}://{name}/d//a.txt").rows()) == [{"text": "d//a.txt"}]


def listing_of(*keys, more=""):
    entry = "<Contents><Key>{}</Key><Size>4</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
    entries = "".join(entry.format(key) + "</Contents>" for key in keys)
    token = f"<NextContinuationToken>{more}</NextContinuationToken>" * bool(more)
    return {"status": 200, "body": f"<ListBucketResult>{entries}{token}</ListBucketResult>"}


@pytest.mark.parametrize(("scheme", "signed"), [("s3", "Credential=test/"), ("gs", "Bearer test")])
def test_a_late_key_with_two_slashes_loses_and_repeats_no_file(server, at, scheme, signed):
    first = [f"{number:04}" for number in range(1000)]
    server.inject("list-type", **listing_of(*first, more="1"))
    server.inject("list-type", **listing_of("a", "b//c", more="2"), times=2)
    server.inject("list-type", status=503)
    server.inject("list-type", **listing_of("d"))
    location, options = at(scheme).values()
    client, path = StorageContext(options).locate(location)
    assert [each.path[len(path) + 1 :] for each in client.list(path)] == [*first, "a", "b//c", "d"]
    requests = server.requests()
    assert [each.query.get("start-after") for each in requests[2:]] == ["0999", None, "b//c"]
    assert all(signed in each.headers["authorization"] for each in requests)


def test_azure_names_the_key_that_it_cannot_list(server, at):
    blob = "<Name>b//c</Name><Properties><Content-Length>1</Content-Length><Content-Type/>"
    date = "<Last-Modified>Wed, 01 Jan 2020 00:00:00 GMT</Last-Modified></Properties>"
    body = f"<EnumerationResults><Blobs><Blob>{blob}{date}</Blob></Blobs></EnumerationResults>"
    server.inject("comp=list", status=200, body=body)
    with pytest.raises(fl.StorageError, match=r'"b//c".*Rename it'):
        fl.read(**at("az"))


def test_a_failed_renewal_is_tried_again(server, bucket):
    failures = []

    def keys():
        if failures:
            raise failures.pop()
        return {"access_key_id": "OWN", "secret_access_key": "x", "expires_at": datetime.now(UTC)}

    options = {"endpoint": server.url, "credential_provider": keys, "retries": 2}
    pipeline = fl.read(f"s3://{bucket}", storage_options=options)
    failures += [OSError("down")] * 2
    assert list(pipeline.rows()) == ROWS
    assert not failures
    failures += [OSError("down")] * 3
    with pytest.raises(fl.DeniedError, match=r"cannot be renewed \(OSError: down\). Gave up"):
        pipeline.count()
    assert all("=OWN/" in each.headers["authorization"] for each in server.requests())


@pytest.mark.slow
def test_a_worker_outlasts_one_failure_of_its_source_of_keys(server, home, bucket, monkeypatch):
    keys = json.dumps({"Version": 1, "AccessKeyId": "PROCESS", "SecretAccessKey": "x"})
    (home / "keys.sh").write_text(f"rm {home}/down 2>/dev/null && exit 1; echo '{keys}'")
    (home / ".aws/config").write_text(f"[default]\ncredential_process=sh {home}/keys.sh\n")
    set_all(monkeypatch, NO_KEYS | {"AWS_ENDPOINT_URL": server.url})
    sent = pickle.dumps(fl.read(f"s3://{bucket}"))
    (home / "down").touch()
    assert list(pickle.loads(sent).rows()) == ROWS
    assert not (home / "down").exists()
    assert "=PROCESS/" in server.requests()[-1].headers["authorization"]


def test_a_worker_that_finds_no_keys_at_first_looks_again(server, home, bucket, monkeypatch):
    sent = pickle.dumps(fl.read(f"s3://{bucket}", storage_options={"endpoint": server.url}))
    set_all(monkeypatch, NO_KEYS | {"AWS_EC2_METADATA_DISABLED": "false"})
    keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "x", "Token": "x"}
    server.inject("/latest/", status=503, times=2)  # The machine's role, for once, does not answer.
    server.inject("a.txt", status=403)
    server.inject("/latest/api/token", status=200, body="x")
    server.inject(
        "/reader", status=200, body=json.dumps(keys | {"Expiration": "2100-01-01T00:00Z"})
    )
    server.inject("/security-credentials/", status=200, body="reader")
    server.requests()
    assert list(pickle.loads(sent).rows()) == ROWS
    first, *_, last = (each.headers for each in server.requests() if "a.txt" in each.path)
    assert "authorization" not in first
    assert "=ROLE/" in last["authorization"]


def test_keys_that_have_expired_are_looked_up_anew(server, bucket, monkeypatch):
    pipeline = fl.read(f"s3://{bucket}", storage_options={"endpoint": server.url})
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "RENEWED")
    server.inject(status=400, body="<Error><Code>ExpiredToken</Code></Error>")
    assert list(pipeline.rows()) == ROWS
    assert "=RENEWED/" in server.requests()[-1].headers["authorization"]


@pytest.fixture
def federated(server, home):
    """What `gcloud iam workload-identity-pools create-cred-config` writes."""
    (home / "jwt").write_text("the-pods-jwt")
    return {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/token",
        "credential_source": {"file": str(home / "jwt")},
    }


def issue(server, token, seconds=3600, **fault):
    answer = {"access_token": token, "expires_in": seconds, "token_type": "Bearer"}
    server.inject("/token", status=200, body=json.dumps(answer), **fault)


@pytest.mark.parametrize("where", ["variable", "gcloud", "path", "dict"])
def test_google_exchanges_a_federated_token(server, home, bucket, federated, monkeypatch, where):
    (folder := home / ".config/gcloud").mkdir(parents=True)
    file = folder / ("application_default_credentials.json" if where == "gcloud" else "own.json")
    file.write_text(json.dumps(federated))
    if where == "variable":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    options = {"endpoint": server.url, "token": {"path": str(file), "dict": federated}.get(where)}
    issue(server, "exchanged")
    assert list(fl.read(f"gs://{bucket}", storage_options=options).rows()) == ROWS
    exchange, *others = server.requests()
    assert parse_qs(exchange.body)["subject_token"] == ["the-pods-jwt"]
    assert {each.headers["authorization"] for each in others} == {"Bearer exchanged"}


def test_google_impersonates_a_service_account(server, home, bucket, last_request, monkeypatch):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 1024)
    pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    source = {"type": "service_account", "private_key": pem.decode(), "client_email": "a@acme.test"}
    until, asked = f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}", []

    class Iam(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            asked.append((self.path, self.headers["authorization"], body["scope"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"accessToken": "as", "expireTime": until}).encode())

    issue(server, "source")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(home / "iam.pem"))
    with https_site(Iam, home / "iam.pem") as site:
        account = {
            "type": "impersonated_service_account",
            "service_account_impersonation_url": site + ACCOUNT,
            "source_credentials": source | {"token_uri": f"{server.url}/token"},
        }
        request = last_request(f"gs://{bucket}", endpoint=server.url, token=account)
    assert asked == [(ACCOUNT, "Bearer source", ["https://www.googleapis.com/auth/cloud-platform"])]
    assert request.headers["authorization"] == "Bearer as"


def test_a_google_token_is_renewed_even_if_the_first_try_fails(server, bucket, federated):
    issue(server, "first")
    options = {"endpoint": server.url, "token": federated}
    pipeline = fl.read(f"gs://{bucket}", storage_options=options)
    server.inject("a.txt", status=401)
    server.inject("/token", status=400, body='{"error": "temporarily_unavailable"}')
    issue(server, "second")
    assert list(pipeline.rows()) == ROWS
    assert server.requests()[-1].headers["authorization"] == "Bearer second"


def test_google_credentials_that_fail_say_why(server, bucket, federated, monkeypatch):
    def read(token):
        fl.read(f"gs://{bucket}", storage_options={"endpoint": server.url, "token": token})

    server.inject("/token", status=400, body='{"error": "invalid_grant"}', times=9)
    with pytest.raises(fl.DeniedError, match=r"cannot be renewed.*invalid_grant"):
        read(federated)
    with pytest.raises(fl.ArgumentError, match=r"Google credentials cannot be loaded.*odd"):
        read({"type": "odd"})
    monkeypatch.setitem(sys.modules, "google.auth.transport.requests", None)
    with pytest.raises(ImportError, match=r"type external_account needs.*\[cloud\]"):
        read(federated)


@pytest.mark.parametrize("options", [{"anonymous": True}, {"token": "anon"}])
def test_anonymous_leaves_google_credentials_alone(
    server, home, bucket, federated, monkeypatch, options
):
    for content in (json.dumps(federated), "not even JSON"):
        (home / "own.json").write_text(content)
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(home / "own.json"))
        pipeline = fl.read(f"gs://{bucket}", storage_options=options | {"endpoint": server.url})
        assert list(pipeline.rows()) == ROWS
        assert all(bucket in r.path and "authorization" not in r.headers for r in server.requests())


CLI_KEY = {"AZURE_STORAGE_ACCOUNT": "acme", "AZURE_STORAGE_KEY": "eA=="}
UNRELATED = dict.fromkeys(["AZURE_OPENAI_API_KEY", "AZURE_DEVOPS_TOKEN", "AZURE_CLI_X"], "x")


@pytest.mark.parametrize(
    ("variables", "options", "signed"),
    [
        (CLI_KEY, {}, "SharedKey acme:"),
        (CLI_KEY, {"account_name": "other"}, "Bearer of-az"),
        (CLI_KEY | {"AZURE_STORAGE_TOKEN": "set-up"}, {}, "Bearer set-up"),
        ({"AZURE_STORAGE_ACCOUNT": "acme", "AZURE_STORAGE_SAS_TOKEN": "sig=set-up"}, {}, "set-up"),
        (CLI_KEY | {"AZURE_STORAGE_ACCOUNT_KEY": "eA=="}, {"sas_token": "sig=given"}, "given"),
        (UNRELATED, {"account_name": "acme"}, "Bearer of-az"),
    ],
)
def test_azures_variables_are_those_of_its_command_line(
    server, home, bucket, last_request, monkeypatch, variables, options, signed
):
    token = {"accessToken": "of-az", "expiresOn": "2100-01-01 00:00:00.000000"}
    (home / "az").write_text(f"#!/bin/sh\necho '{json.dumps(token | {'tokenType': 'Bearer'})}'")
    (home / "az").chmod(0o755)
    (home / ".azure").mkdir()
    set_all(monkeypatch, variables | {"PATH": f"{home}:{os.environ['PATH']}"})
    request = last_request(f"az://{bucket}", endpoint=server.url, **options)
    assert request.headers.get("authorization", request.query.get("sig")).startswith(signed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "signed"),
    [("s3", "=FILE/"), ("gs", "Bearer exchanged"), ("az", "SharedKey acme:"), ("s3", "")],
)
def test_table_libraries_log_in_as_feedline_does(
    tmp_path, server, home, federated, monkeypatch, scheme, signed
):
    import deltalake
    import lance

    deltalake.write_deltalake(tmp_path / "delta", pa.table({"n": [1]}))
    lance.write_dataset(pa.table({"n": [1]}), tmp_path / "lance")
    (home / ".aws/config").write_text(f"[profile p]\n{KEYS}endpoint_url={server.url}\n")
    set_all(monkeypatch, CLI_KEY | {"AWS_SESSION_TOKEN": "of other keys"})
    issue(server, "exchanged")
    server.set(region="eu-south-1" if signed == "=FILE/" else None)
    options = {
        "s3": {"profile": "p", "anonymous": not signed},
        "gs": {"endpoint": server.url, "token": federated},
        "az": {"endpoint": server.url},
    }
    context, url = StorageContext(options[scheme]), f"{scheme}://{tmp_path.name}"
    given = context.object_store_options(f"{url}/delta")
    server.requests()
    assert deltalake.DeltaTable(f"{url}/delta", storage_options=given).version() == 0
    assert lance.dataset(f"{url}/lance", storage_options=given).count_rows() == 1
    for request in server.requests():
        assert request.path.startswith(f"/{tmp_path.name}")
        assert not request.headers.get("x-amz-security-token")
        sent = request.headers.get("authorization")
        assert signed in sent if signed else sent is None
    assert context.object_store_options(str(tmp_path)) == {}
