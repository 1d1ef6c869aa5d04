import dataclasses
import gc
import json
import re

import pytest
import torch

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.world import World
from mindtrain.config.resolve import load_config
from mindtrain.kernels.choice import choose_kernels
from mindtrain.kernels.hardware import Hardware
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.config import OptimConfig
from mindtrain.planning import trace
from mindtrain.planning.cards import find_card
from mindtrain.planning.config import MemoryConfig
from mindtrain.planning.plan import Plan
from mindtrain.planning.search import fit_budget, usable_budget
from mindtrain.training.assembly import largest
from mindtrain.training.callbacks.evaluation import Evaluator
from tests.support import command, flags, process, records, series, write_records


def plan_of(preset="tiny", devices=1, rows=8, overrides=None, **settings):
    model = from_preset(preset, **overrides or {"num_layers": 4})
    world = World(
        torch.device("cuda"), size=devices, node_size=devices, hardware=find_card("3090").hardware
    )
    return Plan(
        gpt_spec(model),
        optimizer_spec(OptimConfig()),
        BackendConfig(**settings),
        world,
        512,
        rows * devices,
        rows,
    )


def planned(capsys, line):
    status, out, said = command(capsys, "plan", *line.split(), "--json")
    return (json.loads(out) if status == 0 else None), said


ONE_SHORT_ROW = {"batch_size": 1, "max_seq_len": 16, "vocab_size": 32768}  # and a large, tied head


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"grad_accum": 2, "grad_checkpointing": "block"},
        {"grad_accum": 2, "amp": True, "force_precision": True, "batch_size": 2},
        {"optimizer": "muon", "batch_size": 1},
        {"objective": "sft", "model": "tiny-moe"},
        {"objective": "sft", "lora_rank": 4},
        {"objective": "sft", "lora_rank": 4, "quantize_base": "nf4", "offload_activations": True},
        {"param_dtype": "bf16", "precision": "fp32", "grad_accum": 2, "batch_size": 4},
        {"param_dtype": "bf16", "precision": "fp32", "grad_accum": 2, **ONE_SHORT_ROW},
        {"step_in_backward": True, "grad_accum": 3},
        {"offload": "all", "grad_accum": 2},
        {"objective": "dpo", "grad_checkpointing": "block"},
        {"objective": "distill", "batch_size": 4},
        {"model": "tiny-moe", "grad_checkpointing": "selective", "dropout": 0.1},
        {"amp": True, "force_precision": True, "grad_checkpointing": "ffn", "batch_size": 4},
    ],
    ids=str,
)
def test_the_plan_is_what_torchs_profiler_sees_and_nothing_later_is_higher(
    fit, monkeypatch, settings, trained, tmp_path
):
    if settings.get("objective") == "distill":
        settings = settings | {"teacher": trained}
    elif "objective" in settings:
        pairs = [{"prompt": "a dog", "chosen": "the cat", "rejected": "小猫"}] * 40
        settings = settings | {"data": write_records(tmp_path / "pairs.jsonl", pairs)}
    seen, evaluate = {}, Evaluator._evaluate

    def mark(evaluator, trainer):
        seen["plan"] = trainer.run.plan
        with torch.profiler.record_function("training is over"):
            return evaluate(evaluator, trainer)

    monkeypatch.setattr(Evaluator, "_evaluate", mark)
    monkeypatch.setattr(Plan, "is_traceable", False)
    shape = {
        "hidden_size": 64,
        "num_layers": 6,
        "max_seq_len": 64,
        "batch_size": 16,
        "train_steps": 1,
    }
    gc.collect()  # or an earlier test's tensors would be freed on this one's account
    with torch.profiler.profile(profile_memory=True) as profile:
        fit(**shape | settings | {"data.val_fraction": 0.4})
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    live, peaks = 0, [0]
    for event in events:
        peaks += [0] * (event.name() == "training is over")
        live += event.nbytes() if event.name() == "[memory]" else 0
        peaks[-1] = max(peaks[-1], live)
    assert seen["plan"].tensor_bytes == pytest.approx(peaks[0], rel=0.05)
    assert peaks[1] <= peaks[0]


@pytest.mark.parametrize("preset", ["tiny", "gpt-406m"])
@pytest.mark.parametrize("mode", ["none", "selective", "block"])
def test_extending_a_short_trace_gives_the_long_one(preset, mode):
    model = gpt_spec(from_preset(preset, hidden_size=64, vocab_size=500, num_layers=7))
    cpu = Hardware("cpu")
    kernels = choose_kernels(cpu, model.workload(torch.bfloat16))
    step = trace.MicroStep(
        model, 2, 32, torch.bfloat16, False, False, trace.Recomputation(mode), False, cpu, kernels
    )
    short, long = trace.trace(step), trace._trace_blocks(step, 7)
    assert set(short.moments) < set(long.moments)
    assert set(short.handovers) < set(long.handovers)
    assert (short.moments[-1], short.flops) == (long.moments[-1], long.flops)
    for per_gradient in (0, 4):
        peaks = [max(a + h + per_gradient * f for a, h, f, _ in t.moments) for t in (short, long)]
        assert peaks[0] == peaks[1]


def test_the_arithmetic_is_six_per_parameter_and_token_with_attention():
    plan = plan_of("minimind2-small", overrides={"num_layers": 8})
    expected = 8 * 512 * (6 * 25_829_888 + 8 * 7 * 512 * 512)
    assert plan.traced.flops == pytest.approx(expected, rel=1e-3)


def test_a_budget_takes_the_least_that_is_enough():
    asked = plan_of(overrides={"num_layers": 8, "hidden_size": 256})
    one_row = asked.with_micro_batch(1)
    assert fit_budget(asked, asked.peak_bytes, True) == asked
    halved = fit_budget(asked, asked.peak_bytes - 1, True)
    assert (halved.micro_batch, halved.accumulation, halved.settings) == (4, 2, asked.settings)

    budget = one_row.with_settings(grad_checkpointing="block").peak_bytes + 2**22
    chosen = fit_budget(asked, budget, True)
    assert chosen.fits(budget)
    assert (chosen.micro_batch, chosen.accumulation) == (1, 8)
    layers = chosen.settings.recompute_layers or 8
    assert not chosen.with_settings(recompute_layers=layers - 1).fits(budget)


def test_plan_shards_only_as_far_as_it_must(capsys):
    line = "--model llama-1b --amp --max-seq-len 512 --world-size 8 --card a100 --memory-budget "
    chosen = [planned(capsys, line + budget)[0] for budget in ("auto", "12GiB", "5GB")]
    assert [plan["backend"] for plan in chosen] == ["ddp", "deepspeed", "fsdp"]
    assert {(p["global_batch"], p["precision"], p["fits"]) for p in chosen} == {(64, "bf16", True)}


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_packed_rows_are_planned_for_a_card(capsys, objective):
    plan = planned(capsys, f"--model tiny --objective {objective} --amp --card 3090")[0]
    assert plan["kernels"]["packed_attention"] == "varlen"


def test_plan_prints_every_part(capsys):
    plan, said = planned(capsys, "--config rtx3090.yaml --card 3090")
    assert (
        plan.items()
        >= {"parameters": 25_829_888, "fits": True, "batch_size": 256, "grad_accum": 1}.items()
    )
    assert sum(plan["items"].values()) == plan["peak_bytes"]
    assert plan["items"]["optimizer"] == 8 * 25_829_888
    for text in (
        "loss head",
        "allowance",
        "modelled",
        "segments",
        "RTX 3060",
        "40% of",
        "autocast",
    ):
        assert text in said
    assert not planned(capsys, "--model llama-1b --card 3060")[0]["fits"]


@pytest.mark.parametrize(
    ("line", "rows", "accumulation"),
    [
        ("--config 2xh100.yaml --world-size 2 --card H100", 96, 1),
        ("--config rtx3090.yaml --card 3090 --global-batch 128", 128, 1),
        ("--model tiny --batch-size 4 --grad-accum 8 --card 3090 --memory-budget auto", 32, 1),
        ("--config rtx3090.yaml --card 3090 --batch-size 16", 16, 8),
        ("--config rtx3090.yaml --card 3090 --memory-budget 23GiB", 32, 8),
        ("--config quickstart.yaml --grad-accum 2 --memory-budget auto --device cpu", 16, 2),
    ],
)
def test_auto_raises_the_micro_batch_on_a_card_unless_a_flag_overrides_the_config(
    capsys, line, rows, accumulation
):
    plan = planned(capsys, line)[0]
    assert (plan["batch_size"], plan["grad_accum"], plan["fits"]) == (rows, accumulation, True)


def test_a_deterministic_budget_does_not_follow_the_free_memory(capsys):
    config, card = MemoryConfig(budget="auto"), find_card("3090").hardware
    budgets = [
        {usable_budget(config, deterministic, free * 2**30, card) for free in (22, 23)}
        for deterministic in (False, True)
    ]
    assert list(map(len, budgets)) == [2, 1]
    assert usable_budget(config, True, 2**30, card) == 2**30
    assert "bit for bit only if" in capsys.readouterr().err


def test_a_budget_offloads_as_little_as_it_must_and_never_changes_the_recipe():
    asked = plan_of("llama-1b", rows=1, overrides={"num_layers": 4}, precision="bf16")
    least = asked.with_mode("block").peak_bytes
    chosen = fit_budget(asked, least - 2**29, True)
    assert (chosen.settings.offload, chosen.settings.step_in_backward) == ("optimizer", False)
    assert (chosen.model, chosen.optimizer) == (asked.model, asked.optimizer)
    without_host = fit_budget(asked, least - 2**28, True, free_host=0)
    assert (without_host.settings.offload, without_host.settings.step_in_backward) == ("none", True)
    assert fit_budget(asked, 2**30, True) is None


def test_what_cannot_fit_is_refused_with_the_cheapest_command_that_would(capsys):
    line = "--model llama-1b --num-layers 2 --max-seq-len 256 --card 3090 --memory-budget 2.1GiB"
    plan, said = planned(capsys, line)
    assert plan is None
    (amended,) = re.findall(r"^  mindtrain plan (.*)", said, re.MULTILINE)
    assert amended.startswith(line) and "--param-dtype bf16" in amended
    assert planned(capsys, amended)[0]["fits"]


LEAN = "--card 3090 --memory-budget null --config rtx3090-"


@pytest.mark.slow
def test_the_shipped_configs_are_predicted_to_fit_a_3090(capsys):
    small, large, qlora = (planned(capsys, f"{LEAN}{n}.yaml")[0] for n in ("3b", "8b", "qlora"))
    assert (small["parameters"], small["fits"], small["offload"]) == (3_212_749_824, True, "none")
    assert large["fits"] and 4 * large["parameters"] * 0.9 < large["host_bytes"] <= 56 * 2**30
    assert qlora["peak_bytes"] <= 7 * 2**30


def test_a_plan_needs_only_a_config_json(capsys, tmp_path):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4)
    config.save_pretrained(tmp_path)
    plan = planned(capsys, f"--init-from {tmp_path}")[0]
    assert plan["parameters"] == transformers.LlamaForCausalLM(config).num_parameters()
    assert "no model.safetensors" in command(capsys, "fit", "--init-from", tmp_path)[2]


@pytest.mark.parametrize("what", ["model", "row"])
def test_the_largest_that_fits_is_one_step_short_of_not_fitting(what):
    config = load_config({"model": "tiny", "model.max_positions": 4096, "batch_size": 2})

    def plan_for(config):
        model = dataclasses.asdict(config.model.gpt) | {"num_layers": 1}
        del model["preset"]
        return dataclasses.replace(plan_of(rows=2, overrides=model), length=config.data.max_seq_len)

    choices = {"model": largest._models, "row": largest._rows}[what](config)
    room = plan_for(choices[5][0]).peak_bytes
    assert largest.largest_that_fits(what, config, plan_for, room, 0) == choices[5]


def test_a_fit_that_cannot_fit_is_refused_before_any_work(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MINDTRAIN_CACHE", str(tmp_path / "cache"))
    status, _, said = command(
        capsys, "fit", "--memory-budget", "500MiB", "--out-dir", tmp_path / "run"
    )
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "Nothing fits 500 MiB" in said


@pytest.mark.skipif(bool(torch.version.cuda), reason="the allowance is that of a CPU build")
def test_a_run_stays_under_its_budget_and_follows_the_free_one(fit, corpus, tmp_path):
    recipe = {
        "model": "tiny",
        "vocab_size": 320,
        "num_layers": 4,
        "max_seq_len": 512,
        "batch_size": 16,
    }
    recipe |= {"hidden_size": 128, "train_steps": 3, "lr": 3e-3, "log_every": 1, "tracker": "none"}
    words = flags(
        **recipe, data=corpus, out_dir=tmp_path / "held", memory_budget="560MiB", device="cpu"
    )
    done = process("mindtrain", "fit", *words, "--report-memory")
    assert done.returncode == 0, done.stderr
    assert re.search(r"To fit 560 MiB: --batch-size [248] ", done.stderr)
    assert re.search(r"Memory per cpu device(?s:.*)predicted \d+ MiB, measured", done.stderr)
    assert records(tmp_path / "held", "val_loss")[-1]["peak_memory_bytes"] <= 560 * 2**20
    assert series(tmp_path / "held", "loss") == pytest.approx(
        series(fit(**recipe), "loss"), abs=1e-4
    )


def test_a_resume_chooses_afresh_from_what_was_asked(fit, capsys):
    fit(global_batch=16, memory_budget="8GiB", stop_after=1)
    assert "--batch-size 16 " in capsys.readouterr().err
    fit(resume=True, global_batch=32)
    assert "--batch-size 32 " in capsys.readouterr().err
