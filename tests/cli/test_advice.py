"""The commands and flags in messages, in the help and in the manual."""

import ast
import io
import re
import shlex

import pytest

from mindtrain.cli.main import COMMANDS
from mindtrain.config.files import shipped_configs
from mindtrain.model.presets import IMPORTED, PRESETS
from tests.advice import FLAG, last_command, takes
from tests.config.parsing import config_from_flags
from tests.support import ROOT, SMALL, command, flags, write_records
from tests.test_docs import PAGES

NAMES = "|".join(COMMANDS)
# These files pass flags to other programs.
CALLERS = {"gguf_file.py", "nvidia.py"}


def messages():
    """Each text in the source, with X for what is filled in."""
    for file in sorted((ROOT / "mindtrain").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        silent = {id(n.value) for n in nodes if isinstance(n, ast.Expr)}  # docstrings
        silent |= {id(v) for n in nodes if isinstance(n, ast.JoinedStr) for v in n.values}
        for node in (node for node in nodes if id(node) not in silent):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            if isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", 0), str):
                yield file, "".join(p.value if isinstance(p, ast.Constant) else "X" for p in parts)


def manual():
    for page in (*PAGES, ROOT / "CONTRIBUTING.md", *shipped_configs().values()):
        yield page, page.read_text().replace("\\\n", "")


def test_every_flag_in_a_message_exists():
    unknown = [
        f"{file.name}: {flag}"
        for file, text in messages()
        for flag in FLAG.findall(text)
        if file.name not in CALLERS
        and " " in text
        and "X" not in flag
        and not any(takes(name, flag) for name in COMMANDS)
    ]
    assert unknown == []


def test_every_command_in_a_message_or_the_manual_takes_its_flags():
    found = [
        (file.name, name, flag)
        for file, text in (*messages(), *manual())
        for name, rest in re.findall(rf"(?:mindtrain |`)({NAMES}) (--[^`|\n]*)", text)
        for flag in FLAG.findall(re.split(r"\. |, or | \(or ", rest)[0])
    ]
    assert len(found) > 300
    assert [each for each in found if not takes(*each[1:])] == []


def test_every_whole_command_in_the_manual_parses():
    """Also those that tests/test_docs.py cannot run, as they need a GPU or a download."""
    blocks = [
        block for _, text in manual() for block in re.findall(r"```bash\n(.*?)```", text, re.S)
    ]
    lines = re.findall(rf"(?:^| -m | --module )mindtrain ((?:{NAMES}) .*)", "\n".join(blocks), re.M)
    assert len(lines) > 70
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        COMMANDS[name].parse(words)


@pytest.mark.parametrize("name", ["fit", "plan", "verify"])
def test_the_help_is_short_and_true_and_the_rest_is_a_flag_away(name, capsys):
    status, short, _ = command(capsys, name, "--help")
    assert status == 0 and len(short.splitlines()) < 50 and "rope" not in short
    assert short.index("examples") < short.index("--out-dir FOLDER") < short.index("presets:")
    assert [flag for flag in FLAG.findall(short) if not takes(name, flag)] == []
    listed = set(re.findall(r"[\w-]+", short))
    assert listed >= PRESETS.keys() - {IMPORTED} | {c[:-5] for c in shipped_configs()}
    for example in re.findall(rf"^  mindtrain {name} (.*)", short, re.M):
        COMMANDS[name].parse(example.split())
    whole = command(capsys, *last_command(short))[1]
    assert all(f"--{key}" in whole for key in ("model.rope_base", "backend.zero_stage", "optim.lr"))


def test_help_as_a_prompt_is_text(trained, capsys):
    words = ["--checkpoint", trained, "--prompt", "--help", "--max-new-tokens", 1]
    assert command(capsys, "generate", *words)[1].startswith("--help")


@pytest.mark.parametrize("objective", ["pretrain", "sft", "reward"])
@pytest.mark.parametrize("steps", [2, 20])
def test_the_command_at_a_runs_end_runs(
    objective, steps, trained, corpus, tmp_path, capsys, monkeypatch
):
    pairs = [{"prompt": f"a{n}", "chosen": "the cat", "rejected": "a dog"} for n in range(20)]
    data = corpus if objective == "pretrain" else write_records(tmp_path / "pairs.jsonl", pairs)
    run = tmp_path / "my run"
    settings = SMALL | {"train_steps": steps, "objective": objective, "batch_size": 2}
    settings |= {} if objective == "pretrain" else {"init_from": trained, "max_seq_len": 64}
    said = command(capsys, "fit", *flags(**settings, data=data, out_dir=run))[2]
    assert ("Done" in said) == (steps == 20)
    if advice := re.search(r"give (--objective grpo) or ppo, and (.*)", said):
        assert config_from_flags(*shlex.split(" ".join(advice.groups()))).objective.rewards == (
            str(run),
        )
    else:
        monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
        assert command(capsys, *last_command(said))[0] == 0
