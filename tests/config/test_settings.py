from pathlib import Path

import pytest

from mindtrain.config.resolve import load_config
from mindtrain.config.schema import flatten
from mindtrain.errors import ConfigError
from tests.config.parsing import config_from_flags


def settings(line):
    config = config_from_flags(*line.split())
    return flatten(config.saved_settings())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"backend.precision": "fp32", "backend.compile": False, "model.hidden_size": 512}),
        ("--amp", {"backend.precision": "bf16"}),
        ("--amp-dtype float16 --amp", {"backend.precision": "fp16"}),
        ("--amp 0 --amp_dtype fp16", {"backend.precision": "fp32"}),
        (
            "--use_checkpoint --use-compile 1",
            {"backend.grad_checkpointing": "block", "backend.compile": True},
        ),
        ("--grad-checkpointing false", {"backend.grad_checkpointing": "none"}),
        (
            "--optim.weight-decay=0 --learning_rate 1e-4",
            {"optim.weight_decay": 0, "optim.lr": 1e-4},
        ),
        ("--train_steps 5e4 --seed -1", {"train.steps": 50000, "train.seed": -1}),
        ("--batch-size 2 --config rtx3090.yaml", {"train.batch_size": 2, "train.grad_accum": 8}),
        ("--config 2xh100 --epochs 2", {"train.steps": None, "train.epochs": 2}),
        ("--config rtx3090.yaml --compile false", {"backend.compile": False}),
        ("--hidden-size 64 --model gpt-406m", {"model.hidden_size": 64, "model.norm": "layer"}),
        ("--seed 18446744073709551615", {"train.seed": 2**64 - 1}),
        ("--checkpoint.run_name 1.10", {"checkpoint.run_name": "1.10"}),
        ("--data /a /b --data_path /c", {"data.paths": ["/a", "/b", "/c"]}),
    ],
)
def test_flags(line, expected):
    actual = settings(line)
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_write_it(tmp_path, encoding):
    text = (
        "# 配置\r\nmodel: tiny\r\nBatch-Size: 010\r\ndata: ~/语料.txt\r\ntracking:\r\n"
        "optim:\r\n  lr: 1e-4\r\nbackend:\r\n  grad_checkpointing: off\r\n  compile: yes"
    )
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    expected = {
        "model.preset": "tiny",
        "train.batch_size": 10,
        "data.paths": [str(Path.home() / "语料.txt")],
        "optim.lr": 1e-4,
        "backend.grad_checkpointing": "none",
        "backend.compile": True,
    }
    assert settings(f"--config {tmp_path}/c.yaml").items() >= expected.items()


def test_a_section_may_stand_twice_and_a_value_may_be_an_alias(tmp_path):
    text = "train: {seed: 3}\ndata: &a [/x]\nval_data: *a\ntrain:\n  steps：5"
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    expected = {"train.seed": 3, "train.steps": 5, "data.val_paths": ["/x"]}
    assert settings(f"--config {tmp_path}/c.yaml").items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  wieght_decay: 1", r"line 2: optim.wieght_decay .* mean optim.weight_decay\?"),
        ("train:\n  lr: 1", r"line 2: .* mean optim.lr\?"),
        ("lr: 1\noptim:\n  lr: 2", "line 3: optim.lr is set twice"),
        ("\nlr: fast", "line 2: lr must be a number"),
        ("batch_size: 2.5", "must be a whole number"),
        ("compile: 2", "must be true or false"),
        ("lr: .nan", "must be a number"),
        ("dropout: 1.5", "must be below 1"),
        ("train:\n\tsteps: 1", "line 2: not valid YAML"),
        ("- a", "expected `key: value`"),
        ("lr: " + "[" * 5000, "nested more than"),
        ("model: &a\n  preset: *a", "line 2: .* Write out"),
        ("version: 2", "Upgrade"),
        ("train:\n  seed: 1\n  seed: 2", "line 3: train.seed is set twice"),
        ("\nmin_lr: fast", "line 2: min_lr must be a number, not 'fast'"),
        ("data_weights: [1, x]", "line 1: data_weights must be a number, not 'x'"),
        ("seed:", "line 1: seed needs a value"),
        ("data: &a [x]\nval_data: &b [*a, *a]", "line 2: .* no anchor that holds an alias"),
        ("seed: &a x\ndata: [" + "*a," * 101 + "]", "line 2: .* 100 aliases"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        settings(f"--config {tmp_path}/c.yaml")


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("amp_dtype: fp16", "--amp", "fp16"),
        ("amp: false\namp_dtype: fp16", "--amp", "fp16"),
        ("amp: false\namp_dtype: fp16", "", "fp32"),
        ("amp_dtype: fp16", "--amp bf16", "bf16"),
        ("amp_dtype: fp16", "--amp false", "fp32"),
        ("precision: fp32", "--amp", "bf16"),
        ("amp: true", "--precision fp32", "fp32"),
        ("amp: false", "--amp-dtype fp16", "fp16"),
    ],
)
def test_amp_switches_and_amp_dtype_chooses_across_sources(tmp_path, text, line, expected):
    (tmp_path / "c.yaml").write_text(text)
    assert settings(f"{line} --config {tmp_path}/c.yaml")["backend.precision"] == expected


def test_the_later_of_use_wandb_and_tracker_wins():
    assert config_from_flags("--use_wandb", "--tracker", "none").tracking.tracker == "none"
    assert config_from_flags("--tracker", "none", "--use_wandb").tracking.tracker == "wandb"
    assert load_config({"use_wandb": True, "tracker": "none"}).tracking.tracker == "none"
    assert load_config({"tracker": "none", "use_wandb": True}).tracking.tracker == "wandb"


def test_an_error_names_the_flag_as_it_was_typed():
    with pytest.raises(ConfigError, match=r"^--learning_rate must be above 0"):
        config_from_flags("--learning_rate", "-1")


def test_an_anchor_may_hold_an_alias_of_one_value(tmp_path):
    (tmp_path / "c.yaml").write_text("data: &x /a\nval_data: &v [*x]\nepochs: !!null ''")
    assert load_config(tmp_path / "c.yaml").data.val_paths == ("/a",)
