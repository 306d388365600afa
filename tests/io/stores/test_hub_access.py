"""Tokens, downloads, URLs and offline work on the Hub."""

import shutil
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
from contract import check_contract, joined, loader, stream
from huggingface_hub import constants
from servers import Server

import feedline as fl
from feedline.io.stores import hub
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import find

pytestmark = pytest.mark.usefixtures("confined")

ENDPOINT_AT_IMPORT = constants.ENDPOINT
REPO = "hf://datasets/acme/access"
PAGE = "/datasets/acme/access/resolve/main"
NAMES = [f"data/train-0000{n}-of-00003.txt" for n in range(3)] + ["data/test-00000-of-00001.txt"]
TRAIN = [{"text": f"{name} {row}"} for name in NAMES[:3] for row in range(4)]


@pytest.fixture
def publish(tmp_path, server, monkeypatch):
    """`server` is the Hub, as `HF_ENDPOINT` would make it. The user's home there is empty."""
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "repo/data").mkdir(parents=True)
    for name in NAMES:
        (tmp_path / "repo" / name).write_text("".join(f"{name} {row}\n" for row in range(4)))
    publish = partial(server.publish, "acme/access", tmp_path / "repo")
    publish()
    return publish


def tokens_sent(requests):
    return {each.headers.get("authorization") for each in requests}


def test_a_token_that_is_renewed_during_the_run_is_sent(tmp_path, server, publish):
    publish(token="hf_old")
    (tmp_path / "token").write_text("hf_old")
    pipeline = fl.read(REPO, split="train")
    publish(token="hf_new")
    (tmp_path / "token").write_text("hf_new")
    server.expire_links()
    server.requests()
    assert list(pipeline.rows()) == TRAIN
    assert tokens_sent(server.requests()) == {"Bearer hf_new", None}


@pytest.mark.parametrize("base", [REPO, f"https://huggingface.co{PAGE}"])
def test_a_file_larger_than_the_cdn_sends_at_once_comes_in_ranges(
    tmp_path, server, publish, monkeypatch, base
):
    (tmp_path / "repo/large.bin").write_bytes(data := bytes(range(250)) * 10)
    (tmp_path / "repo/empty.bin").touch()
    publish()
    server.set(largest=1000)
    monkeypatch.setattr(hub, "_MOST_BYTES", 1000)
    context = StorageContext({"retries": 0})
    assert context.get(f"{base}/large.bin") == data
    assert context.get(f"{base}/empty.bin") == b""
    (file,) = find(f"{base}/large.bin", StorageContext({"retries": 0}))[0].files
    assert (file.stream().read(), file.read(5, 2005)) == (data, data[5:2005])
    downloads = [r for r in server.requests() if r.method == "GET" and "/resolve/" in r.path]
    assert all("range" in request.headers for request in downloads)


@pytest.mark.parametrize(
    ("status", "code"), [(400, ""), (403, ""), (403, "GatedRepo"), (404, "RepoNotFound"), (503, "")]
)
def test_the_hubs_own_message_is_shown_without_the_token(
    server, publish, monkeypatch, status, code
):
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    headers = {"X-Error-Code": code, "X-Error-Message": "The token hf_abc lacks a permission"}
    server.inject(status=status, headers=headers)
    with pytest.raises(fl.FeedlineError, match=r"The token \*\*\* lacks a permission"):
        fl.read(REPO, storage_options={"retries": 0})


def test_a_403_from_the_cdn_is_tried_again_but_not_for_ever(server, publish):
    server.inject("/cdn/", status=403, times=2)
    assert list(fl.read(REPO, split="train").rows()) == TRAIN
    server.inject("/cdn/", status=403)
    assert StorageContext().get(f"{REPO}/{NAMES[0]}").startswith(NAMES[0].encode())
    server.inject("/cdn/", status=403, times=99)
    with pytest.raises(fl.DeniedError, match=r"CDN answered 403 Forbidden\. Gave up after 3"):
        fl.read(REPO, split="train", storage_options={"retries": 2}).count()


@pytest.mark.parametrize(
    "path", ["data/train-{00000..00002}-of-00003.txt?download=true", "data/train-*"]
)
def test_a_download_url_is_read_with_the_token_at_one_commit(
    tmp_path, server, publish, monkeypatch, path
):
    publish(token="hf_abc")
    with pytest.raises(fl.DeniedError, match="hf://datasets/acme/access is gated"):
        fl.read(f"https://huggingface.co{PAGE}/{path}")
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    pipeline = fl.read(f"https://huggingface.co{PAGE}/{path}")
    (tmp_path / "emptied").mkdir()
    server.publish("acme/access", tmp_path / "emptied", token="hf_abc")
    server.expire_links()
    assert list(pipeline.rows()) == TRAIN
    assert tokens_sent(r for r in server.requests() if r.path.startswith("/cdn/")) == {None}


def test_a_state_saved_on_plain_urls_resumes_on_the_hub(server, publish, monkeypatch):
    publish(revision="refs/pr/1")
    urls = [f"{server.url}{PAGE}/{name}" for name in NAMES]
    urls[0] = urls[0].replace("/main/", "/refs%2Fpr%2F1/")
    on_the_hub, files = fl.read(urls).shuffle(), find(urls)
    monkeypatch.setattr(constants, "ENDPOINT", "https://huggingface.co")  # `server` is any site.
    plain = fl.read(urls).shuffle()
    for (ours,), (theirs,) in zip(
        *([f.files for f in x] for x in (files, find(urls))), strict=True
    ):
        assert type(ours.store.client) is not type(theirs.store.client)
        assert (ours.path, ours.size, ours.version) == (theirs.path, theirs.size, theirs.version)
    first, second = loader(plain, 5), loader(on_the_hub, 2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert joined(second) == stream(plain)[0][5:]


def test_the_hubs_token_and_a_buckets_keys_each_stay_with_their_own_host(
    tmp_path, server, publish, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    publish(token="hf_abc")
    shutil.copytree(tmp_path / "repo", tmp_path / "other" / PAGE[1:])
    with Server(tmp_path / "other") as other:
        other.publish("acme/access", tmp_path / "repo")
        (tmp_path / "other/rows").mkdir()
        urls = [f"{site}{PAGE}/{NAMES[0]}\n" for site in ("https://huggingface.co", other.url)]
        (tmp_path / "other/rows/urls.txt").write_text("".join(urls * 8))
        rows = fl.read("s3://rows", storage_options=other.options("s3") | {"token": "session"})
        assert len(list(rows.read_bytes("text", into="data").rows())) == 16
        assert fl.read(urls[1].strip()).count() == 4
        assert "hf_abc" not in str(other.requests())
    assert tokens_sent(server.requests()) == {"Bearer hf_abc", None}


@pytest.mark.parametrize(
    "url",
    [
        f"https://huggingface.co.example.test{PAGE}/a.txt",
        f"https://huggingface.co@example.test{PAGE}/a.txt",
        f"http://huggingface.co{PAGE}/a.txt",
        f"https://huggingface.co{PAGE}/a.txt?Signature=abc",
        f"https://huggingface.co{PAGE}/%2E%2E/a.txt",
    ],
)
def test_what_only_looks_like_a_download_from_the_hub_is_none(url):
    assert hub.download_url(url) is None


def test_urls_in_rows_and_headers_of_ones_own_open_a_gated_set(server, publish, monkeypatch):
    publish(token="hf_abc")
    url = f"{server.url}{PAGE}/{NAMES[0]}"
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    own = {"headers": {"Authorization": "Bearer hf_abc"}}
    assert fl.read(url, storage_options=own).count() == 4
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    server.requests()
    assert len(list(fl.source([{"url": url}] * 40).read_bytes("url", into="data").rows())) == 40
    assert all(request.status < 400 for request in server.requests())


@pytest.fixture
def offline(server, publish, monkeypatch):
    """Downloads files with huggingface_hub, and then goes offline."""

    def download(*patterns, listing=True):
        if listing and not hasattr(huggingface_hub, "get_cached_repo_tree"):
            server.requests()
            pytest.skip("this huggingface_hub keeps no listing")
        api = huggingface_hub.HfApi(endpoint=server.url, token=False)
        only = list(patterns) or None
        with monkeypatch.context() as patch:
            # It puts `endpoint` in the place of this one, in URLs that it made when imported.
            patch.setattr(constants, "ENDPOINT", ENDPOINT_AT_IMPORT)
            folder = api.snapshot_download("acme/access", repo_type="dataset", allow_patterns=only)
        if not listing:  # As older versions and `hf_hub_download` leave the cache.
            shutil.rmtree(Path(folder).parents[1] / "trees", ignore_errors=True)
            moved = shutil.move(constants.HF_HUB_CACHE, f"{constants.HF_HUB_CACHE}-moved")
            monkeypatch.setattr(constants, "HF_HUB_CACHE", moved)  # It remembers what it wrote.
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        server.requests()

    # Its shared client keeps the proxy that it was made with, which must be this test's alone.
    close_session = getattr(huggingface_hub, "close_session", lambda: None)
    close_session()
    yield download
    close_session()
    assert not server.requests()


@pytest.mark.slow
def test_offline_the_cache_gives_the_hubs_stream_and_takes_its_state(offline):
    online = loader(fl.read(REPO, split="train").shuffle(), 5, workers=0)
    rows, versions = joined(online), [file.version for file in find(f"{REPO}/data")[0].files]
    online = loader(fl.read(REPO, split="train").shuffle(), 5, workers=0)
    next(iter(online))
    state = online.state_dict()
    online.close()
    offline()
    resumed = loader(pipeline := fl.read(REPO, split="train").shuffle(), 2)
    resumed.load_state_dict(state)
    assert joined(resumed) == rows[5:]
    check_contract(pipeline, TRAIN, resumes=2)
    assert [file.version for file in find(f"{REPO}/data")[0].files] == versions
    assert list(fl.read(f"https://huggingface.co{PAGE}/{NAMES[0]}").rows()) == TRAIN[:4]
    with pytest.raises(fl.StorageError, match=r"no revision 'v9'.*hf download acme/access"):
        fl.read(REPO, revision="v9")


@pytest.mark.slow
@pytest.mark.parametrize("listing", [True, False])
def test_offline_a_split_that_lacks_a_file_is_refused_at_once(offline, listing):
    offline(*NAMES[:2], listing=listing)
    for arguments in ({"location": REPO, "split": "train"}, {"location": f"{REPO}/data/train*"}):
        with pytest.raises(fl.StorageError, match=r"lacks 'data/train-00002-of-00003\.txt'"):
            fl.read(**arguments)
    assert fl.read(f"{REPO}/data/train-{{00000..00001}}-of-00003.txt").count() == 8


def test_offline_one_whole_split_is_enough(offline):
    offline("data/train*")
    assert list(fl.read(REPO, split="train").rows()) == TRAIN
    with pytest.raises(fl.ArgumentError, match="has the splits 'train', 'test'"):
        fl.read(REPO)


def test_offline_a_missing_readme_is_not_taken_for_none(tmp_path, publish, offline):
    (tmp_path / "repo/README.md").write_text("# It may name the splits' files")
    publish()
    offline("data/*")
    with pytest.raises(fl.StorageError, match=r"lacks 'README\.md'"):
        fl.read(REPO, split="train")


def test_offline_a_cache_that_may_be_incomplete_draws_a_warning(offline):
    offline(listing=False)
    with pytest.warns(fl.FeedlineWarning, match="does not record what files the data set has"):
        assert list(fl.read(REPO, split="train").rows()) == TRAIN
