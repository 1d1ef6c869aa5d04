"""Hub names against a local server that answers every request with one status."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch

import mindtrain
from mindtrain.interop.sources import open_source
from tests.interop.test_import import saved


@pytest.fixture
def server(monkeypatch, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_error(self.server.status)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.requests = 403, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        constants = huggingface_hub.constants  # It reads the environment only on import.
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_offline", [False, True])
def test_cached_files_are_used_offline_and_when_the_hub_refuses(
    server, is_offline, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.raises(mindtrain.MindtrainError, match="hub did not supply it"):
        open_source("owner/model")
    cached, commit, ids = tmp_path / "models--owner--model", "a" * 40, torch.arange(9)[None]
    theirs = saved(cached / "snapshots" / commit)
    (cached / "refs").mkdir(exist_ok=True)
    (cached / "refs/main").write_text(commit)
    torch.testing.assert_close(open_source("owner/model").model()(ids), theirs(ids).logits)
    assert (server.requests == 0) == is_offline


@pytest.mark.parametrize("status", [403, 404, 400, 500, "offline"])
def test_the_hub_fixture_skips_only_for_a_model_that_is_out_of_reach(
    server, status, hub, monkeypatch
):
    server.status = status
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", status == "offline")
    with pytest.raises((pytest.skip.Exception, OSError)) as caught:
        hub("owner/model", "config.json")
    assert (caught.type is pytest.skip.Exception) == (status not in (400, 500))
