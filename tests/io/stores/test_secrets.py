import base64
import logging
import traceback

import pytest
from servers import Server

import feedline as fl
from feedline.io.stores.urls import public

SECRET = "hunter2hunter2"


@pytest.fixture(params=["query", "password", "header", "s3", "gs", "az", "hf"])
def arguments(request, tmp_path, server, at):
    """Each way to give a secret, for a file with a bad third line."""
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{"a": 2}\nbad\n')
    server.publish("acme/secrets", tmp_path, token=SECRET)
    url, sas = at("http", "a.jsonl")["location"], f"sv=1&sig={SECRET}"
    given = {
        "query": {"location": f"{url}?Signature={SECRET}"},
        "password": {"location": url.replace("://", f"://ada:{SECRET}@")},
        "header": at("http", "a.jsonl", headers={"Authorization": f"Bearer {SECRET}"}),
        "s3": at("s3", secret_access_key=SECRET, session_token=SECRET),
        "gs": at("gs", bearer_token=SECRET),
        "az": at("az", account_key=None, sas_token=sas),
        "hf": at("hf", token=SECRET) | {"location": "hf://datasets/acme/secrets"},
    }[request.param]
    return given | {"storage_options": given.get("storage_options", {}) | {"retries": 1}}


def failure(action):
    with pytest.raises(fl.FeedlineError) as caught:
        action()
    return "".join(traceback.format_exception(caught.value))


def test_no_secret_reaches_state_errors_reprs_logs_or_the_cache(
    server, arguments, caplog, tmp_path_factory
):
    caplog.set_level(logging.DEBUG)
    pipeline = fl.read(**arguments)
    loader = fl.Loader(pipeline, 1, workers=0)
    shown = [repr(pipeline), pipeline.explain(), repr(loader), loader.origin(0)]
    next(iter(loader))
    shown += [loader.state_dict(), loader.stats(), failure(pipeline.count)]

    cache = tmp_path_factory.mktemp("cache")
    assert fl.read(**arguments, cache=cache, on_error="skip").count() == 2
    shown += [(path, path.is_file() and path.read_bytes()) for path in cache.rglob("*")]

    echo = f"<Error><Code>No</Code><Token>{SECRET}</Token></Error>"
    for fault in [{"cut": -1}, *({"status": code, "body": echo} for code in (400, 403, 404, 503))]:
        server.reset()
        server.inject(times=99, **fault)
        shown += [failure(pipeline.count), failure(lambda: fl.read(**arguments))]
    assert "a.jsonl, line 3" in str(shown)
    assert SECRET not in str(shown) + caplog.text
    assert "signed-" not in str(shown) + caplog.text


def test_the_secrets_do_reach_the_server(server, arguments):
    fl.read(**arguments)
    sent = str(server.requests())
    assert SECRET in sent or base64.b64encode(f"ada:{SECRET}".encode()).decode() in sent


@pytest.mark.parametrize(
    "spoil",
    [
        lambda at: at("s3") | {"location": f"s3://key:{SECRET}/x@corpus/a.txt"},
        lambda at: at("az") | {"location": f"az://corpus/a.txt?sv=1&sig={SECRET}"},
        lambda at: at("s3") | {"storage_options": [("secret", SECRET)]},
        lambda at: at("az", account_key=f"!{SECRET}"),
        lambda at: at("gs", bearer_token=None, service_account_key=f'"{SECRET}"'),
        lambda at: at("http", "a.txt", headers={"Authorization": f"{SECRET}\n\n"}),
        lambda at: {"location": at("http")["location"].replace("://", f"://ada:{SECRET}/x@")},
        lambda at: {"location": [at("http", f"a.txt?sig={SECRET}")["location"].encode()]},
    ],
)
def test_a_misplaced_or_malformed_secret_is_not_quoted(at, spoil):
    assert SECRET not in failure(lambda: fl.read(**spoil(at)))


def test_headers_go_neither_after_a_redirect_nor_to_hosts_that_the_data_names(tmp_path, server, at):
    (tmp_path / "a.bin").write_bytes(b"abc")
    with Server(tmp_path) as other:
        (tmp_path / "urls.txt").write_text(f"{other.url}/a.bin\n")
        server.inject(status=302, headers={"Location": f"{other.url}/urls.txt"}, times=99)
        urls = fl.read(**at("http", "urls.txt", headers={"X-Key": SECRET}))
        assert [row["data"] for row in urls.read_bytes("text", into="data").rows()] == [b"abc"]
        assert all(request.headers["x-key"] == SECRET for request in server.requests())
        assert SECRET not in str(other.requests())


@pytest.mark.parametrize(
    "url",
    ["abfss://data@acme.dfs.core.windows.net/a", "s3://b/part-?/k=v/*", "/a/b?c=d", "x://h:80/a@b"],
)
def test_what_only_looks_like_a_secret_stays(url):
    assert public(url) == url
