"""--depth and --train-for. Where time matters, the clock is one that only steps move."""

import itertools
import json
import re
import time
from pathlib import Path

import pytest
import torch
import yaml

import mindtrain
from mindtrain import MindtrainError
from mindtrain.backends.world import World
from mindtrain.config import timed
from mindtrain.config.resolve import load_config
from mindtrain.config.tuned import by_rules
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.planning.speed import Timing, work_per_token
from mindtrain.training import restarts, trainer
from mindtrain.training.assembly import runs, sizing
from mindtrain.training.assembly.inputs import Inputs
from tests.support import assert_identical_runs, command, flags, records, tensors, write_corpus

QUIET = {"tracker": "none", "tracking.picture": False, "device": "cpu", "log_every": 1}


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture
def tuned(tmp_path):
    corpus = write_corpus(tmp_path / "corpus.jsonl", documents=300)

    def run(name="run", **settings):
        mindtrain.fit(QUIET | {"data": corpus, "out_dir": tmp_path / name} | settings)
        return tmp_path / name

    return run


class Clock:
    """A step takes `step_seconds(steps so far)`, and nothing else takes any time."""

    def __init__(self, monkeypatch):
        self.now = self.began = time.monotonic()
        self.steps, self.step_seconds, take = 0, lambda _: 4.0, trainer.accumulate_and_update

        def step(*arguments):
            self.now, self.steps = self.now + self.step_seconds(self.steps), self.steps + 1
            return take(*arguments)

        monkeypatch.setattr(trainer, "accumulate_and_update", step)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now + 1e-9 * time.process_time())
        monkeypatch.setattr(runs, "guess_rate", lambda *_: 1e8)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def test_the_rules_meet_nanochats_at_gpt2s_size():
    config = load_config({"depth": 12})
    tokens_per_step = config.train.global_batch * config.data.max_seq_len
    assert (config.model.hidden_size, config.model.head_width) == (64 * 12, 64)
    assert 8 < config.train.steps * tokens_per_step / 110e6 < 12  # its blocks and head
    assert 2**18 <= tokens_per_step <= 2**19
    # Its rate of 0.02 is for orthogonal updates, and ours for updates of 0.2 in each element.
    assert config.optim.lr * 0.2 * 768**0.5 == pytest.approx(0.02, rel=0.15)


@pytest.mark.parametrize(("tokens", "rows"), [(1e5, 8), (3e5, 12), (1e6, 16), (4e6, 24)])
def test_only_a_run_of_few_steps_gets_less_than_the_least_batch(tokens, rows):
    config = by_rules(load_config({"depth": 2}), tokens, text_tokens=1e9, groups=1)
    assert config.train.global_batch == rows


def test_the_rates_are_those_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/recipe.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d+) \|.* × \d+ \| ([\d.]+) \|$", manual, re.MULTILINE)
    assert len(rows) > 3
    for depth, rate in rows:
        assert load_config({"depth": int(depth)}).optim.lr == float(rate)


def test_the_recipe_does_not_depend_on_the_devices_or_the_micro_batch():
    def recipe(config):
        return config.train.global_batch, config.train.steps, config.optim

    plain = recipe(load_config({"depth": 8}))
    assert recipe(load_config({"depth": 8}, ranks=4)) == plain
    assert recipe(load_config({"depth": 8, "batch_size": 2})) == plain


def test_what_the_user_sets_wins():
    given = {"lr": 0.5, "max_seq_len": 48, "global_batch": 5, "train_steps": 7, "dropout": 0.3}
    config = load_config({"depth": 3, "optimizer": "adamw", "vocab_size": 999} | given)
    assert (config.optim.name, config.optim.lr, config.model.dropout) == ("adamw", 0.5, 0.3)
    assert (config.data.max_seq_len, config.train.global_batch, config.train.steps) == (48, 5, 7)
    assert config.model.vocab_size == 999
    assert load_config({"depth": 3, "weight_decay": 0}).optim.embedding_weight_decay is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"depth": 2, "model": "tiny"}, "Leave out --model"),
        ({"depth": 0}, "at least 1"),
        ({"train_for": "8"}, "such as 90s, 10m or 8h"),
        ({"new_data": "a.txt"}, "Add --resume"),
        ({"train.earlier_lengths": ["9:3"]}, "STEP:LENGTH"),
        ({"early_stopping": 2, "eval_every": 0}, "--eval-every"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(MindtrainError, match=message):
        load_config(settings)


def test_a_depth_fits_itself_to_a_small_text_and_resumes(tuned, capsys):
    run = tuned(depth=3, stop_after=2)
    assert "too little for depth-3" in capsys.readouterr().err
    assert saved(run)["model"]["vocab_size"] == 512
    mindtrain.fit({"resume": run, "stop_after": 3})
    assert_identical_runs(run, tuned("unbroken", depth=3, stop_after=3))
    assert records(run)[0]["loss"] == pytest.approx(torch.tensor(512.0).log())  # a head of zeros


def test_the_embedding_has_its_own_rate_and_the_tables_their_own_decay(fit):
    """Adam's first step moves a weight by its rate, if it has a gradient at all."""
    settings = {"model.tie_head": False, "train_steps": 1, "lr": 1e-3, "weight_decay": 0}
    settings |= {"optim.embedding_lr_scale": 7, "optim.embedding_weight_decay": 20}
    before, after = tensors(fit("before", **settings | {"lr": 1e-12})), tensors(fit(**settings))
    for name, rate, kept in (
        ("embedding", 7e-3, 0.98),
        ("head", 1e-3, 0.98),
        ("norm.weight", 1e-3, 1),
    ):
        moved = after[f"model/{name}"] - kept * before[f"model/{name}"]
        assert moved.abs().max() == pytest.approx(rate, rel=1e-2)


def test_fine_tuning_a_tuned_model_has_the_usual_defaults(tuned):
    optim = load_config({"init_from": tuned(depth=1, train_steps=1)}).optim
    assert optim == load_config({"lr": 1e-4}).optim


@pytest.mark.parametrize("later", [4.0, 2.5, 7.0], ids=["steady", "faster", "slower"])
def test_a_run_ends_in_its_time_and_its_config_repeats_it(tuned, clock, capsys, later):
    clock.step_seconds = lambda steps: 4.0 if steps < 20 else later
    run = tuned(train_for="4m", depth=1)
    assert clock.now - clock.began == pytest.approx(240, rel=0.08)
    said, train = capsys.readouterr().err, saved(run)["train"]
    assert "A step takes 4 s (measured)" in said and "A step takes 4 s" in train["rationale"]
    assert ("the time allows" in said) == (later != 4)
    assert (len(records(run)), records(run)[-1]["lr"]) == (train["steps"], 0)
    mindtrain.fit({"config": run / "config.yaml", "out_dir": run.with_name("again")})
    assert "Timing" not in capsys.readouterr().err
    assert_identical_runs(run, run.with_name("again"))


def test_the_same_command_resumes_what_was_chosen_and_more_time_goes_on(tuned, clock, capsys):
    run = tuned(train_for="1m", stop_after=3, resume=True)
    chosen = saved(run)
    clock.step_seconds = lambda _: 1.0
    capsys.readouterr()
    tuned(train_for="60s", resume=True)
    assert "Timing" not in capsys.readouterr().err
    assert saved(run) == chosen | {"train": chosen["train"] | {"train_for": "60s"}}
    mindtrain.fit({"resume": run, "train_for": "2m"})
    assert len(records(run)) == 2 * chosen["train"]["steps"]


def test_a_time_does_not_choose_the_length_of_new_data(tuned, clock, tmp_path, capsys):
    run, new = tuned(train_for="1m"), write_corpus(tmp_path / "new.jsonl", seed=1)
    with pytest.raises(MindtrainError, match="one pass"):
        mindtrain.fit({"resume": run, "new_data": new, "train_for": "30s"})
    mindtrain.fit({"resume": run, "new_data": new, "train_for": "1m"})
    printed = capsys.readouterr().err
    assert "does not limit the new data" in printed and "The new data is used from step" in printed


@pytest.mark.parametrize("settings", [{"train_for": "1m"}, {"depth": 2}])
def test_a_launchers_restart_goes_on_with_what_was_chosen(
    tuned, clock, monkeypatch, tmp_path, settings
):
    monkeypatch.setattr(restarts, "_fits", itertools.repeat(0))  # as in a new process
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("MINDTRAIN_RESTART_NOTES", str(tmp_path))
    chosen = saved(tuned(**settings, stop_after=2))
    run = tuned(**settings, stop_after=3)
    assert saved(run) == chosen
    assert len(records(run)) == 3


def test_a_preset_keeps_its_recipe_and_gets_its_length(fit, clock, corpus, tmp_path):
    settings = {"model": "tiny", "hidden_size": 32, "max_seq_len": 8, "batch_size": 2}
    mindtrain.fit(
        QUIET | settings | {"data": corpus, "train_for": "4m", "out_dir": tmp_path / "run"}
    )
    assert clock.now - clock.began == pytest.approx(240, rel=0.08)
    assert saved(tmp_path / "run")["optim"] == load_config(settings).saved_settings()["optim"]


def test_too_little_text_limits_the_size_and_the_repeats(tuned, clock, capsys, tmp_path):
    clock.step_seconds = lambda _: 0.1
    run = tuned(train_for="15m", data=write_corpus(tmp_path / "little.jsonl", documents=25))
    said = capsys.readouterr().err
    assert "The text is too little for this time" in said
    text = int(said.partition("data     ")[2].split()[0].replace(",", ""))
    assert saved(run)["model"]["num_layers"] == 1
    assert 14 * text < records(run)[-1]["tokens"] <= 16 * text


def test_plan_predicts_a_night_on_a_card(capsys):
    words = flags(train_for="8h", card=3090, memory_budget="off")  # The search is slow.
    night = json.loads(command(capsys, "plan", *words, "--json")[1])
    tokens = night["train_steps"] * night["global_batch"] * night["max_seq_len"]
    # Six operations for each weight and token, at 40% of the card's 71 TFLOP/s.
    weights = night["parameters"] - 32768 * 64 * night["depth"]
    assert 0.8 < 6 * weights * tokens / (0.4 * 71e12) / (8 * 3600) <= 1
    assert night["fits"] and "predicted" in night["rationale"]


@pytest.mark.parametrize(("vocabulary", "depth"), [(512, 2), (8192, 3)])
def test_a_large_head_makes_a_deeper_model_worth_its_time(vocabulary, depth):
    """Depth 2 could have 18 tokens for each parameter of its blocks."""
    settings = {"vocab_size": vocabulary}
    work = work_per_token(gpt_spec(load_config(settings | {"depth": 2}).model.gpt), 128)
    inputs = Inputs(settings | {"train_for": "10m"})
    speed = sizing.Speed(18 * 106_496 * work / 600, None, "a guess", counts_start=False)
    sizing.settle(inputs, World(torch.device("cpu")), lambda: speed, has_text=False)
    assert inputs.config.model.num_layers == depth


def test_a_slow_start_leaves_training_a_quarter_of_the_time(clock):
    inputs = Inputs({"train_for": "1m"})
    clock.now += 55
    speed = sizing.Speed(1e10, None, "a guess")
    pace = sizing.settle(inputs, World(torch.device("cpu")), lambda: speed, has_text=False)
    assert pace.deadline - clock.now == pytest.approx(15)


@pytest.mark.parametrize("batch", [{}, {"global_batch": 16}], ids=["open batch", "given batch"])
def test_steps_that_wait_for_the_host_do_not_shrink_the_model(batch):
    def time_a_step(config):
        """A card of 150 TFLOP/s, whose host needs 3 ms to launch each block's kernels."""
        tokens = config.train.global_batch * config.data.max_seq_len
        work = tokens * work_per_token(gpt_spec(config.model.gpt), config.data.max_seq_len)
        floor = 0.003 * (config.model.num_layers + 2)
        return Timing(max(floor, work / 150e12), floor)

    inputs = Inputs({"train_for": "20s"} | batch)
    speed = sizing.Speed(400e12, time_a_step, "measured", counts_start=False)
    sizing.settle(inputs, World(torch.device("cpu")), lambda: speed, has_text=False)
    config = inputs.config
    assert 0.75 * 20 < config.train.steps * time_a_step(config).seconds < 20
    assert config.model.num_layers >= (3 if batch else 5)
    assert ("larger than usual" in config.train.rationale) == (not batch)


@pytest.mark.parametrize(
    ("guess", "trial_seconds", "tried", "source"),
    [
        (20e9, 1.0, ["depth-1"], "predicted from depth-1"),
        (20e9, 0.1, ["depth-1", "depth-2"], "measured"),
        (9e12, 1.0, ["depth-5", "depth-2"], "measured"),
    ],
    ids=["costly", "cheap", "far off"],
)
def test_a_costly_trial_is_not_repeated_for_the_next_depth(
    clock, guess, trial_seconds, tried, source
):
    def time_a_step(config):
        clock.now += trial_seconds
        presets.append(config.model.preset)
        length = config.data.max_seq_len
        work = work_per_token(gpt_spec(config.model.gpt), length)
        return Timing(config.train.global_batch * length * work / 150e9)

    inputs, presets = Inputs({"train_for": "1m"}), []
    speed = sizing.Speed(guess, time_a_step, "measured")
    sizing.settle(inputs, World(torch.device("cpu")), lambda: speed, has_text=False)
    assert (presets, inputs.config.model.preset) == (tried, "depth-2")
    assert f"({source})" in inputs.config.train.rationale


@pytest.mark.parametrize(
    ("settings", "implied"),
    [
        ({"train_for": "1m"}, "--memory-budget auto"),
        ({"train_for": "5m", "batch_size": 4}, "--compile"),
        ({"train_for": "5m", "compile": False, "memory_budget": "off"}, ""),
        (
            {
                "train_for": "1h",
                "zero_stage": 3,
                "offload_activations": True,
                "memory_budget": "off",
            },
            "",
        ),
    ],
)
def test_a_short_time_on_a_card_implies_the_switches_that_are_open(capsys, settings, implied):
    config = timed.on_a_card(load_config(settings))
    assert (config.backend.compile, config.memory.is_auto) == (
        "compile" in implied,
        "auto" in implied,
    )
    assert capsys.readouterr().err.partition("also implies ")[2].strip(".\n") == implied
