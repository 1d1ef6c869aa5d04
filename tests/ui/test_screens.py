"""Each screen's work, in a browser."""

import json
import re
import shlex
import shutil
import signal
import sys

import pytest
from playwright.sync_api import expect

from mindtrain.console import format_bytes
from tests.assistant import CHINESE, MARKUP, SUM, THOUGHT, TOOL
from tests.launching import Job, assert_all_end, wait_for_steps, wait_until
from tests.support import SMALL, command, flags, records, series, write_records

pytestmark = pytest.mark.slow
ODD_NAME = "<img src=x onerror=alert(1)> 实验&"


def ready(page):
    page.wait_for_function("() => window.socket?.connected && window.did_handshake")
    return page


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("listbox")).to_have_count(0)


def enter(page, label, text):
    """A menu that has just closed takes the focus back, and what is typed just then is lost."""
    field = page.get_by_label(label, exact=True)
    wait_until(lambda: field.fill(text) or field.input_value() == text, 30)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def figure(page, label):
    return page.locator(".cell", has=page.get_by_text(label, exact=True)).locator(".figure")


def test_from_nothing_to_an_exported_model(
    serve_page, visit, look, corpus, tmp_path, capsys, monkeypatch
):
    shutil.copy(corpus, tmp_path / "corpus.jsonl")
    write_records(
        tmp_path / "chats.jsonl", [{"prompt": f"{n}?", "response": MARKUP} for n in range(9)]
    )
    monkeypatch.chdir(tmp_path)
    with serve_page() as ui:
        page = ready(visit(ui.address()))
        expect(page.get_by_text("No runs yet")).to_be_visible()
        look(page, "runs-empty")
        press(page, "Start your first run")
        expect(page.get_by_text("It fits")).to_be_visible()

        choose(page, "Plan for", "RTX 3090")
        choose(page, "Size", "llama-1b")
        enter(page, "Tokens in a row", "2048")
        expect(page.get_by_text("It does not fit")).to_be_visible()
        page.get_by_role("switch", name="Recompute activations").click()
        choose(page, "Precision", "bf16")
        words = "--model llama-1b --max-seq-len 2048 --precision bf16 --grad-checkpointing block"
        plan = json.loads(command(capsys, "plan", *words.split(), "--card", "3090", "--json")[1])
        expect(page.locator(".command")).to_contain_text(words)
        expect(page.locator(".plan .notice")).to_contain_text(format_bytes(plan["peak_bytes"]))
        expect(page.locator(".legend")).to_contain_text(format_bytes(plan["items"]["activations"]))
        expect(page.locator(".memory-bar svg")).to_be_visible()

        choose(page, "Files and folders", "chats.jsonl")
        choose(page, "Objective", "Fine-tune on conversations (SFT)")
        press(page, "Show rows")
        expect(page.locator(".row-text .learned").first).to_have_text(f"{MARKUP}<|im_end|>")
        expect(page.locator(".row-text .given").first).to_contain_text("<|im_start|>user")
        expect(page.locator(".plan.stale")).to_have_count(0)
        look(page, "new-run")

        ready(page.reload() and page)
        enter(page, "Run name", "../outside")
        expect(page.get_by_role("button", name="Start")).to_be_disabled()
        choose(page, "Files and folders", "corpus.jsonl")
        choose(page, "Size", "tiny")
        choose(page, "Unit", "steps")
        fields = {
            "Run name": "第一次",
            "Length": "99999",
            "Tokens in a row": "32",
            "Steps between evaluations": "40",
        }
        for label, value in fields.items():
            enter(page, label, value)
        expect(page.locator(".command")).to_contain_text("--eval-every 40 --train-steps 99999")
        shown = page.locator(".command").inner_text()
        press(page, "Start")
        expect(page.locator(".badge")).to_have_text("Running")
        expect(page.locator(".sample").first).to_be_visible()
        expect(page.locator(".log")).to_contain_text("held-out loss")
        expect(figure(page, "Time left")).to_have_text(re.compile(r"\d+ (s|min)|h"))
        expect(page.locator(".curve svg").first).to_contain_text("held out")
        look(page, "run")
        run = tmp_path / "runs/第一次"
        (started,) = (p for p in ui.children() if "fit" in p.cmdline())
        assert started.cmdline()[3:-1] == shlex.split(shown)
        ui.process.send_signal(signal.SIGINT)
        assert "Traceback" not in ui.finish(60)[1]

    wait_for_steps(run, len(series(run, "step")) + 3)  # It has outlived the page's process.
    with serve_page() as ui:
        page = ready(visit(ui.address()))
        page.get_by_role("link", name="第一次").click()
        for state, action in (("Running", "Stop"), ("Stopped", "Resume"), ("Running", "Stop")):
            expect(ready(page).locator(".badge")).to_have_text(state)
            press(page, action)
        expect(page.locator(".badge")).to_have_text("Stopped")
        steps = [record["step"] for record in records(run)]
        assert steps == sorted(set(steps))

        choose(page, "Text or exam", "corpus.jsonl")
        press(page, "Evaluate")
        scores = json.loads(
            command(capsys, "eval", "--checkpoint", run, "--data", "corpus.jsonl", "--json")[1]
        )
        expect(page.locator(".result").first).to_contain_text(f"loss {scores['loss']:.4f}")
        choose(page, "Format", "PEFT, a LoRA run's adapter")
        press(page, "Export")
        expect(page.locator(".card .notice.bad")).to_contain_text("Use --format")
        choose(page, "Format", "Hugging Face, for transformers and vLLM")
        press(page, "Export")
        expect(page.get_by_text("Wrote")).to_be_visible()
        assert list(run.glob("exports/*/model.safetensors"))
        look(page, "run-stopped")
        assert "Traceback" not in ui.said()


def test_runs_of_the_command_line_failures_and_comparing(
    serve_page, visit, look, fit, corpus, tmp_path
):
    fit(f"runs/{ODD_NAME}", train_steps=30, lr=0.01)
    (tmp_path / "broken.jsonl").write_text("{")
    (tmp_path / "tokenize.py").write_text("print('A file among the data was run.')")
    words = flags(
        **SMALL | {"data": corpus, "out_dir": tmp_path / "runs/long", "train_steps": 99999}
    )
    with serve_page() as ui, Job(sys.executable, "-m", "mindtrain", "fit", *words) as long:
        page = ready(visit(f"{ui.address()}/new"))
        choose(page, "Files and folders", "broken.jsonl")
        enter(page, "Run name", "broken")
        expect(page.locator(".command")).to_contain_text("runs/broken")
        press(page, "Start")
        expect(page.locator(".badge")).to_have_text("Failed")
        expect(page.get_by_role("alert")).to_contain_text("broken.jsonl")
        look(page, "run-failed")

        ready(page.goto(ui.address()) and page)
        row = page.locator(".run-row", has_text="long")
        expect(row.locator(".badge")).to_have_text("Running")
        expect(page.locator(".run-row", has_text=ODD_NAME).locator(".badge")).to_have_text(
            "Finished"
        )
        wait_for_steps(tmp_path / "runs/long", 40)
        look(page, "runs")
        long.process.kill()
        expect(row.locator(".badge")).to_have_text("Killed")
        for name in (ODD_NAME, "long"):
            page.get_by_role("checkbox", name=f"Compare {name}").click()
        press(page, "Compare")
        expect(page.locator(".table")).to_contain_text(re.compile(r"optim\.lr\s*0\.01\s*0\.003"))
        expect(page.locator(".curve svg").first).to_contain_text(ODD_NAME)
        page.locator(".curve").first.hover()
        look(page, "compare")

        page.goto(f"{ui.address()}/run?name=long")
        expect(page.locator(".log")).to_contain_text("grad norm")
        page.goto(f"{ui.address()}/run?name=../runs/long")
        expect(page.get_by_text("There is no such run")).to_be_visible()
        assert "Traceback" not in ui.said()


def test_chat_side_by_side(serve_page, visit, look, assistant, trained, tmp_path):
    for name, run in (("assistant", assistant), ("base", trained)):
        shutil.copytree(run, tmp_path / "runs" / name)
    with serve_page() as ui:
        page = ready(visit(f"{ui.address()}/chat?run=assistant"))
        first, second = (page.locator(".pane").nth(index) for index in range(2))

        def send(text, is_new=True):
            if is_new:
                press(page, "New chat")
                expect(page.locator(".turn")).to_have_count(0)
            expect(page.get_by_role("button", name="Send")).to_be_enabled()
            enter(page, "Message", text)
            page.get_by_label("Message", exact=True).press("Enter")

        page.get_by_text("Settings").click()
        enter(page, "Temperature", "0")
        for text, answer in (("你好", CHINESE), ("Markup.", MARKUP), ("2+3?", SUM)):
            send(text)
            expect(first.locator(".content")).to_have_text(answer)
        expect(first.locator(".reasoning")).to_contain_text(THOUGHT)
        look(page, "chat-reasoning")
        send("龘" * 200, is_new=False)
        expect(first.get_by_role("alert")).to_contain_text("start a new chat")

        page.get_by_role("switch", name="Side by side").click()
        choose(page, "Second model", "base")
        expect(second).to_contain_text("continues your text")
        expect(first.locator(".turn")).to_have_count(0)
        enter(page, "Tools, as JSON", json.dumps([TOOL]))
        page.get_by_text("Settings").click()
        send("Rain?")
        expect(first.locator(".call")).to_contain_text('weather({"city": "北京"})')
        send("sunny", is_new=False)
        expect(first.locator(".content").last).to_have_text("No.")
        expect(second.locator(".turn.user")).to_have_count(2)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        look(page, "chat")
        servers = [child for child in ui.children() if "mindtrain.cli.helper" in child.cmdline()]
        assert len(servers) == 2
        assert "Traceback" not in ui.said()
        ui.process.kill()
        assert_all_end(servers)


def test_in_chinese_behind_a_password(serve_page, visit, look):
    with serve_page("--password", "芝麻开门") as ui:
        page = visit(ui.address(), "zh-CN")
        for password in ("wrong", "芝麻开门"):
            look(page, "sign-in")
            enter(page, "密码", password)
            press(page, "登录")
        expect(ready(page).get_by_text("还没有训练记录")).to_be_visible()
        page.get_by_role("link", name="对话").click()
        expect(page.get_by_text("还没有可以对话的模型")).to_be_visible()
        page.get_by_role("link", name="新建训练").click()
        expect(page.get_by_text("放得下")).to_be_visible()
        look(page, "new-run-chinese")
        press(page, "English")
        expect(page.get_by_text("Memory plan")).to_be_visible()


def test_learning_from_a_reward(serve_page, visit, look, assistant, tmp_path, monkeypatch):
    shutil.copytree(assistant, tmp_path / "runs/assistant")
    prompts = [{"prompt": f"Count{'.' * n}", "answer": "three"} for n in range(1, 9)]
    write_records(tmp_path / "prompts.jsonl", prompts)
    monkeypatch.chdir(tmp_path)
    with serve_page() as ui:
        page = ready(visit(ui.address() + "/new"))
        expect(page.get_by_label("Samples for each prompt")).to_be_hidden()
        choose(page, "Files and folders", "prompts.jsonl")
        choose(page, "Objective", "Learn from rewards (GRPO)")
        choose(page, "Reward", "Contains the answer")
        choose(page, "Start from", "assistant")
        choose(page, "Unit", "steps")
        fields = {"Run name": "rl", "Length": "3", "Tokens in a sample": "16", "KL weight": "0.1"}
        for label, value in fields.items():
            enter(page, label, value)
        expect(page.locator(".command")).to_contain_text("--reward contains --max-new-tokens 16")
        expect(page.locator(".legend")).to_contain_text("Other models")
        press(page, "Show rows")
        expect(page.locator(".row-text .given").first).to_contain_text("Count.")
        expect(page.locator(".row-text .learned")).to_have_count(0)
        look(page, "new-run-rewards")
        press(page, "Start")
        expect(page.locator(".badge")).to_have_text("Finished")
        reward = series(tmp_path / "runs/rl", "val_reward")[-1]
        expect(figure(page, "Held-out reward")).to_have_text(f"{reward:.4f}")
        expect(page.locator(".curve:visible svg").first).to_contain_text("held out")
        expect(page.locator(".sample").first).to_contain_text("[reward ")
        look(page, "run-rewards")
        assert "Traceback" not in ui.said()
