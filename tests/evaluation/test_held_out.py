import json
import math

import pytest
import torch
import torch.nn.functional as F

import mindtrain
from tests.support import command


def test_scores_follow_their_definitions(trained, tmp_path, capsys):
    text = "the cat sees 老师. 饕餮 " * 20 + "end"
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    model, tokenizer = mindtrain.load(trained)
    ids = torch.tensor([tokenizer.eos_id, *tokenizer.encode(text), tokenizer.eos_id])
    rows = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    nats = sum(F.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in rows)

    words = ["eval", "--checkpoint", trained, "--data", tmp_path / "text.txt", "--json"]
    loss = nats / (len(ids) - 1)
    assert json.loads(command(capsys, *words, "--batch-size", 4)[1]) == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "bpb": nats / math.log(2) / len(text.encode()),
            "tokens": len(ids) - 1,
        },
        rel=1e-5,
    )
    assert json.loads(command(capsys, *words, "--limit", 3)[1])["tokens"] == 96
