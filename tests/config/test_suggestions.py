"""A suggestion names what means the same, or is left out."""

import re

import pytest

from mindtrain.config.resolve import load_config
from mindtrain.errors import ConfigError
from mindtrain.paths import suggest_path
from tests.support import command


def suggestion(text):
    return (re.findall(r"Did you mean (\S+)\?", text) or [None])[0]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("fit --leraning_rate 1", "--learning-rate"),
        ("fit --batchsize 1", "--batch-size"),
        ("fit --epoch 1", "--epochs"),
        ("fit --grad-acc 1", "--grad-accum"),
        ("fit --max_seq_length 1", "--max-seq-len"),
        ("fit --acumulaton_steps 1", "--accumulation-steps"),
        ("fit --max_step 1", "--max-steps"),
        ("fit --n_embd 1", "--n-embed"),
        ("fit --num_heads 1", "--model.num_heads"),
        ("fit --optim.betas1 1", "--optim.beta1"),
        ("fit --output_dir a", "--out-dir"),
        ("fit --save_steps 1", "--checkpoint-every"),
        ("fit --max_lr 1", "--lr"),
        ("fit --objective stf", "sft"),
        ("fit --backend deepsped", "deepspeed"),
        ("fit --model minimind-3", "minimind3"),
        ("generate --temprature 1", "--temperature"),
        ("genrate", "generate"),
        *(
            (line, None)
            for line in (
                "fit --test_steps 1",
                "fit --max_time 1",
                "fit --warmup_ratio 1",
                "fit --lr_decay 1",
                "fit --save_best 1",
                "fit --num_gpus 1",
                "fit --no-compile",
                "fit --checkpoint a",
                "fit --weights a",
                "fit --optim.beta3 1",
                "fit --eval_batch_size 1",
                "fit --lora_modules q",
                "fit --objective cpo",
                "fit --objective ipo",
                "fit --objective dapo",
                "fit --precision fp4",
                "fit --optimizer adamw4bit",
                "fit --model llama-405b",
                "generate --min_p 1",
                "generate --top_a 1",
                "tokenizer --train_steps 1",
                "serve",
            )
        ),
    ],
)
def test_flags_choices_and_commands(line, meant, capsys):
    status, _, said = command(capsys, *line.split())
    assert (status, suggestion(said)) == (2, meant)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("train.step", "train.steps"),
        ("eval.every", "eval_every"),
        ("lora.alpha", "lora_alpha"),
        ("train.weight_decay", "optim.weight_decay"),
        ("gradient_accumulation_steps", "grad_accum"),
        ("model.name", None),
        ("model.eps", None),
        ("model.weights", None),
        ("lora.dropout", "lora_dropout"),
        ("teacher.hidden_size", "teacher_hidden_size"),
        ("vision.hidden_size", None),
        ("sample_steps", None),
    ],
)
def test_config_keys(key, meant):
    with pytest.raises(ConfigError, match="is not a setting") as caught:
        load_config({key: 1})
    assert suggestion(str(caught.value)) == meant


@pytest.mark.parametrize(
    ("missing", "meant"),
    [
        ("pile_trian.h5", "pile_train.h5"),
        ("Pile_Train", "pile_train.h5"),
        ("dpo.json", "dpo.jsonl"),
        ("pile_dev.h5", None),
        ("sft.jsonl", None),
        ("dpo.py", None),
        ("full_sft_768.pth", None),
    ],
)
def test_paths(missing, meant, tmp_path):
    for name in ("pile_train.h5", "dpo.jsonl", "full_sft_512.pth"):
        (tmp_path / name).touch()
    assert suggestion(suggest_path(tmp_path / missing)) == (meant and str(tmp_path / meant))
