import bz2
import hashlib
import io
import json
import logging
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus, check_sources
from mindtrain.errors import DataError
from tests.data import forms


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """A file server, which is also a hub with one data set, some/corpus."""

    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        server.requests.append((path, self.headers["Range"], self.headers["Authorization"]))
        if server.refusals and (status := server.refusals.pop(0)):
            return self.answer(status, b"", **{"Retry-After": 7})
        if "/old-name/" in path:
            return self.answer(307, b"", Location=self.path.replace("old-name", "corpus"))
        if "datasets/some/corpus" in path:
            return self.answer_as_hub(path)
        if path not in server.files or server.down:
            return self.answer(503 if server.down else 404, b"")
        body, asked = server.files[path], self.headers["Range"]
        start = int(asked[6:-1]) if asked and server.ranges else 0
        if start >= len(body):
            return self.answer(416, b"")
        headers = {"ETag": digest(body), "Content-Type": server.content_type}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        server.files |= server.edits.pop(0) if server.edits else {}
        self.answer(206 if start else 200, body[start:], **headers)

    def answer_as_hub(self, path):
        files = self.server.files
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name[1:], "size": len(body), "oid": digest(body)}
                for name, body in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        name = "/" + self.path.partition("/resolve/")[2].partition("/")[2]
        # The hub redirects to its content network.
        self.answer(302, b"", Location=self.server.content_url + name)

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
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.content_url = f"http://127.0.0.1:{content.server_port}"
        server.files = {"/语料 a.jsonl": forms.FORMS["clean.jsonl"]}
        server.requests, server.refusals, server.cuts, server.edits = [], [], [], []
        server.ranges, server.down, server.content_type, server.pauses = (
            True,
            False,
            "text/plain",
            [],
        )
        monkeypatch.setenv("HF_TOKEN", "a-test-token")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # The library reads its other variables only on import.
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        clock = SimpleNamespace(**vars(time) | {"sleep": server.pauses.append})
        monkeypatch.setattr(_http, "time", clock)
        for each in (server, content):
            threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        content.shutdown()


@pytest.fixture
def fetch(server, tokenizer, tmp_path):
    def tokens(address=f"{server.url}/语料 a.jsonl?download=true", **settings):
        data = Corpus(DataConfig((address,), cache_dir=str(tmp_path), **settings)).prepare(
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


@pytest.mark.parametrize("changed", [None, "x" * 99, "x"])
def test_a_later_run_goes_on_only_with_the_same_file(server, fetch, reference_stream, changed):
    server.cuts = [40, *[0] * 4]
    with pytest.raises(DataError, match="Run again to go on"):
        fetch()
    texts = [changed] if changed else forms.TEXTS
    server.files["/语料 a.jsonl"] = forms.jsonl([{"text": text} for text in texts]).encode()
    server.requests.clear()
    assert fetch() == reference_stream(texts)
    assert [asked for _, asked, _ in server.requests] == ["bytes=40-"] + [None] * bool(changed)


def test_a_later_run_goes_on_with_a_hub_file(server, fetch, reference_stream, tmp_path):
    fetch(address := "hf://datasets/some/corpus")
    (whole,) = tmp_path.glob("downloads/*/*.jsonl")
    whole.with_name(".partial").write_bytes(whole.read_bytes()[:40])
    whole.unlink()
    assert fetch(address) == reference_stream(forms.TEXTS)
    assert server.requests[-1][1] == "bytes=40-"


def test_a_file_that_changes_while_it_is_cut_off_is_not_spliced(server, fetch, reference_stream):
    server.cuts = [40]
    server.edits = [
        {"/语料 a.jsonl": server.files["/语料 a.jsonl"].replace(b"Plain", b"Other")},
    ]
    assert fetch() == reference_stream([text.replace("Plain", "Other") for text in forms.TEXTS])


def test_a_web_page_is_refused(server, fetch):
    server.content_type = "text/html; charset=utf-8"
    with pytest.raises(DataError, match="is a web page"):
        fetch()


@pytest.mark.parametrize(
    ("pattern", "copies"),
    [
        ("", 4),
        ("/train", 3),
        ("/*.jsonl", 1),
        ("/train/*.zst", 1),
        ("/**/*.jsonl", 2),
        ("/train/0.parquet", 1),
    ],
)
def test_hub_files_folders_and_globs(server, fetch, reference_stream, pattern, copies):
    server.files["/train/0.parquet"] = forms.FORMS["rows.parquet"]
    server.files["/train/1.jsonl.zst"] = forms.FORMS["two frames.jsonl.zst"]
    server.files["/train/equal [2].jsonl"] = forms.FORMS["clean.jsonl"]
    server.files["/README.md"] = b"About"
    assert fetch(f"hf://datasets/some/corpus{pattern}") == reference_stream(forms.TEXTS) * copies
    assert len({path for path, *_ in server.requests if "/resolve/" in path}) == copies
    for path, _, token in server.requests:  # It goes to the hub, and not where that redirects.
        assert (token == "Bearer a-test-token") == ("datasets" in path)


@pytest.mark.parametrize("place", ["{url}/AA/{name}?a=b", "{hub}/AA/{name}", "{hub}/AA/*{end}"])
@pytest.mark.parametrize("name", ["a.zip", "wiki_00", "wiki_00.bz2", "a.arrow", "a.bin"])
def test_corpora_of_other_tools_are_downloaded(server, fetch, reference_stream, place, name):
    expected = reference_stream(forms.TEXTS)
    server.files[f"/AA/{name}"] = {
        "a.zip": forms.zipped({"a/b.csv": forms.table()}),
        "wiki_00": forms.articles().encode(),
        "wiki_00.bz2": bz2.compress(forms.articles().encode()),
        "a.arrow": forms.arrow(forms.records()),
        "a.bin": np.array(expected, "<u2").tobytes(),
    }[name]
    address = place.format(url=server.url, hub="hf://datasets/some/corpus", name=name, end=name[1:])
    assert fetch(address, token_dtype="uint16") == expected


def test_only_a_saved_data_sets_training_rows_are_downloaded(server, fetch, reference_stream):
    others = forms.records("text")[::-1]
    server.files = {
        **forms.saved_dataset(forms.records(), "/train/"),
        **forms.saved_dataset(others, "/test/"),
        "/dataset_dict.json": b'{"splits": ["train", "test"]}',
        "/train/cache-0743e98f69798d96.arrow": forms.arrow(others),
        "/train/data-00000-of-00001.arrow": forms.arrow(others),
        "/pytorch_model.bin": b"PK\3\4",
    }
    assert fetch("hf://datasets/some/corpus") == reference_stream(forms.TEXTS)
    large = {path for path, *_ in server.requests if re.search("/resolve/.*(arrow|bin)$", path)}
    assert len(large) == 2
    assert fetch("hf://datasets/some/corpus/test") == reference_stream(forms.TEXTS[::-1])


def test_the_token_follows_a_redirect_on_the_same_host(server, fetch):
    fetch("hf://datasets/some/old-name/语料 a.jsonl")
    tokens = {token for path, _, token in server.requests if "/corpus/resolve/" in path}
    assert tokens == {"Bearer a-test-token"}


def test_a_named_hub_file_needs_no_list(server, fetch):
    fetch("hf://datasets/some/corpus/语料 a.jsonl")
    assert [path for path, *_ in server.requests if path.startswith("/api/")] == []


def test_a_url_is_never_sent_the_token(server, fetch):
    fetch()
    assert {token for *_, token in server.requests} == {None}


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_busy_server_is_given_the_time_that_it_asks_for(
    server, fetch, reference_stream, monkeypatch, on_hub
):
    log = io.StringIO()
    monkeypatch.setattr(
        logging.getLogger("huggingface_hub"), "handlers", [logging.StreamHandler(log)]
    )
    server.refusals = [429, None, 503] if on_hub else [429]  # The hub first lists the files.
    address = "hf://datasets/some/corpus" if on_hub else f"{server.url}/语料 a.jsonl?key=secret"
    assert fetch(address) == reference_stream(forms.TEXTS)
    assert sum(server.pauses) >= (14 if on_hub else 7)
    assert re.search(r"Waiting \d", log.getvalue())
    assert "secret" not in log.getvalue()


@pytest.mark.parametrize("pattern", ["*.jsonl", "语料 a.jsonl", None])
def test_the_cache_serves_offline_and_after_a_refusal(server, fetch, monkeypatch, capsys, pattern):
    address = f"hf://datasets/some/corpus/{pattern}" if pattern else f"{server.url}/语料 a.jsonl"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="HF_HUB_OFFLINE"):
        fetch(address)
    assert server.requests == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    expected = fetch(address)
    server.refusals = [403, 403]
    assert fetch(address) == expected
    assert "(HTTP 403): using the cached copy" in capsys.readouterr().err
    server.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (fetch(address), server.requests) == (expected, [])


def test_a_partly_cached_data_set_is_not_taken_for_the_whole(server, fetch, monkeypatch):
    server.files["/b.jsonl"] = b'{"text": "b"}'
    fetch("hf://datasets/some/corpus/b*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="is not cached"):
        fetch("hf://datasets/some/corpus/*.jsonl")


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
        ("hf://datasets/some/other", "Cannot list the data set some/other"),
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
