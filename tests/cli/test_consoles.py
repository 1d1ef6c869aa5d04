"""Consoles whose encoding is not UTF-8, as Python opens them: strict."""

import io
import json

import pytest

from mindtrain import console
from mindtrain.cli.main import main
from tests.support import SMALL, flags

ENCODINGS = ["ascii", "cp1252", "gbk"]


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(encoding, *words, typed=b"", is_terminal=False):
        class Bytes(io.BytesIO):
            def isatty(self):
                return is_terminal

        out, err = (io.TextIOWrapper(Bytes(), encoding, write_through=True) for _ in range(2))
        with monkeypatch.context() as patch:
            patch.setenv("TERM", "xterm")
            patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), encoding))
            patch.setattr("sys.stdout", out)
            patch.setattr("sys.stderr", err)
            console._console.cache_clear()
            status = main(list(map(str, words)))
        console._console.cache_clear()
        return status, *(stream.buffer.getvalue().decode(encoding) for stream in (out, err))

    return run


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_output_escapes_what_the_console_lacks(encoding, run, trained, corpus):
    shown = "小猫🙂".encode(encoding, "backslashreplace").decode(encoding)
    generate = ["generate", "--checkpoint", trained, "--prompt", "小猫🙂", "--greedy"]
    assert run(encoding, *generate)[1].startswith(shown)
    assert run(encoding, *generate, "--json")[1] == run("utf-8", *generate, "--json")[1]
    assert shown in run(encoding, "fit", "--data", "小猫🙂.txt")[2]
    assert run(encoding, "prepare", *flags(data=corpus, vocab_size=320, show=1))[0] == 0

    words = flags(**SMALL, data=corpus, out_dir="小猫🙂")
    status, _, said = run(encoding, "fit", *words, is_terminal=True)
    assert status == 0
    assert shown in said
    assert "\x1b[" in said  # A progress bar was drawn.
    assert f" {'x' if encoding == 'ascii' else '×'} length 32" in said


@pytest.mark.parametrize(
    ("encoding", "typed"),
    [
        ("gbk", "看见 小猫".encode("gbk")),
        ("ascii", "看见 小猫".encode()),
        ("utf-8", "看见 小猫\r".encode("utf-8-sig")),
    ],
)
def test_chat_reads_the_consoles_encoding_or_else_utf8(encoding, typed, run, trained):
    chat = ["chat", "--checkpoint", trained, "--raw", "--greedy", "--json"]
    status, out, said = run(encoding, *chat, typed=b"\xff\xff\n" + typed + b"\n")
    assert (status, out) == run("utf-8", *chat, "--prompt", "看见 小猫")[:2]
    assert len(json.loads(out)["replies"]) == 1
    assert f"is not valid {encoding}" in said
