import json
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
import sentencepiece

from mindtrain.cli.main import COMMANDS
from mindtrain.config.resolve import load_config
from mindtrain.data.sources import stories
from tests.config.parsing import config_from_flags
from tests.support import ROOT, SMALL, command, flags, records, series, write_records

CONFIGS = sorted(path.name for path in (ROOT / "configs").glob("*.yaml"))
SHRUNK = {"hidden_size": 64, "num_layers": 1, "vocab_size": 320, "max_seq_len": 16}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SAMPLING = "grpo.yaml", "ppo.yaml"


@pytest.mark.parametrize("name", CONFIGS)
def test_every_shipped_config_runs_shrunk(name, corpus, trained, tmp_path, capsys):
    if name.endswith(("sft.yaml", "lora.yaml", "dpo.yaml", "reward.yaml", *SAMPLING)):
        pairs = [{"prompt": "a", "chosen": "the cat", "rejected": "a dog"}] * 4
        corpus = write_records(tmp_path / "pairs.jsonl", pairs)
    shrunk = flags(
        **SHRUNK, data=corpus, train_steps=2, tracker="none", compile=False, tokenizer="null"
    )
    shrunk += ["--teacher", trained] * ("distill" in name)
    shrunk += ["--model.num_heads", 8] * ("3b" in name)  # its 24 do not divide this width
    shrunk += ["--model.num_heads", 2] * ("tuned" in name)  # nor do its 3
    shrunk += ["--lr", 1e-2] * ("qlora" in name)  # its own rate is for a trained base
    shrunk += flags(reward="format", max_new_tokens=4, max_seq_len=64) * name.endswith(SAMPLING)
    status, out, _ = command(capsys, "fit", "--config", name, *shrunk, "--json")
    result = json.loads(out)
    assert (status, result["step"], result["out_dir"]) == (0, 2, f"runs/{name[:-5]}")
    assert result["val_reward"] == 0 if name.endswith(SAMPLING) else result["val_loss"] < 6


def test_a_run_says_and_records_what_it_does(capsys):
    _, out, said = command(
        capsys, "fit", *flags(**SMALL, batch_size=2, grad_accum=3), "--train.eval_rows", 4
    )
    assert out == ""
    for text in (
        "built-in sample",
        "parameters",
        "2 × length 32 × accumulation 3 × devices 1 = 192",
        "bits per byte",
        "peak memory",
    ):
        assert text in said
    assert series("runs/tiny", "tokens") == [192, 384, 576, 768]
    assert records("runs/tiny")[0].keys() >= {
        "grad_norm",
        "lr",
        "tokens_per_s",
        "peak_memory_bytes",
    }
    assert [record["step"] for record in records("runs/tiny", "val_bpb")] == [4]


def test_runs_without_an_out_dir_get_new_folders_and_resume_finds_the_newest(corpus, capsys):
    words = ["fit", *flags(**SMALL, data=corpus)]
    for extra in (["--stop-after", 1], ["--stop-after", 2], ["--resume"]):
        assert command(capsys, *words, *extra)[0] == 0
    assert (len(records("runs/tiny")), len(records("runs/tiny-2"))) == (1, 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit --data missing.txt", "missing.txt"),
        ("fit --bach-size 2", "Did you mean --batch-size?"),
        ("fit --config rtx3080.yaml", "Did you mean rtx3090.yaml?"),
        ("fit --model tinny", "Did you mean tiny?"),
        ("fit --hidden-size 100", "does not divide into 8 heads"),
        ("fit --model gpt2-124m --max-seq-len 2048", "1024 positions"),
        ("fit --lr", "expected one argument"),
        ("fit --batch-size 0", "--batch-size must be at least 1"),
        ("fit --resume nowhere", "nowhere does not exist"),
        ("fit --device cuda:99", "There is no device cuda:99"),
        ("fit --train-steps 2 --epochs 1", "not both"),
        ("fot", "Did you mean fit?"),
        ("generate --prompt a", "--checkpoint"),
        ("generate --checkpoint .", "holds no checkpoint"),
    ],
)
def test_a_mistake_is_a_short_error_before_any_work(line, message, capsys, tmp_path):
    status, out, said = command(capsys, *line.split())
    assert status != 0
    assert message in said
    assert (out, said.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


def test_a_folder_that_holds_a_run_is_left_alone(trained, capsys):
    def contents():
        return {path: path.read_bytes() for path in trained.rglob("*") if path.is_file()}

    before = contents()
    status, _, said = command(capsys, "fit", "--out-dir", trained)
    assert (status, said.count("\n")) == (1, 1)
    assert "already holds a run" in said
    assert contents() == before


def test_tokenizer_then_prepare(corpus, capsys):
    words = ["tokenizer", "--data", corpus, "--vocab-size", 320, "--out-dir", "t", "--json"]
    assert json.loads(command(capsys, *words)[1])["vocab_size"] == 320
    assert "already holds" in command(capsys, *words)[2]

    _, out, said = command(capsys, "prepare", *flags(data=corpus, tokenizer="t", show=1), "--json")
    processor = sentencepiece.SentencePieceProcessor("t/tokenizer.model")
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    tokens = sum(len(ids) + 1 for ids in processor.encode(texts))
    assert json.loads(out).items() >= {"documents": 60, "tokens": tokens, "skipped": 0}.items()
    assert texts[0] in said


@pytest.mark.parametrize("name", COMMANDS)
def test_help_imports_nothing_heavy(name):
    words = [sys.executable, "-X", "importtime", "-m", "mindtrain", name, "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--json" in done.stdout
    assert "(type:" not in done.stdout
    assert "jsonargparse" in imported
    assert not imported & {"torch", "mlflow", "numpy"}


@pytest.mark.slow
def test_the_quickstart_learns_and_prints_text(tmp_path):
    before = set((ROOT / "runs").glob("quickstart-*"))
    done = subprocess.run(
        [ROOT / "launch/quickstart.sh"], capture_output=True, text=True, check=True
    )
    (run,) = set((ROOT / "runs").glob("quickstart-*")) - before
    run = shutil.move(run, tmp_path)
    assert series(run, "val_loss")[-1] < series(run, "loss")[0] - 2
    assert "Memory per cpu device" in done.stderr and "synthetic" in done.stderr
    # Its text is grammatical if it has the sample's runs of words, or of Chinese characters.
    english, chinese = done.stdout.split("从前，", 1)
    for language, text, cut in (("en", english, str.split), ("zh", chinese.strip(), list)):
        known = {pair for story in stories.generate(language) for pair in pairwise(cut(story))}
        pairs = list(pairwise(cut(text)))
        assert len(pairs) > 20 and sum(pair in known for pair in pairs) > 0.9 * len(pairs), text


@pytest.mark.slow
@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_loss_falls_on_real_text(language, shared, capsys):
    settings = flags(data=shared / "data/pretrain" / language, train_steps=60, tracker="none")
    assert command(capsys, "fit", "--config", "quickstart", *settings)[0] == 0
    assert series("runs/quickstart", "val_loss")[-1] < series("runs/quickstart", "loss")[0] - 1


def test_the_printed_config_is_taken_back(capsys, tmp_path):
    words = ["--config", "quickstart", "--out-dir", "out", "--lr", "1e-5", "--callbacks", "a.B"]
    status, out, _ = command(capsys, "fit", "--print_config", *words)
    assert (status, list(tmp_path.iterdir())) == (0, [])
    (tmp_path / "printed.yaml").write_text(out)
    assert load_config("printed.yaml") == config_from_flags(*words)

    words = ["--data", "https://a.test/a.txt?key=secret", "--print-config", "--json"]
    printed = json.loads(command(capsys, "prepare", *words)[1])
    assert printed["data"]["paths"] == ["https://a.test/a.txt?key=REDACTED"]


@pytest.mark.parametrize("text", ["a: [b", "null", "--json", "-1", "{class_path: a.B}", ""])
def test_a_prompt_stays_text(text):
    assert COMMANDS["generate"].parse(["--prompt", text])[0].prompt == (text,)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("exp", "export"), ("fit --grad-acc", "--grad-accum"), ("fit --backend fs", "fsdp")],
)
def test_bash_completes_commands_flags_and_choices(line, expected, capsys, tmp_path):
    (tmp_path / "script").write_text(command(capsys, "--print-completion", "bash")[1])
    script = f"source ./script; COMP_WORDS=(mindtrain {line}); COMP_CWORD={len(line.split())}; "
    script += '_shtab_mindtrain; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == expected
