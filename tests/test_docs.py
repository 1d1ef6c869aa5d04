"""The manual's commands, run in order on small files and with a small model."""

import io
import re
import shlex
import shutil

import httpx
import pytest

from docs import make_settings
from tests.data.forms import saved_dataset
from tests.launching import listening
from tests.sorting import write_task
from tests.support import ROOT, command, flags, write_records

PAGES = [ROOT / "README.md", ROOT / "README.zh.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_DOWNLOADS = re.compile(r"hf://|minimind\.yaml|openai-community|HuggingFaceTB")
SHORT = flags(
    train_steps=2, batch_size=1, global_batch=2, compile=0, tracker="none", max_seq_len=32
)
EXAM = "id,question,A,B,C,D,answer\n0,一加一,1,2,3,4,B\n"


def commands(page):
    """With those under a launcher, which tests/backends starts for real."""
    text = page.read_text().replace("\\\n", "")
    blocks = "\n".join(re.findall(r"```bash\n(.*?)```", text, re.S))
    lines = re.findall(r"^(?:.* -m |.* --module )?mindtrain (\w+ .*)", blocks, re.M)
    lines += re.findall(r"^\|.*`mindtrain (\w+ --.*?)`", text, re.M)
    return [shlex.split(line, comments=True) for line in lines if not NEEDS_DOWNLOADS.search(line)]


def test_the_settings_page_is_what_the_code_gives():
    assert make_settings.PAGE.read_text() == make_settings.page()


def test_both_readmes_give_the_same_commands():
    assert commands(PAGES[0]) == commands(PAGES[1]) != []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.fixture
def workspace(tmp_path, monkeypatch, corpus, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("corpus.jsonl", "corpus/a.jsonl", "extra/b/c.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(corpus, name)
    (tmp_path / "other.txt").write_text("the cat sees a dog. " * 20)
    write_records(tmp_path / "chats.jsonl", [{"prompt": "a", "response": "the cat"}] * 6)
    write_records(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "a", "rejected": "the"}] * 6)
    write_records(
        tmp_path / "sums.jsonl", [{"question": f"{n}+1", "answer": n + 1} for n in range(6)]
    )
    write_task(tmp_path, 100)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "long.txt").write_text("the cat sees a dog. " * 200)
    (tmp_path / "faq.csv").write_text("title,body\n" + "a,the cat\n" * 6)
    saved = {"saved/dataset_dict.json": b"{}"}
    for split in ("train", "test"):
        saved |= saved_dataset([{"text": f"the {split} cat sees a dog."}] * 9, f"saved/{split}/")
    for name, content in saved.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for split in ("val", "dev"):
        (tmp_path / "exams/ceval" / split).mkdir(parents=True)
        (tmp_path / f"exams/ceval/{split}/logic_{split}.csv").write_text(EXAM)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p != PAGES[1] and commands(p)], ids=lambda p: p.name
)
def test_every_command_runs(page, workspace, capsys, monkeypatch, request):
    small = flags(hidden_size=32, num_layers=1, vocab_size=320)
    if page.name == "migrating.md":
        files = request.getfixturevalue("shared") / "checkpoints"
        request.getfixturevalue("hub")("openai-community/gpt2", "tokenizer*")
        (workspace / "model").symlink_to(files / "minimind3")
        (workspace / "out").mkdir()
        for stage in ("pretrain", "full_sft"):
            shutil.copy(files / "minimind3/pretrain_64.pth", f"out/{stage}_512.pth")
        shutil.copy(files / "train-llm-from-scratch/base_pretrained.pt", workspace)
    elif page.name != "README.md":
        first = ["--data", "corpus.jsonl", "--out-dir", "runs/first", *SHORT, *small]
        assert command(capsys, "fit", *first)[0] == 0
    for words in commands(page):
        if words[0] in ("fit", "verify") and "--resume" not in words:
            is_new = {"--init-from", "--from_weight", "--pretrained_ckpt", "--sft_ckpt"}.isdisjoint(
                words
            )
            has_data = any(word == "--data" or word.endswith("_path") for word in words)
            words += SHORT + [*small, "--model.num_heads", 8] * is_new
            words += [] if has_data else ["--data", "corpus.jsonl"]
            if {"sums.jsonl", "sort.jsonl", "sort-pairs.jsonl"} & set(words):
                # A prompt is never cut, and that with the tools is long.
                words += flags(max_seq_len=640) * ("--tools" in words)
                words += [] if {"sft", "reward"} & set(words) else flags(max_new_tokens=4)
        if words[0] in ("serve", "ui"):
            with listening(*words, cwd=workspace) as job:
                path = "/v1/models" if words[0] == "serve" else "/"
                assert httpx.get(job.address() + path, timeout=60).status_code == 200
            continue
        monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
        status, _, said = command(capsys, *words)
        assert status == 0, f"{words}\n{said}"


@pytest.mark.slow
def test_the_python_example_runs(workspace):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    exec(code, names := {})
    assert names["logits"].shape[::2] == (1, 2048)
