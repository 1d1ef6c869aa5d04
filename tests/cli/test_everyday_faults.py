"""Full disks, closed streams, odd folders and hostile text."""

import gzip
import json
import os
import pty
import re
import resource
import subprocess
import sys
from contextlib import suppress

import pytest

from mindtrain import console
from mindtrain.data.formats import decoding, document
from tests.support import ROOT, SMALL, command, flags, records, write_corpus, write_records


@pytest.mark.parametrize(
    "line",
    [
        "export --checkpoint RUN --out OUT/model",
        "export --checkpoint RUN --out OUT/model.gguf",
        "export --checkpoint MINIMIND --out OUT/model.pth",
        "report RUN --out OUT/report.png",
        "tokenizer --data CORPUS --vocab-size 320 --out-dir OUT",
        "prepare --data CORPUS --tokenizer RUN --data.cache_dir OUT",
        "eval --data CORPUS --checkpoint RUN --data.cache_dir OUT",
        "fit --data CORPUS --init-from RUN --max-seq-len 32 --tracker none --out-dir OUT",
    ],
)
def test_a_failed_write_gives_one_clear_line(
    line, fit, trained, corpus, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would leave it cut short.
    names = {"RUN": trained, "CORPUS": corpus, "OUT": tmp_path / "out"}
    if "MINIMIND" in line:
        names["MINIMIND"] = fit(
            model="minimind2-small", hidden_size=64, num_layers=1, train_steps=1
        )
    words = [re.sub("|".join(names), lambda found: str(names[found[0]]), w) for w in line.split()]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status, _, said = command(capsys, *words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    last = said.splitlines()[-1]
    assert status == 1 and re.match(r"error: .*(too large|No space)", last), said
    assert ("--resume" in last) <= (words[0] == "fit")
    assert words[0] != "export" or not list(tmp_path.glob("out/*"))


def shell(redirection, *words):
    script = f'exec "$0" -m mindtrain "$@" {redirection}'
    words = ["bash", "-c", script, sys.executable, *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=200, cwd=ROOT)


def test_a_full_standard_output_gives_one_line():
    done = shell("> /dev/full", "fit", "--print-config")
    assert done.returncode == 1 and re.fullmatch(r"error: .*No space left.*\n", done.stderr)


def test_fit_trains_with_standard_error_closed(corpus, tmp_path):
    done = shell(
        "2>&- <&-", "fit", *flags(**SMALL, data=corpus, out_dir=tmp_path / "run"), "--json"
    )
    assert json.loads(done.stdout)["finished"] and len(records(tmp_path / "run")) == 4


@pytest.mark.parametrize("pattern", ["*.jsonl", "../p [2024]/*.jsonl", "../**/[ab].jsonl"])
def test_a_glob_in_a_folder_with_brackets(pattern, tmp_path, capsys, monkeypatch):
    (folder := tmp_path / "p [2024]").mkdir()
    monkeypatch.chdir(folder)
    write_corpus(folder / "a.jsonl")
    out = command(capsys, "prepare", "--data", pattern, "--vocab-size", 320, "--json")[1]
    assert json.loads(out)["documents"] == 60


def test_no_terminal_escape_gets_out_of_a_file(trained, tmp_path, capsys):
    escape = "\x1b]0;title\x07\x9b2J"
    text = write_records(tmp_path / "a.jsonl", [{escape: 1, "b": []}])
    guessed = write_records(tmp_path / "b.jsonl", [{f"a{escape}": "the cat sees a dog"}] * 3)
    (run := tmp_path / f"run{escape}").mkdir()
    write_records(run / "metrics.jsonl", [{"step": 1, "loss": 1}])
    for words in (["prepare", "--data", text], ["prepare", "--data", guessed], ["report", run]):
        more = ["--tokenizer", trained] if words[0] == "prepare" else []
        printed = "".join(command(capsys, *words, *more)[1:])
        assert "\\x1b]0;title" in printed and not re.search("[\x1b\x07\x9b]", printed)


@pytest.mark.parametrize("objective", ["pretrain", "sft"])
def test_a_huge_cell_is_refused_before_it_is_read(
    objective, trained, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(document, "MAX_RECORD_CHARS", 2**16)
    (file := tmp_path / "a.csv.gz").write_bytes(
        gzip.compress(b"text,prompt,response\n" + b"a" * 2**25)
    )
    furthest = [0]

    class Watched(gzip.GzipFile):
        def read1(self, size=-1):
            furthest[0] = max(furthest[0], self.tell() + 2 * size)
            return super().read1(size)

    monkeypatch.setattr(decoding, "open_bytes", Watched)
    said = command(
        capsys, "prepare", "--data", file, "--tokenizer", trained, "--objective", objective
    )[2]
    assert "line 2: the record is longer" in said and 2**16 < furthest[0] < 2**20


def test_a_plain_progress_line_only_ends_a_silence(capsys, monkeypatch):
    clock = [0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(console, "_last_said", 0)
    with console.progress("training", 10, percent=False) as report:
        for step, clock[0] in enumerate((20, 40, 60, 100), 1):
            report(step, f"step {step}/10")
            console.say("a record") if step < 4 else None
    assert capsys.readouterr().err == "a record\n" * 3 + "training step 4/10\n"


def on_a_terminal(*words):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "mindtrain", *map(str, words)]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "150"}
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, cwd=ROOT, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 2**16):
                shown += chunk
    os.close(ours)
    return shown.decode()


@pytest.mark.slow
def test_a_terminal_shows_one_bar_that_counts_the_steps(corpus, tmp_path):
    settings = SMALL | {"train_steps": 400, "stop_after": 150, "log_every": 10, "eval_every": 50}
    shown = on_a_terminal("fit", *flags(**settings, data=corpus, out_dir=tmp_path / "run"))
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown)
    logged = 0
    for is_bar, step in re.findall(r"(training [^\r\n]*?)?step (\d+)/400", text):
        assert not is_bar or logged <= int(step) <= logged + 10
        logged = logged if is_bar else int(step)
    assert re.search(r"training [^\n]*step \d+/400", text) and "target tokens/s" in text
    assert not re.search(
        r"training [^\r\n]*\r?\nevaluating", text
    ) and "Warning:" not in text.replace("Warning: this run", "")


@pytest.mark.slow
def test_a_cached_model_draws_no_bar(hub):
    hub(model := "HuggingFaceTB/SmolLM2-135M-Instruct", "*.json", "*.safetensors")
    shown = on_a_terminal(
        "chat", "--checkpoint", model, "--prompt", "Hi", "--greedy", "--max-new-tokens", 1
    )
    assert re.fullmatch(r"\w+\s+\(Cut off[^\n]*\s+", shown), shown


@pytest.mark.slow
def test_an_export_shows_no_warning_of_a_library(trained, tmp_path):
    done = shell("", "export", "--checkpoint", trained, "--out", tmp_path / "hf")
    assert "same logits" in done.stdout and done.stderr == ""
