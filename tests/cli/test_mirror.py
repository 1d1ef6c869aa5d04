"""HF_ENDPOINT, in a process of its own, as the hub's library reads it on import."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import command, process

COMMIT = "a" * 40


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if "/resolve/" in path:
            body = files[name := path.rpartition("/")[2]]
            self.server.served.add(name)
        elif "/tree/" in path:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(body),
                    "oid": hashlib.sha1(body).hexdigest(),
                }
                for name, body in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_models_tokenizers_and_data_come_from_the_mirror(trained, corpus, tmp_path, capsys):
    assert command(capsys, "export", "--checkpoint", trained, "--out", tmp_path / "hf")[0] == 0
    local = ["eval", "--checkpoint", tmp_path / "hf", "--data", corpus, "--json"]
    remote = ["--checkpoint", "some/model", "--tokenizer", "some/tokenizer"]
    remote += ["--data", "hf://datasets/some/corpus/*.jsonl"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = {file.name: file.read_bytes() for file in (corpus, *local[2].iterdir())}
        server.served = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        done = process("mindtrain", "eval", *remote, "--json", env=env)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert server.served >= {corpus.name, "model.safetensors", "tokenizer.json"}
    expected = json.loads(command(capsys, *local)[1])["loss"]
    assert json.loads(done.stdout)["loss"] == pytest.approx(expected)
