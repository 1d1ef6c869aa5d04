import json
import re
import time

import pytest

import mindtrain
from tests.launching import Job, free_port, launch, torchrun
from tests.support import ROOT, SMALL, assert_identical_runs, flags, records, series

RECIPE = {"model": "tiny-moe", "train_steps": 6, "grad_clip": 0.5}


@pytest.fixture
def line(corpus, tmp_path):
    def words(name="run", **settings):
        base = SMALL | RECIPE | {"data": corpus, "out_dir": tmp_path / name, "batch_size": 2}
        return flags(**base | settings)

    return words


def assert_follows(run, reference):
    assert series(run, "loss") == pytest.approx(series(reference, "loss"), abs=1e-4)
    assert series(run, "grad_norm") == pytest.approx(series(reference, "grad_norm"), rel=1e-4)
    assert series(run, "tokens") == series(reference, "tokens")
    for key in ("val_loss", "val_bpb"):
        assert series(run, key)[-1] == pytest.approx(series(reference, key)[-1], abs=1e-4)


def fits(ranks, *lines, **job):
    lines = [list(map(str, words)) for words in lines]
    return torchrun(ranks, "tests.backends.fits", json.dumps(lines), **job).finish()


def test_one_run_passes_through_every_backend(fit):
    # Several held-out rows and a short one, which neither two ranks nor three divide evenly.
    recipe = RECIPE | {"train_steps": 14, "batch_size": 2, "grad_accum": 4}
    recipe["data.val_fraction"] = 0.065
    unbroken, run = fit("unbroken", **recipe), fit(**recipe, stop_after=2)

    def leg(stop, **settings):
        return ["fit", *flags(resume=run, stop_after=stop, **settings)]

    _, said = fits(
        2,
        leg(4, backend="deepspeed", zero_stage=3),
        leg(6, backend="fsdp"),
        leg(8, backend="fairscale"),
        leg(10, backend="deepspeed", zero_stage=2),
    )
    assert said.count("global batch of 8 rows: batch size 2, accumulation 2, on 2") == 1
    _, said = fits(3, leg(12, backend="ddp"))
    assert "accumulation 2 × devices 3 - 4 filler row(s)" in said
    held_out_on_three = series(run, "val_loss")[-1]
    fit(**recipe, resume=True, backend="single")

    assert_follows(run, unbroken)
    expected = series(fit("twelve", **recipe, stop_after=12), "val_loss")[-1]
    assert held_out_on_three == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_resuming_on_the_same_backend_is_bit_identical(line, tmp_path, ranks):
    backends = {name: {"backend": name} for name in ("ddp", "fsdp", "fairscale")}
    backends |= {f"zero{stage}": {"zero_stage": stage} for stage in (1, 2, 3)}
    lines = []
    for name, backend in backends.items():
        settings = backend | {"dropout": 0.1, "grad_accum": 2}
        lines += [
            ["fit", *line(f"{name}-unbroken", **settings)],
            ["fit", *line(name, **settings, stop_after=3)],
            ["fit", "--resume", tmp_path / name],
        ]
    fits(ranks, *lines)
    for name in backends:
        assert_identical_runs(tmp_path / name, tmp_path / f"{name}-unbroken")


def test_torchrun_prepares_once_and_logs_once(line, fit, tmp_path):
    words = ["--config", "2xh100.yaml", *line(grad_accum=2, warmup_steps=0, min_lr=3e-4), "--json"]
    words += flags(compile=False, precision="fp32")
    env = {"MINDTRAIN_CACHE": str(tmp_path / "cache")}
    out, said = torchrun(2, "mindtrain", "fit", *words, env=env).finish()
    assert json.loads(out)["step"] == 6
    assert [
        said.count(text) for text in ("Training a tokenizer", "step 1/6  loss", "Finished")
    ] == [1, 1, 1]
    assert json.loads((tmp_path / "run/native_options.json").read_text())["backend"] == "ddp"
    published = {"schedule": "cosine", "model.init_std": 0.02}
    assert_follows(tmp_path / "run", fit("single", **RECIPE | published))


def test_the_deepspeed_launcher_chooses_deepspeed(line, fit, tmp_path):
    zero = {"reduce_bucket_size": 1e3, "round_robin_gradients": True}
    extra = {"gradient_clipping": "auto", "zero_optimization": zero}
    words = line(global_batch=8, deepspeed_config=json.dumps(extra))
    launch("deepspeed", ["fit", *words]).finish()
    native = json.loads((tmp_path / "run/native_options.json").read_text())["config"]
    assert (native["gradient_accumulation_steps"], native["gradient_clipping"]) == (2, 0.5)
    assert native["zero_optimization"]["reduce_bucket_size"] == 1000
    assert_follows(tmp_path / "run", fit("single", **RECIPE))


@pytest.mark.slow
@pytest.mark.parametrize(("script", "devices"), [("single", 1), ("torchrun", 2), ("deepspeed", 2)])
def test_launch_scripts(line, tmp_path, script, devices):
    env = {"RANKS": "2", "MASTER_PORT": str(free_port())}
    Job(ROOT / f"launch/{script}.sh", *line(), env=env, cwd=tmp_path).finish()
    assert series(tmp_path / "run", "tokens")[0] == 64 * devices


def test_all_ranks_do_without_what_one_of_them_lacks(line, fit, tmp_path):
    _, said = fits(2, ["BARE", "fit", *line(amp=True, compile=True, batch_size=4)])
    assert "no fast bf16: using fp32" in said and "Not compiling: that needs a C++" in said
    assert_follows(tmp_path / "run", fit("single", **RECIPE))


@pytest.mark.parametrize("start", ["anew", pytest.param("from a step", marks=pytest.mark.soak)])
def test_a_killed_rank_is_restarted_to_the_unbroken_result(line, tmp_path, start):
    settings, run = (
        {"dropout": 0.1, "checkpoint_every": 1, "keep_last": 1, "checkpoint.background": False},
        tmp_path / "runs/tiny-moe",
    )
    words = line(**settings)
    del words[words.index("--out_dir") : words.index("--out_dir") + 2]
    earlier = [["fit", *line("unbroken", **settings)]]
    if start == "from a step":  # which has been removed when the rank fails
        earlier.append(["fit", *words, "--stop-after", 1])
        words = ["--resume", run / "checkpoints/step-00000001"]
    fits(2, *earlier, cwd=tmp_path)
    job = {"options": ["--max-restarts=1"], "env": {"FAULT": "kill", "STEP": "5"}, "cwd": tmp_path}
    _, said = torchrun(2, "tests.backends.failing_rank", "fit", *words, **job).finish()
    assert re.search("resuming after step [34]", said)
    assert list(run.parent.iterdir()) == [run]
    assert_identical_runs(run, tmp_path / "unbroken")


def test_a_failed_rank_ends_the_other_node_too(line, tmp_path):
    port, fault = free_port(), {"FAULT": "raise"}

    def node(rank):
        words = [1, "tests.backends.failing_rank", "fit", *line()]
        return torchrun(*words, options=["--nnodes=2", f"--node_rank={rank}"], port=port, env=fault)

    with node(0) as survivor:
        _, cause = node(1).finish(succeeds=False)
        began = time.monotonic()
        _, said = survivor.finish(timeout=60, succeeds=False)
    assert time.monotonic() - began < 60
    assert re.search("rank 0: error: stopping, as rank 1 on .* has failed", said)
    assert "rank 1: failed:" in cause and "planted in step 3" in cause
    assert len(records(tmp_path / "run")) == 2


def test_verify_passes_and_catches_a_doubled_gradient(line):
    words = ["verify", *line(grad_accum=2, dropout=0.1), "--json"]
    out, _ = fits(
        2,
        words,
        [*words, *flags(backend="fsdp", amp="fp16", force_precision=1, grad_checkpointing=1)],
        [*words, *flags(zero_stage=3, amp="bf16", force_precision=1)],
        ["DOUBLE", *words],
    )
    *sound, doubled = map(json.loads, out.splitlines())
    assert [result["ok"] for result in sound] == [True] * 3
    assert not doubled["ok"]
    assert doubled["grad_norm_difference"] == pytest.approx(1, abs=1e-2)
    assert doubled["loss_difference"] < 1e-4  # Adam hides it everywhere else


@pytest.mark.slow
def test_the_tuned_recipe_is_the_same_on_every_backend_and_goes_on_across_them(corpus, tmp_path):
    """It has a head of zeros, a rate and a decay for each role, and a checkpoint by name."""
    recipe = {"depth": 1, "data": corpus, "max_seq_len": 16, "global_batch": 4, "log_every": 1}
    recipe |= {"tracker": "none", "tracking.picture": False, "optim.decay_fraction": 0.5}
    run, timed = tmp_path / "run", tmp_path / "timed"
    mindtrain.fit(recipe | {"train_steps": 4, "out_dir": run})
    backends = [
        {"backend": "fsdp"},
        {"backend": "deepspeed", "zero_stage": 3},
        {"backend": "fairscale"},
        {"backend": "ddp"},
    ]
    legs = [flags(resume=run, train_steps=8 + 4 * n, **b) for n, b in enumerate(backends)]
    # A time would turn on bf16 where the CPU has it, whose rounding differs between backends.
    legs += [flags(**recipe, train_for="3s", precision="fp32", zero_stage=2, out_dir=timed)]
    _, said = fits(2, *(["fit", *leg] for leg in legs))
    assert said.count("began to decay") == 4 and said.count("(measured)") == 1
    for folder in (run, timed):
        again = folder.with_suffix(".again")
        single = {"backend": "single", "zero_stage": None, "stop_after": 20}
        mindtrain.fit({"config": folder / "config.yaml", "out_dir": again} | single)
        assert series(folder, "loss")[:20] == pytest.approx(series(again, "loss"), abs=1e-4)
