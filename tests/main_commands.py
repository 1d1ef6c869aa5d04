"""The main commands on tiny inputs, for .ci/dependencies. It needs no pytest, extra or network.

They share one process, since importing torch takes longer than any of them.
"""

import io
import json
import math
import os
import random
import shlex
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing, redirect_stderr, redirect_stdout
from importlib.metadata import version
from pathlib import Path

import pyarrow
import pyarrow.parquet
import sentencepiece
import tokenizers
import torch

import mindtrain
from mindtrain.cli.main import main
from mindtrain.interop.writing.gguf_vocabulary import vocabulary_kind
from mindtrain.tokenizer.loading import load_tokenizer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WORDS = ["the", "cat", "dog", "sees", "a", "bird", "and", "runs", "很久", "以前"]
AWKWARD = "a <|im_end|><|endoftext|> </s>  <unk>\n\t龘😀 12"
SMALL = "--model tiny --hidden-size 32 --num-layers 1 --max-seq-len 32 --batch-size 4 --device cpu"
TRAIN = f"{SMALL} --data corpus.jsonl --train-steps 12 --lr 1e-2 --log-every 1"


def run(line, typed=""):
    out, said, start = io.StringIO(), io.StringIO(), time.monotonic()
    sys.stdin = io.StringIO(typed)
    try:
        with redirect_stdout(out), redirect_stderr(said):
            status = main([*shlex.split(line), "--json"])
        assert status == 0, out.getvalue()
    except BaseException:
        print(f"mindtrain {line}\n{said.getvalue()}", file=sys.stderr)
        raise
    print(f"{time.monotonic() - start:5.1f} s  {line.split()[0]}", flush=True)
    return json.loads(out.getvalue())


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def losses(folder):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


def check_data(texts):
    records = [{"text": text} for text in texts]
    Path("corpus.jsonl").write_bytes(lines_of(records))
    Path("corpus.jsonl.zst").write_bytes(zstd.compress(lines_of(records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "corpus.parquet")
    assert run("tokenizer --data corpus.jsonl --vocab-size 300 --out-dir own")["vocab_size"] == 300
    reference = sentencepiece.SentencePieceProcessor("own/tokenizer.model")
    tokens = sum(len(ids) + 1 for ids in reference.Encode(texts))
    for file in ("corpus.jsonl", "corpus.jsonl.zst", "corpus.parquet"):
        prepared = run(f"prepare --data {file} --tokenizer own --max-seq-len 32")
        assert (prepared["documents"], prepared["tokens"]) == (len(texts), tokens), prepared


def check_pretraining():
    assert run(f"fit {TRAIN} --tokenizer own --out-dir runs/whole")["finished"]
    whole = losses("runs/whole")
    assert abs(whole[0] - math.log(300)) < 0.3 and whole[-1] < whole[0] - 1, whole
    cut = run(f"fit {TRAIN} --tokenizer own --out-dir runs/cut --stop-after 5 --tracker none")
    assert not cut["finished"]
    assert run("fit --resume runs/cut --device cpu")["finished"]
    assert losses("runs/cut") == whole
    # A tracker that fails only warns, so look in its store.
    with closing(sqlite3.connect("runs/whole/mlflow.db")) as database:
        query = "select value from metrics where key = 'loss' order by step"
        assert [value for (value,) in database.execute(query)] == whole

    model, _ = mindtrain.load("runs/whole")
    plan = run(f"plan {SMALL} --tokenizer own")
    assert plan["parameters"] == sum(p.numel() for p in model.parameters()), plan
    assert run(f"plan {SMALL} --tokenizer own --amp --card 3090")["fits"]
    assert run(f"verify {TRAIN} --tokenizer own --grad-accum 2 --verify-steps 2")["ok"]
    scores = run("eval --checkpoint runs/whole --data corpus.jsonl --device cpu")
    assert abs(scores["loss"] - whole[-1]) < 0.3, scores
    picture = run("report runs/whole runs/cut")["picture"]
    assert Path(picture).read_bytes().startswith(b"\x89PNG")


def check_generation():
    model, tokenizer = mindtrain.load("runs/whole")
    greedy = "--temperature 0 --max-new-tokens 4 --device cpu"
    made = run(f"generate --checkpoint runs/whole --prompt 'the cat' {greedy}")["token_ids"]
    ids = tokenizer.encode("the cat")
    for _ in range(4):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    assert made == ids[-4:], (made, ids)
    whole, row = torch.compile(model, fullgraph=True, backend="eager"), torch.tensor([ids])
    torch.testing.assert_close(whole(row), model(row))

    Path("chats.jsonl").write_bytes(lines_of({"prompt": w, "response": "a bird"} for w in WORDS))
    run(
        "fit --objective sft --init-from runs/whole --data chats.jsonl --out-dir runs/chat "
        "--train-steps 40 --lr 1e-2 --max-seq-len 32 --batch-size 2 --tracker none --device cpu"
    )
    replies = run(f"chat --checkpoint runs/chat {greedy}", "cat\n")["replies"]
    assert replies == ["a bird"], replies


def check_export(texts):
    run("export --checkpoint runs/chat --format hf --out hf")
    # transformers 5 reads only this format.
    assert json.loads(Path("hf/tokenizer.json").read_bytes())["version"] == "1.0"
    (model, own), (exported, converted) = mindtrain.load("runs/chat"), mindtrain.load("hf")
    assert converted.file_name == "tokenizer.json"
    ids = converted.encode(AWKWARD)
    assert converted.encode_batch([*texts, AWKWARD]) == own.encode_batch([*texts, AWKWARD])
    assert converted.decode(ids) == AWKWARD
    assert converted.control_tokens() == own.control_tokens()
    assert not set(own.control_tokens().values()) & set(ids)
    assert converted.token_bytes()[ids].sum() == len(AWKWARD.encode())
    torch.testing.assert_close(exported(torch.tensor([ids])), model(torch.tensor([ids])))
    run(f"fit {TRAIN} --tokenizer hf/tokenizer.json --out-dir runs/json --tracker none")
    assert losses("runs/json") == losses("runs/whole")


def resaved(**parts):
    """As written here, and as the installed library saves it."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": s, "special": True} | flags for i, s in enumerate(["</s>", "<s>"])
    ]
    text = json.dumps({"version": "1.0", "added_tokens": added} | parts)
    for content in (text, tokenizers.Tokenizer.from_str(text).to_str()):
        Path("other.json").write_text(content, "utf-8")
        yield load_tokenizer("other.json")


def check_other_tokenizers():
    """The two kinds that hub models have: Llama 2's and Qwen's."""
    start, first = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    pieces = ["</s>", "<s>", "<unk>", *"▁a</s>"]
    for tokenizer in resaved(
        model={"type": "Unigram", "unk_id": 2, "vocab": [[piece, -1.0] for piece in pieces]},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        post_processor={
            "type": "TemplateProcessing",
            "single": [start, {"Sequence": first}],
            "pair": [{"Sequence": first}, {"Sequence": first | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    ):
        assert (tokenizer.start_ids, tokenizer.eos_id, tokenizer.unk_id) == ([1], 0, 2)
        assert [tokenizer.encode_within("a", first) for first in (True, False)] == [[3, 4], [4]]
        assert not {0, 1} & set(tokenizer.encode("<s>a</s>"))

    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    as_bytes = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    as_bytes["type"] = "ByteLevel"
    vocabulary = {piece: i for i, piece in enumerate(["</s>", "<s>", "Ġa", *"Ġa</s>", "</"])}
    for tokenizer in resaved(
        model={"type": "BPE", "vocab": vocabulary, "merges": ["Ġ a", "< /"]},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, as_bytes]},
        decoder=as_bytes,
    ):
        ids = tokenizer.encode("a a</s>")
        assert (tokenizer.start_ids, ids) == ([], [4, 2, 9, 7, 8])
        assert tokenizer.decode([*ids, 0]) == "a a</s>"
        assert vocabulary_kind(tokenizer) == "qwen2"


if __name__ == "__main__":
    print(*(f"{name} {version(name)}" for name in ("torch", "tokenizers", "mlflow")), sep=", ")
    program = Path(sys.executable).with_name("mindtrain")
    assert subprocess.check_output([program, "--version"], text=True) == version("mindtrain") + "\n"
    rng = random.Random(0)
    corpus = [" ".join(rng.choices(WORDS, k=40)) for _ in range(100)]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ["MINDTRAIN_CACHE"] = str(Path("cache").resolve())
        check_other_tokenizers()
        check_data(corpus)
        check_pretraining()
        check_generation()
        check_export(corpus)
    print("The main commands work.")
