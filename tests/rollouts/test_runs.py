"""Whole runs of GRPO and PPO on one device."""

import json
import os
import shutil
import signal
import statistics
from pathlib import Path

import pytest
import torch

import mindtrain
from mindtrain.errors import ConfigError
from mindtrain.generation.engine import Engine
from mindtrain.training.callbacks import stopping
from tests.sorting import weak_start
from tests.support import (
    assert_identical_runs,
    command,
    flags,
    last_checkpoint,
    records,
    series,
    tensors,
    write_records,
)

RECIPES = {
    "grpo": {},
    "grpo with a reference": {"kl_coef": 0.1, "rollout_epochs": 2, "minibatch_size": 4},
    "grpo with lora": {"kl_coef": 0.1, "lora_rank": 2, "policy_loss": "gspo", "temperature": 0.7},
    "ppo": {"objective": "ppo", "grad_checkpointing": "block"},
    "ppo with qlora": {"objective": "ppo", "lora_rank": 2, "quantize_base": "nf4", "group_size": 1},
    "ppo in bf16": {"objective": "ppo", "param_dtype": "bf16", "precision": "fp32"},
}


class Keep(mindtrain.Callback):
    def __init__(self):
        self.steps = []

    def on_step(self, trainer, record):
        self.steps.append(trainer.objective.episodes)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_resumes_exactly_with_its_start_gone(recipe, reinforce, sorter, tmp_path):
    whole = reinforce("whole", **RECIPES[recipe])
    start = shutil.copytree(sorter[0]["init_from"], tmp_path / "start")
    halves = reinforce(**RECIPES[recipe], init_from=start, stop_after=2)
    shutil.rmtree(start)
    mindtrain.fit({"resume": halves})
    assert_identical_runs(whole, halves)
    assert series(halves, "reward") == series(whole, "reward")
    assert [r["step"] for r in records(halves, "val_reward")] == [0, 2, 5]
    # The sampler has the trainer's weights in every step, and draws from what the trainer scores.
    assert max(series(whole, "logprob_gap")) < 1e-5
    assert min(series(whole, "grad_norm")) > 0
    if "kl" in records(whole)[0]:
        assert series(whole, "kl")[-1] > 1e-5
        assert "reference" in recipe or series(whole, "kl")[0] < 1e-9


def test_the_reference_is_saved_once_and_with_lora_is_the_base(reinforce, sorter):
    run = reinforce(kl_coef=0.1, checkpoint_every=1)
    files = [step / "base.safetensors" for step in (run / "checkpoints").glob("step-*")]
    assert len(files) == 2 and files[0].samefile(files[1])
    saved, first = tensors(run), tensors(sorter[0]["init_from"])
    assert saved["model/reference.embedding"].equal(first["model/embedding"])
    assert not any("reference" in key for key in tensors(reinforce("lora", kl_coef=1, lora_rank=2)))


def test_a_kl_term_can_begin_at_a_resume(reinforce):
    run = reinforce(stop_after=3)
    mindtrain.fit({"resume": run, "kl_coef": 0.1})
    assert len(series(run, "kl")) == 2 and series(run, "kl")[0] > 1e-5


@pytest.mark.parametrize("objective", ["grpo", "ppo"])
def test_neither_samples_nor_gradients_depend_on_how_they_are_divided(objective, reinforce):
    whole, parts = Keep(), Keep()
    first = reinforce("whole", [whole], objective=objective, batch_size=5)
    divided = {"batch_size": 2, "global_batch": 5, "rollout_batch": 4, "step_in_backward": True}
    second = reinforce("parts", [parts], objective=objective, samples_per_pass=2, **divided)
    written = [[[one.tokens for one in step] for step in kept.steps] for kept in (whole, parts)]
    assert written[0] == written[1]
    for key in ("loss", "grad_norm", "entropy"):
        assert series(second, key) == pytest.approx(series(first, key), rel=1e-4, abs=1e-6)
    other = Keep()
    reinforce("other", [other], objective=objective, batch_size=5, seed=1, train_steps=1)
    assert [one.tokens for one in other.steps[0]] != written[0][0]


def test_the_metrics_are_those_of_the_samples(reinforce, sorter):
    run = reinforce(callbacks=[kept := Keep()], temperature=1.3, max_new_tokens=5, train_steps=1)
    [record], [episodes] = records(run), kept.steps
    model, tokenizer = mindtrain.load(sorter[0]["init_from"])
    entropies = []
    for one in episodes:
        logits = model(torch.tensor([one.tokens]))[0, one.prompt_length - 1 : -1]
        drawn = torch.distributions.Categorical(logits=logits[:, : tokenizer.vocab_size] / 1.3)
        written = torch.tensor(one.tokens[one.prompt_length :])
        assert one.logprobs == pytest.approx(drawn.log_prob(written).tolist(), abs=1e-5)
        assert one.is_truncated == (one.tokens[-1] not in tokenizer.end_ids)
        # A reply does not end in part of a character.
        assert one.text.rstrip("\ufffd") == tokenizer.decode(written).rstrip("\ufffd")
        entropies += drawn.entropy().tolist()
    groups = [[one.reward for one in episodes[start : start + 3]] for start in (0, 3, 6)]
    expected = {
        "reward": record["reward/right_places"] + 0.5 * record["reward/exact"],
        "reward_std": statistics.fmean(map(statistics.stdev, groups)),
        "entropy": statistics.fmean(entropies),
        "completion_length": len(entropies) / 9,
        "truncated_share": statistics.fmean(one.is_truncated for one in episodes),
        "clip_share": 0,
    }
    assert 0 < expected["truncated_share"] < 1
    assert {key: record[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    [sample] = map(json.loads, (run / "samples.jsonl").read_text().splitlines())
    assert any(sample["text"].startswith(f"[reward {max(group):.3g}") for group in groups)


def test_updates_end_once_the_policy_has_moved_too_far(reinforce):
    runs = [
        reinforce(
            str(limit), rollout_epochs=6, train_steps=1, lr=0.01, **{"objective.target_kl": limit}
        )
        for limit in (1e-4, 1e4)
    ]
    assert [tensors(run)["optimizer/embedding.step"] for run in runs] == [2, 6]


def test_dropout_is_off_and_a_fall_in_reward_is_said(reinforce, tmp_path, capsys):
    source = "def f(prompts, trainer_state): return [-trainer_state.global_step] * len(prompts)"
    (file := tmp_path / "r.py").write_text(source)
    run = reinforce(reward=file, dropout=0.5, kl_coef=0.1, train_steps=1)
    said = capsys.readouterr().err
    assert "Dropout is off" in said and series(run, "kl") == [pytest.approx(0, abs=1e-9)]
    assert "Held-out reward: 0.0000 before, -1.0000 after" in said and "Done" not in said


MASKED = {"objective.mask_truncated": True}


@pytest.mark.parametrize(
    ("reward", "settings", "cause"),
    [
        ("format", {"max_new_tokens": 2}, "cut off, at up to 2 tokens"),
        ("format", {"max_new_tokens": 30}, "Every reward was 0"),
        ("[1] * len(prompts)", {}, "too easy"),
        ("[1, 2, 3][: len(prompts)]", {"max_new_tokens": 1, "top_p": 0.1, **MASKED}, "were masked"),
        ("[2] * len(prompts)", {"max_new_tokens": 30}, "does not tell them apart"),
        ("[2] * len(prompts)", {"max_new_tokens": 30, "temperature": 1e-4}, "writes the same"),
    ],
)
def test_a_run_that_learns_nothing_says_why(reward, settings, cause, reinforce, tmp_path, capsys):
    (file := tmp_path / "r.py").write_text(f"def f(prompts): return {reward}")
    steps = 12 if cause == "too easy" else 2
    reinforce(reward=reward if reward == "format" else file, train_steps=steps, **settings)
    [warning] = (line for line in capsys.readouterr().err.splitlines() if "nothing is" in line)
    assert cause in warning and f"last {min(steps, 10)} step" in warning


def test_the_best_checkpoint_and_early_stopping_go_by_the_reward(reinforce, tmp_path, capsys):
    source = """def f(prompts, trainer_state):
    return [[1, 2, 5, 3, 4, 9][trainer_state.global_step]] * len(prompts)"""
    (file := tmp_path / "r.py").write_text(source)
    run = reinforce(reward=file, eval_every=1, early_stopping=2, keep_best=True)
    assert series(run, "val_reward") == [1, 2, 5, 3, 4]
    assert json.loads((run / "kept/best/score.json").read_text())["step"] == 2
    assert "held-out reward was highest at step 2" in capsys.readouterr().err
    assert "held-out reward" in command(capsys, "report", run)[1]


def test_a_signal_does_not_wait_for_the_samples(reinforce, monkeypatch):
    whole, step, passes = reinforce("whole"), Engine.step, []

    class Arm(mindtrain.Callback):
        def on_step(self, trainer, record):
            if trainer.step == 2:
                patch.setattr(Engine, "step", signalling)

    def signalling(engine):
        passes.append(os.kill(os.getpid(), signal.SIGTERM))
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(stopping, "_PATIENCE_SECONDS", 0)
        run = reinforce(callbacks=[Arm()])
    assert (len(passes), last_checkpoint(run).name) == (1, "step-00000002")
    mindtrain.fit({"resume": run})
    assert_identical_runs(whole, run)


def test_a_curriculum_comes_first(reinforce, tmp_path):
    easy = write_records(tmp_path / "easy.jsonl", [{"prompt": "7=", "answer": "7"}])
    settings = {"data.curriculum_paths": easy, "data.curriculum_steps": 2}
    run = reinforce(**settings, stop_after=1)
    mindtrain.fit({"resume": run})
    prompts = [
        json.loads(line)["prompt"] for line in (run / "samples.jsonl").read_text().splitlines()
    ]
    assert [prompt == "7=" for prompt in prompts] == [True, True, False, False, False]


@pytest.mark.parametrize(
    "switches",
    [
        {"objective": "ppo", "minibatch_size": 4, "offload": "all", "offload_activations": True},
        {"policy_loss": "gspo", "rollout_epochs": 2, "kl_coef": 0.1, "lora_rank": 2},
        {"objective": "ppo", "optimizer": "muon", "grad_checkpointing": "selective"},
    ],
    ids=str,
)
def test_verify_checks_it(switches, sorter):
    assert mindtrain.verify(sorter[0] | switches, steps=2)["ok"]


def test_a_mixture_of_experts_learns_too(reinforce, sorter, tmp_path):
    start = weak_start(sorter[0]["data"], tmp_path / "moe", model="tiny-moe", hidden_size=32)
    [first, *_] = records(reinforce(init_from=start, objective="ppo", train_steps=2))
    assert first["balance_loss"] > 0 and first["logprob_gap"] < 1e-5


def test_the_plan_counts_every_model_in_both_phases(sorter, capsys):
    words = "plan --objective ppo --model minimind2-small --amp --card 3090 --batch-size 2"
    words = [*words.split(), "--max-seq-len", 100, "--max-new-tokens", 60]
    status, out, said = command(capsys, *words, "--json")
    plan = json.loads(out)
    sampling, training = plan["phases"]["sampling"], plan["phases"]["training"]
    assert (status, plan["parameters"]) == (0, 25_829_888 + 512)
    assert sampling["reference"] == training["reference"] == sampling["sampler"] == 2 * 25_829_888
    # 16 samples of 160 tokens and a spare block; 8 layers; keys and values of 2 heads of 64.
    assert (sampling["kv_cache"], training["kv_cache"]) == (16 * 176 * 8 * 2 * 128 * 2, 0)
    assert sampling["gradients"] == 0 and "The critic is a head" in said
    with_lora = json.loads(command(capsys, *words, "--lora-rank", 4, "--json")[1])
    assert "reference" not in with_lora["items"]


def test_a_budget_lowers_the_samples_written_at_a_time(capsys):
    words = "plan --objective grpo --model minimind2 --amp --card 3090 --global-batch 32 --json"
    words = [*words.split(), "--max-new-tokens", 1500, "--memory-budget"]
    roomy, tight = (json.loads(command(capsys, *words, size)[1]) for size in ("23GiB", "5GiB"))
    assert roomy["rollout_batch"] == 256 > tight["rollout_batch"] > 8
    assert 0.97 * 5 * 2**30 < tight["peak_bytes"] <= 5 * 2**30
    assert tight["global_batch"] == 32


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": []}, "needs a reward"),
        ({"group_size": 1}, "--group-size 2 or more"),
        ({"objective": "sft"}, "--reward is for PPO or GRPO"),
        ({"data": []}, "has no prompts"),
        ({"reward": "gsm8"}, "Did you mean gsm8k"),
        ({"reward": "exact=1e999"}, "finite"),
    ],
)
def test_refusals_leave_no_folder(settings, message, reinforce, tmp_path):
    with pytest.raises(ConfigError, match=message):
        reinforce(**settings)
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_alone_never_runs_code(reinforce, tmp_path, monkeypatch, capsys):
    file, mark = tmp_path / "r.py", tmp_path / "ran"
    file.write_text("def f(prompts): return list(range(len(prompts)))")
    run = reinforce(reward=f"{file}:f=2", stop_after=1)
    file.write_text(f"{file.read_text()}\nopen({str(mark)!r}, 'w').close()")
    monkeypatch.setenv("MINDTRAIN_CACHE", str(tmp_path / "another machine's"))
    status, _, said = command(capsys, "fit", "--resume", run)
    assert (status, mark.exists()) == (2, False)
    assert command(capsys, "fit", "--resume", run, *said.rpartition(" add ")[2].split())[0] == 0
    assert series(run, "reward") == [2] * 5


def test_train_llm_from_scratchs_config_runs_as_it_is(sorter, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_records(Path("p.jsonl"), [{"prompt": f"{n}21=", "gold": 12.0 + n} for n in range(9)])
    common = {"sft_ckpt": str(sorter[0]["init_from"]), "prompt_path": "p.jsonl", "iterations": 2}
    common |= {"eval_prompt_path": "p.jsonl", "prompts_per_iter": 2, "rollout_len": 5, "clip": 0.2}
    common |= {"temperature": 1.0, "top_p": 1.0, "lr": 1e-6, "eval_every": 50, "save_every": 100}
    own = {
        "grpo": {
            "curriculum_path": "p.jsonl",
            "curriculum_iters": 1,
            "group_size": 2,
            "clip_high": None,
        },
        "ppo": {
            "reward_source": "verifier",
            "reward_ckpt": "gone.pt",
            "minibatch_size": 1,
            "gamma": 1,
        },
    }
    for stage, settings in own.items():
        Path(f"{stage}.json").write_text(
            json.dumps(common | settings | {"out_ckpt": f"{stage}.pt"})
        )
        quiet = flags(tracker="none", **{"tracking.picture": 0})
        status, _, said = command(capsys, "fit", "--config", f"{stage}.json", *quiet)
        assert status == 0 and "reward   gsm8k + 0.2 × format" in said, said
        assert ("value_loss" in records(f"{stage}.pt")[0]) == (stage == "ppo")
