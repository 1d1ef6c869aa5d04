"""Whom the page answers, which files it touches, and that each of its texts has a translation."""

import ast
import re
import sys

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocket, WebSocketDisconnect

import mindtrain
from mindtrain.errors import ConfigError
from mindtrain.tracking import comparison
from mindtrain.tracking.status import describe_process, write_status
from mindtrain.ui.chinese import CHINESE
from mindtrain.ui.folders import Folders
from mindtrain.ui.guard import Guard
from mindtrain.ui.runs import RunView
from tests.launching import Job
from tests.support import ROOT, SMALL

HOME = "127.0.0.1:8080"


def guarded(password=None, hosts=()):
    async def page(scope, receive, send):
        if scope["type"] == "http":
            return await PlainTextResponse("page")(scope, receive, send)
        await WebSocket(scope, receive, send).accept()

    return TestClient(Guard(page, password, hosts), base_url=f"http://{HOME}")


def is_let_in(client, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        with client.websocket_connect(f"ws://{HOME}/socket", headers=dict(headers)):
            has_socket = True
    except WebSocketDisconnect:
        has_socket = False
    assert has_socket == (client.get("/", headers=headers).text == "page")
    return has_socket


def test_other_origins_and_hosts_are_refused():
    client = guarded()
    assert is_let_in(client, origin=f"http://{HOME}")
    assert is_let_in(
        client, host="localhost:9", sec_fetch_site="cross-site", sec_fetch_mode="navigate"
    )
    for origin in ("http://example.test", "http://127.0.0.1:9", "null"):
        assert not is_let_in(client, origin=origin)
    for host in ("example.test:8080", "127.0.0.1.example.test", "192.0.2.1", "["):
        assert not is_let_in(client, host=host, origin=f"http://{host}")
    assert not is_let_in(client, sec_fetch_site="cross-site", sec_fetch_mode="no-cors")
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]


def test_a_password_guards_pages_and_sockets():
    client = guarded("开门 &", ["Box.test"])
    assert not is_let_in(client)
    assert not is_let_in(client, cookie="mindtrain_session=")
    assert client.post("/sign-in", data={"password": "开门"}).status_code == 401
    assert client.post("/sign-in", content=b"a" * 9999).status_code == 413
    assert client.post("/sign-in", data={"password": "开门 &"}).text == "page"
    cookie = f"mindtrain_session={client.cookies['mindtrain_session']}"
    answers = [
        is_let_in(client, host=host, cookie=cookie)
        for host in ("box.test:1", "192.0.2.1", "other.test")
    ]
    assert answers == [True, True, False]


def test_it_keeps_to_its_folders(tmp_path):
    for name in (
        "in/a/text.txt",
        "in/.hidden/b.txt",
        "in/linked/c.txt",
        "in/runs/r/checkpoints/step-00000001/x.txt",
        "out/secret.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("a")
    (tmp_path / "in/linked/link.txt").symlink_to(tmp_path / "out/secret.txt")
    (tmp_path / "in/runs/away").symlink_to(tmp_path / "out")
    folders = Folders(tmp_path / "in/runs", [tmp_path / "in"])
    assert list(folders.data_choices().values()) == ["a/", "a/text.txt", "linked/", "linked/c.txt"]
    assert list(Folders(folders.runs, [tmp_path / "in/a"]).data_choices().values()) == [
        "a/",
        "text.txt",
    ]
    (folders.runs / "checkpoints/.ui").mkdir(parents=True)
    assert list(folders.run_folders()) == ["checkpoints", "r"]
    assert folders.checked(str(tmp_path / "in/a")) == str(tmp_path / "in/a")
    for path in ("out", "in/../out/secret.txt", "in/linked", "in/linked/link.txt", "in/*/*"):
        with pytest.raises(ConfigError):
            folders.checked(str(tmp_path / path))
    for name in ("", "..", "../x", "a/b", "-x", "a b", "a\n", "r", "away", "x" * 65):
        with pytest.raises(ConfigError):
            folders.new_run(name)


def test_a_run_says_how_it_is_and_how_it_ended(corpus, tmp_path):
    seen = []

    class Watch(mindtrain.Callback):
        def on_start(self, trainer):
            assert RunView("run", tmp_path).state == "preparing"

        def on_step(self, trainer, record):
            seen.append(RunView("run", tmp_path).state)
            assert trainer.step < 4, "That went wrong."

    config = SMALL | {"data": corpus, "out_dir": tmp_path}
    mindtrain.fit(config | {"stop_after": 2}, callbacks=[Watch()])
    run = RunView("run", tmp_path)
    assert (run.state, run.numbers["step"], run.numbers["total_steps"]) == ("stopped", 2, 4)
    assert "step 2/4" in run.log
    with pytest.raises(AssertionError):
        mindtrain.fit({"resume": tmp_path}, callbacks=[Watch()])
    run = RunView("run", tmp_path)
    assert (seen, run.state) == (["running"] * 4, "failed")
    assert run.error.startswith("That went wrong.")
    mindtrain.fit({"resume": tmp_path})
    assert RunView("run", tmp_path).state == "finished"
    assert RunView("old", ROOT / "tests/formats/v1/pretrain").state == "idle"


def test_a_run_of_the_page_is_stopped_only_when_it_can_be_resumed(corpus, tmp_path):
    job = RunView("run", tmp_path).job
    job.file.parent.mkdir()
    with Job(sys.executable, "-c", "import time; time.sleep(600)") as exiting:
        write_status(job.file, describe_process(exiting.process.pid))
        mindtrain.fit(SMALL | {"data": corpus, "out_dir": tmp_path, "stop_after": 2})
        with pytest.raises(ConfigError, match="under way"):
            job.start("--resume")
        assert RunView("run", tmp_path).state == "running"
    assert RunView("run", tmp_path).state == "stopped"


def test_every_text_has_its_chinese_and_no_more():
    files = (ROOT / "mindtrain/ui").glob("*.py")
    nodes = [n for f in files if f.stem != "chinese" for n in ast.walk(ast.parse(f.read_text()))]
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    # Whatever starts as a sentence or a label does is for the user, unless it is a docstring.
    others = {
        n.value.value
        for n in nodes
        if isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)
    }
    others |= {
        part.value
        for n in nodes
        if isinstance(n, ast.JoinedStr)
        for part in n.values
        if isinstance(part, ast.Constant)
    }
    untranslated = {
        text for text in texts - others - CHINESE.keys() if re.match(r"[A-Z][a-z]*( |$)", text)
    }
    assert untranslated == {
        *(
            "English",
            "Authorization",
            "Traceback (most recent call last)",
            "That form is too large.",
        ),
        "Requests from other sites are refused.",
        "To use this host name, start `mindtrain ui` with --allow-host.",
    }
    assert CHINESE.keys() - texts == {*comparison._LABELS.values(), "largest gap in loss"} - texts
    for english, chinese in CHINESE.items():
        assert set(re.findall(r"{\w+}", english)) == set(re.findall(r"{\w+}", chinese))


def test_the_pages_process_does_not_import_torch():
    Job(
        sys.executable, "-c", "import sys, mindtrain.ui.app; assert 'torch' not in sys.modules"
    ).finish()
