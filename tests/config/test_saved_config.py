"""A saved config with flags gives what its run's own command gives with them."""

import pytest
import yaml

import mindtrain
from tests.support import ROOT, SMALL, command, flags

PLAIN = {key: value for key, value in SMALL.items() if key != "lr"}
TUNED = {"depth": 1, "vocab_size": 320, "tracker": "none", "tracking.picture": False}


def settings_of(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["train"]["automatic"]
    return config


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (PLAIN, {}),
        (PLAIN, {"batch_size": 2}),
        (PLAIN, {"batch_size": 16}),
        (PLAIN, {"optimizer": "muon"}),
        (PLAIN, {"hidden_size": 128}),
        (PLAIN | {"lr": 0.002}, {"optimizer": "muon"}),
        (PLAIN | {"batch_size": 2, "grad_accum": 3}, {"batch_size": 4}),
        (PLAIN | {"grad_accum": 3}, {"weight_decay": 0}),
        (PLAIN | {"global_batch": 6}, {"batch_size": 2}),
        (TUNED, {}),
        (TUNED, {"optimizer": "adamw"}),
        (TUNED, {"train_steps": 7}),
        (TUNED | {"optimizer": "adamw"}, {"lr": 0.02}),
    ],
    ids=lambda settings: "-".join(sorted(settings.keys() - PLAIN.keys() - TUNED.keys())),
)
def test_flags_win_and_automatic_values_follow(first, change, corpus, tmp_path):
    def run(name, settings):
        mindtrain.fit(settings | {"out_dir": tmp_path / name, "stop_after": 1})
        return tmp_path / name

    saved = run("first", first | {"data": corpus}) / "config.yaml"
    expected = run("direct", first | change | {"data": corpus})
    assert settings_of(run("again", {"config": saved} | change)) == settings_of(expected)


def planned(capsys, config, *words):
    return yaml.safe_load(command(capsys, "plan", "--config", config, *words, "--json")[1])


def test_values_stay_automatic_through_a_resume_and_a_repeat(corpus, tmp_path, capsys):
    mindtrain.fit(
        PLAIN | {"data": corpus, "hidden_size": 160, "out_dir": tmp_path / "a", "stop_after": 1}
    )
    mindtrain.fit({"resume": tmp_path / "a", "stop_after": 2})
    mindtrain.fit({"config": tmp_path / "a", "seed": 1, "out_dir": tmp_path / "b", "stop_after": 1})
    config = tmp_path / "b/config.yaml"
    plan = planned(capsys, config, *flags(optimizer="muon", batch_size=2))
    assert (plan["lr"], plan["global_batch"]) == (0.0081, 2)  # 1.3 / 160
    # On more devices, the recipe stays.
    assert planned(capsys, config, *flags(lr=0.001, world_size=2))["global_batch"] == 8
    # A value that the user has edited is theirs.
    text = config.read_text()
    config.write_text(
        text.replace("  lr: 0.0025", "  lr: 0.004").replace("  batch_size: 8", "  batch_size: 4")
    )
    plan = planned(capsys, config, "--optimizer", "muon")
    assert (plan["lr"], plan["global_batch"]) == (0.004, 4)


def test_the_config_of_a_released_run_follows_the_batch_size_too(capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/formats/v1")
    train = yaml.safe_load((ROOT / "tests/formats/v1/pretrain/config.yaml").read_text())["train"]
    plan = planned(capsys, "pretrain/config.yaml", "--batch-size", 2 * train["batch_size"])
    assert plan["global_batch"] == 2 * train["global_batch"]
