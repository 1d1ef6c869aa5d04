import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus, check_sources
from mindtrain.data.sources import downloads
from mindtrain.errors import DataError
from tests.data import forms

REPOSITORY = "/datasets/some/corpus/resolve/main/"
RENAMED = "/datasets/some/old-name/resolve/main/"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        server.requests.append((path, self.headers["Range"], self.headers["Authorization"]))
        if server.refusals:
            return self.answer(server.refusals.pop(0), b"", **{"Retry-After": 1})
        if path.startswith(RENAMED):
            return self.answer(307, b"", Location=self.path.replace(RENAMED, REPOSITORY))
        if path.startswith(REPOSITORY):  # The hub redirects to its content network.
            return self.answer(302, b"", Location=self.path.replace(REPOSITORY, server.content_url))
        if path.startswith("/api/datasets/some/corpus/tree/main"):
            tree = [
                {"type": "file", "path": name[1:], "size": 1, "oid": "0"} for name in server.files
            ]
            return self.answer(200, json.dumps(tree).encode())
        if path not in server.files or server.down:
            return self.answer(503 if server.down else 404, b"")
        body, asked = server.files[path], self.headers["Range"]
        start = int(asked[6:-1]) if asked and server.ranges else 0
        self.answer(206 if start else 200, body[start:], ETag=hashlib.sha256(body).hexdigest())

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        cut = self.server.cuts.pop(0) if self.server.cuts else None
        self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), lambda *a: Handler(*a[:2], server)) as content,
    ):
        server.content_url, server.refusals = f"http://127.0.0.1:{content.server_port}/", []
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        server.files = {"/语料 a.jsonl": forms.FORMS["clean.jsonl"]}
        server.requests, server.cuts, server.ranges, server.down = [], [], True, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "a-test-token")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloads, "_FIRST_PAUSE_SECONDS", 0)
        for each in (server, content):
            threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        content.shutdown()


@pytest.fixture
def fetch(server, tokenizer, tmp_path):
    def tokens(address=f"{server.url}/语料 a.jsonl?download=true"):
        data = Corpus(DataConfig((address,), cache_dir=str(tmp_path))).prepare(
            tokenizer, hold_out=False
        )
        return [token for row in data.train for token in row.targets.tolist()]

    return tokens


def test_a_download_is_cached_until_the_file_changes(server, fetch, reference_stream, capsys):
    assert fetch() == fetch() == reference_stream(forms.TEXTS)
    assert capsys.readouterr().err.count("Downloading") == 1
    server.files["/语料 a.jsonl"] = b'{"text": "new"}'
    assert fetch() == reference_stream(["new"])
    server.down = True
    assert fetch() == reference_stream(["new"])
    assert "using the cached copy" in capsys.readouterr().err


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_goes_on(server, fetch, reference_stream, ranges):
    server.cuts, server.ranges = [40, 50], ranges
    assert fetch() == reference_stream(forms.TEXTS)
    assert [asked for _, asked, _ in server.requests] == [
        None,
        "bytes=40-",
        f"bytes={90 if ranges else 50}-",
    ]


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_run_goes_on_only_with_the_same_file(server, fetch, reference_stream, changed):
    server.cuts = [40, 0, 0, 0, 0]
    with pytest.raises(DataError, match="Run again to go on"):
        fetch()
    texts = ["x" * 99] if changed else forms.TEXTS
    server.files["/语料 a.jsonl"] = forms.jsonl([{"text": text} for text in texts]).encode()
    server.requests.clear()
    assert fetch() == reference_stream(texts)
    assert [asked for _, asked, _ in server.requests] == ["bytes=40-", *[None] * changed]


@pytest.mark.parametrize(
    ("pattern", "copies"),
    [("", 3), ("/train", 2), ("/train/*.zst", 1), ("/**/*.parquet", 1), ("/train/0.parquet", 1)],
)
def test_hub_files_folders_and_globs(server, fetch, reference_stream, pattern, copies):
    server.files["/train/0.parquet"] = forms.FORMS["rows.parquet"]
    server.files["/train/1.jsonl.zst"] = forms.FORMS["two frames.jsonl.zst"]
    server.files["/README.md"] = b"About"
    assert fetch(f"hf://datasets/some/corpus{pattern}") == reference_stream(forms.TEXTS) * copies
    for path, _, token in server.requests:  # it goes to the hub, and not where that redirects
        assert (token == "Bearer a-test-token") == ("datasets" in path)


def test_the_token_follows_a_redirect_on_the_same_host(server, fetch):
    fetch("hf://datasets/some/old-name/语料 a.jsonl")
    assert [token for *_, token in server.requests] == [*["Bearer a-test-token"] * 2, None]


def test_a_busy_server_is_given_the_time_that_it_asks_for(server, fetch, reference_stream, capsys):
    server.refusals, start = [429], time.monotonic()
    assert fetch() == reference_stream(forms.TEXTS)
    assert time.monotonic() - start >= 1
    assert "asks to wait 1 s" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["*.jsonl", "语料 a.jsonl"])
def test_the_cache_serves_offline_and_after_a_refusal(server, fetch, monkeypatch, capsys, pattern):
    address = f"hf://datasets/some/corpus/{pattern}"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(DataError, match="Unset HF_HUB_OFFLINE"):
        fetch(address)
    assert server.requests == []
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    expected = fetch(address)
    server.refusals = [403, 403]
    assert fetch(address) == expected
    assert "(HTTP 403): using the cached copy" in capsys.readouterr().err
    server.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (fetch(address), server.requests) == (expected, [])


def test_an_unreachable_server_is_named_without_the_query(server, fetch):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataError, match=r"a\.jsonl: .*refused.*Run again") as caught:
        fetch()
    assert "download=true" not in str(caught.value)


def test_bad_addresses_are_named(server, fetch):
    for address, message in [
        (f"{server.url}/missing.txt", "HTTP 404"),
        ("hf://datasets/some/corpus/*.csv", "No data file matches"),
        ("hf://datasets/some/other", "Cannot list"),
    ]:
        with pytest.raises(DataError, match=message):
            fetch(address)
    server.requests.clear()
    for address in (
        "hf://some/corpus",
        f"{server.url}/page",
        "file:///a.txt",
        "http://a:b@127.0.0.1/a.txt",
    ):
        with pytest.raises(DataError):
            check_sources(DataConfig((address,)))
    assert server.requests == []
