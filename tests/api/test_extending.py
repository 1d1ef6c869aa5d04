"""Users' own models, objectives, optimizers, callbacks and data, on one device."""

import gc
import json
import re
import signal
import sys
from contextlib import closing
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import yaml

import mindtrain
from mindtrain import MindtrainError, ModelSpec
from mindtrain.kernels import cpu_attention, loss
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.assembly.runs import open_trial_run
from tests.api import parts
from tests.api.parts import SPECS
from tests.support import (
    SMALL,
    assert_identical_runs,
    before_each_step,
    command,
    records,
    series,
    tensors,
    write_records,
)

PAIRS = [
    {"prompt": "a dog " * (n % 3 + 1), "chosen": "the cat", "rejected": "老师"} for n in range(20)
]


@pytest.fixture
def config(corpus, tmp_path):
    def settings(name="run", **changes):
        base = {key: value for key, value in SMALL.items() if key != "hidden_size"}
        return base | {"data": str(corpus), "out_dir": str(tmp_path / name)} | changes

    return settings


def rows_and_first_weights(settings, spec):
    with open_trial_run(Inputs(settings, spec)) as run, closing(run.loader(micro_batch=8)) as rows:
        weights = run.first_weights()
        first = {
            name: weights(name, info.shape) for name, info in run.plan.model.parameters.items()
        }
        return [next(rows)[0] for _ in range(run.total_steps)], first


@pytest.mark.parametrize(("name", "optimizer"), [("llama", None), ("tied", "sgd")])
def test_a_users_model_trains_as_in_a_plain_loop(config, name, optimizer):
    settings = config(batch_size=2, grad_accum=4, grad_checkpointing="block", weight_decay=0.5)
    run = parts.train(settings, name, optimizer)["out_dir"]
    batches, first = rows_and_first_weights(settings, SPECS[name])
    model = SPECS[name].build(320)
    assert set(model.load_state_dict(first, strict=False).missing_keys) <= {"lm_head.weight"}
    table = model.model.embed_tokens.weight
    groups = [{"params": [p], "weight_decay": 0.5 * (p.dim() > 1)} for p in model.parameters()]
    plain = (
        torch.optim.SGD(groups, momentum=0.9)
        if optimizer
        else torch.optim.AdamW(groups, betas=(0.9, 0.95))
    )
    for record, batch in zip(records(run), batches, strict=True):
        mean = F.cross_entropy(model(batch.input_ids).logits.mT, batch.targets)
        mean.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        for group in groups:
            group["lr"] = record["lr"] * (3 if optimizer and group["params"][0] is table else 1)
        plain.step()
        plain.zero_grad()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((mean.item(), norm), rel=1e-5)
    loaded = mindtrain.load(run, model=SPECS[name])[0]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    assert loaded.generate(batch.input_ids[:1, :4], max_new_tokens=2).shape == (1, 6)


@pytest.mark.parametrize("optimizer", ["nadam", "adafactor"])
def test_buffers_and_every_parts_state_resume_exactly(config, optimizer):
    own = {"model": "mixer", "optimizer": optimizer, "own_batches": True}
    whole = parts.train(config("whole", eval_every=2), **own)["out_dir"]
    stopped = parts.train(config(eval_every=2), **own, stop_at=2)
    assert (stopped["step"], stopped["finished"], "val_loss" in stopped) == (2, False, True)
    run = parts.train(config(resume=True), **own)["out_dir"]
    assert_identical_runs(run, whole)
    assert series(run, "tally") == series(whole, "tally")
    assert [count for _, count in series(run, "tally")] == [0, 0, 1, 1]
    assert (
        mindtrain.load(run, model=SPECS["mixer"])[0].passes == tensors(run)["buffers/passes"] == 4
    )


def test_a_stop_after_an_evaluation_resumes_without_repeating_it(config):
    class Stops(parts.Tally):
        def on_evaluate(self, trainer, record):
            super().on_evaluate(trainer, record)
            trainer.should_stop = record["step"] == 2
            trainer.model.eval()

    settings = config(eval_every=2, resume=True)
    trainer = mindtrain.Trainer(settings, model=SPECS["mixer"], callbacks=[stops := Stops()])
    assert [trainer.fit()["step"] for _ in range(2)] == [2, 4]
    assert stops.evaluations == [2, 4]
    whole = parts.train(config("whole"), "mixer")["out_dir"]
    assert series(trainer.out_dir, "loss") == series(whole, "loss")


@pytest.mark.parametrize("form", ["from_pretrained", "existing"])
def test_a_pretrained_16_bit_model_is_trained_in_fp32_with_its_tokenizer(
    config, trained, tmp_path, form
):
    import transformers

    size = mindtrain.load(trained)[1].vocab_size
    (existing := parts.llama(size).bfloat16()).save_pretrained(tmp_path / "base")
    before = {name: value.float() for name, value in existing.state_dict().items()}

    def build(vocab_size):
        assert vocab_size == size
        load = transformers.AutoModelForCausalLM.from_pretrained
        return existing if form == "existing" else load(tmp_path / "base")

    settings = config(tokenizer=next((trained / "checkpoints").iterdir()), backend="fsdp", lr=1e-5)
    stored = tensors(mindtrain.fit(settings, model=ModelSpec(build, "model.layers"))["out_dir"])
    moved = stored["model/lm_head.weight"] - before["lm_head.weight"]
    # A weight's steps can cancel by chance, but bf16 would round most of them away.
    assert (moved == 0).sum() <= 3 and moved.abs().max() < 1e-4
    assert existing.lm_head.weight.float().equal(before["lm_head.weight"])


def test_a_parameter_that_two_layers_share_stays_one():
    def build(vocab_size):
        model = parts.Mixer(vocab_size)
        model.layers[0][1].bias = model.layers[1][1].bias = torch.nn.Parameter(torch.ones(16))
        return model

    spec = ModelSpec(build, "layers").configured(40)
    assert list(spec.parameters) == [name for name, _ in build(40).named_parameters()]


def test_a_run_without_a_checkpoint_does_not_restart_without_its_parts(config):
    class Crash(mindtrain.Callback):
        def on_step(self, trainer, record):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        mindtrain.fit(config(), optimizer=torch.optim.SGD, callbacks=[Crash()])
    with pytest.raises(mindtrain.MindtrainError, match="its optimizer was your own"):
        mindtrain.fit(config(resume=True))
    assert mindtrain.fit(config(resume=True), optimizer=torch.optim.SGD)["finished"]


def test_hooks_come_in_order_and_a_checkpoint_exists_when_it_is_announced(config):
    class Diary(mindtrain.Callback):
        def on_start(self, trainer):
            self.seen = ["start"]

        def on_step(self, trainer, record):
            assert json.dumps(record) and record["tokens_per_s"] > 0
            self.seen.append(record["step"])

        def on_save(self, trainer, path):
            assert (path / "manifest.json").exists()
            self.seen.append(path.name[-1] + " saved")

        def on_evaluate(self, trainer, record):
            trainer.should_stop = True
            self.seen.append("evaluated")

        def on_end(self, trainer):
            self.seen.append("end")

    settings = config(checkpoint_every=2, eval_every=3, log_every=100)
    trainer = mindtrain.Trainer(settings, callbacks=[diary := Diary()])
    assert series(trainer.fit()["out_dir"], "lr") and trainer.step == 3
    assert diary.seen == ["start", 1, 2, "2 saved", 3, "evaluated", "3 saved", "end"]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_packed_rows_and_lora_work_on_a_users_model(config, tmp_path, objective):
    settings = partial(config, objective=objective, data=write_records(tmp_path / "p.jsonl", PAIRS))
    whole = {"max_seq_len": 64, "global_batch": 19, "train_steps": 1, "lora_rank": 2}
    packed, apart = (
        mindtrain.fit(settings(str(packing), **whole, packing=packing), model=SPECS["tied"])
        for packing in (True, False)
    )
    assert packed["val_perplexity"] == pytest.approx(apart["val_perplexity"], rel=2e-2)
    assert mindtrain.verify(settings(**whole), model=SPECS["tied"], steps=2)["ok"]
    model = mindtrain.load(packed["out_dir"], model=SPECS["tied"])[0]
    stored, name = tensors(packed["out_dir"]), "model/model.layers.0.mlp.up_proj."
    update = 2 * stored[name + "up_proj_b"] @ stored[name + "up_proj_a"]
    assert update.any()
    torch.testing.assert_close(
        model.model.layers[0].mlp.up_proj.weight, stored[name + "weight"] + update
    )


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_a_users_model_is_planned_as_torchs_profiler_sees_it(config, name):
    settings = config(batch_size=16, train_steps=2, max_seq_len=64, grad_checkpointing="block")
    plan = mindtrain.plan(settings, model=SPECS[name])
    gc.collect()  # or an earlier test's tensors would be freed on this one's account
    with torch.profiler.profile(profile_memory=True) as profile:
        mindtrain.fit(settings, model=SPECS[name])
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    assert plan["tensor_bytes"] == pytest.approx(sizes.cumsum(0).max().item(), rel=0.05)
    assert plan["parameters"] == SPECS[name].build(320).num_parameters()
    assert plan["modes"]["block"]["peak_bytes"] < plan["modes"]["none"]["peak_bytes"]


def test_a_model_that_cannot_be_traced_trains_and_says_so(config, capsys):
    class Reads(parts.Mixer):
        def __init__(self, vocab_size):
            super().__init__(vocab_size)
            self.scale = self.table.weight.std().item()

        def forward(self, input_ids):
            return super().forward(input_ids) * (2 if input_ids.sum() < 0 else 1)

    assert mindtrain.fit(config(), model=ModelSpec(Reads, "layers"))["finished"]
    assert "why it was not predicted" in capsys.readouterr().err
    with pytest.raises(MindtrainError, match="cannot be predicted"):
        mindtrain.plan(config(), model=ModelSpec(Reads, "layers"))


def test_a_users_loss_keeps_the_experts_balance_loss(config):
    class Plain(mindtrain.Objective):
        def sums(self, model, batch):
            return {"loss": F.cross_entropy(model.logits(batch).mT, batch.targets, reduction="sum")}

    ours, theirs = (
        mindtrain.fit(config(name, model="tiny-moe", hidden_size=32), objective=objective)
        for name, objective in (("ours", None), ("theirs", Plain()))
    )
    for key in ("loss", "balance_loss", "grad_norm", "val_bpb"):
        assert theirs[key] == pytest.approx(ours[key], rel=1e-4)


def test_a_users_objective_declares_its_default_rate_and_its_teacher(config, trained):
    class Imitates(mindtrain.Objective):
        fine_tuning_lr, extra_models = 7e-4, {"expert": trained}

        def start(self, context):
            self.expert = context.extra_models["expert"]

        def sums(self, model, batch):
            return {"loss": (model.logits(batch) - self.expert.logits(batch)).square().sum()}

    settings = {k: v for k, v in config(init_from=trained).items() if k not in ("lr", "model")}
    first = records(mindtrain.fit(settings, objective=Imitates())["out_dir"])[0]
    assert (first["lr"], first["loss"]) == (7e-4, pytest.approx(0, abs=1e-6))
    items = mindtrain.plan(settings, objective=Imitates())["items"]
    assert items["expert"] == items["weights"]


@pytest.mark.parametrize("fault", ["loss", "attention"])
def test_verify_catches_a_fault_in_our_own_loss_or_kernels(config, monkeypatch, fault):
    owner = loss._ChunkedLoss if fault == "loss" else cpu_attention.CausalAttention
    backward = owner.backward
    monkeypatch.setattr(
        owner, "backward", staticmethod(lambda ctx, grad: backward(ctx, 1.1 * grad))
    )
    assert not mindtrain.verify(config(hidden_size=32), steps=1)["ok"]


def test_an_iterable_is_the_same_data_as_its_file(config, corpus):
    texts = (json.loads(line)["text"] for line in corpus.read_text().splitlines())
    run = mindtrain.fit(config(hidden_size=32, data=None, stop_after=2), data=texts)["out_dir"]
    mindtrain.fit({"resume": run})
    assert_identical_runs(run, mindtrain.fit(config("file", hidden_size=32))["out_dir"])


def test_yaml_names_the_parts_and_a_checkpoint_imports_none(config, tmp_path, capsys, monkeypatch):
    module = tmp_path / "named_by_the_user.py"
    module.write_text("from tests.api.parts import Mixer, Reweighted, Tally\n")
    spec = {"build": "named_by_the_user.Mixer", "blocks": "layers"}
    own = {
        "model": {"class_path": "mindtrain.ModelSpec", "init_args": spec},
        "objective": {"class_path": "named_by_the_user.Reweighted"},
        "optimizer": {"class_path": "torch.optim.NAdam"},
        "callbacks": [{"class_path": "named_by_the_user.Tally", "init_args": {"stop_at": 2}}],
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(config(**own)))
    for name in ("plan", "verify", "fit"):
        assert command(capsys, name, "--config", "own.yaml")[0] == 0
    del sys.modules["named_by_the_user"]
    for words in (["fit", "--resume"], ["generate", "--checkpoint"], ["fit", "--init-from"]):
        status, _, said = command(capsys, *words, "run")
        assert (status, "a model of your own (Mixer)" in said) == (1, True)
    assert "named_by_the_user" not in sys.modules
    assert command(capsys, "fit", "--resume", "run", "--config", "run/config.yaml")[0] == 0
    in_python = parts.train(config("python"), "mixer", "nadam", own_batches=True)
    assert_identical_runs(tmp_path / "run", in_python["out_dir"])


def test_a_fused_optimizer_survives_a_skipped_first_step(config):
    class FailsOnce(mindtrain.Objective):
        factor = torch.nan

        def sums(self, model, batch):
            factor, self.factor = self.factor, 1
            return {"loss": factor * model.cross_entropy(batch)}

    fused, plain = (
        mindtrain.fit(
            config(str(fuse)),
            objective=FailsOnce(),
            optimizer=partial(torch.optim.SGD, momentum=0.9, fused=fuse),
        )
        for fuse in (True, False)
    )
    assert fused["skipped_steps"] == 1
    assert fused["val_loss"] == pytest.approx(plain["val_loss"], rel=1e-6)


def test_a_resume_needs_the_same_parts(config, capsys):
    settings = config(hidden_size=32, resume=True)
    parts.train(settings, optimizer="sgd", stop_at=1)
    with pytest.raises(MindtrainError, match="its optimizer was SGD, and is now built in"):
        mindtrain.fit(settings)
    mindtrain.fit(settings, optimizer=parts.sgd)
    assert "leaves out callback Tally" in capsys.readouterr().err


def test_a_resume_announces_other_arguments(config, capsys):
    def said_with(stop_after, **arguments):
        optimizer = {"class_path": "torch.optim.SGD", "init_args": arguments}
        capsys.readouterr()
        mindtrain.fit(
            config(hidden_size=32, resume=True, optimizer=optimizer, stop_after=stop_after)
        )
        return re.findall(r"init_args\.(\w+)", capsys.readouterr().err)

    assert said_with(1, momentum=0.9, dampening=0.1) == []
    assert said_with(2, dampening=0.1, momentum=0.9) == []
    assert said_with(3, momentum=0.5, dampening=0.1) == ["momentum"]
    assert said_with(4, momentum=0.5, nesterov=True) == ["dampening", "nesterov"]


class KeepsAnObject(mindtrain.Callback):
    def state_dict(self):
        return {"file": sys.stdout}


class KeepsGroupState(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        (
            {},
            {"model": ModelSpec(parts.Mixer, "layer")},
            "no ModuleList there. Did you mean layers",
        ),
        ({}, {"model": parts.Mixer}, "model must be a mindtrain.ModelSpec"),
        ({"grad_checkpointing": "ffn"}, {"model": SPECS["mixer"]}, "Use block"),
        ({}, {"callbacks": [parts.Tally]}, "must be a mindtrain.Callback"),
        ({}, {"callbacks": [KeepsAnObject()]}, "Cannot save 'file' of callback-KeepsAnObject"),
        ({"backend": "fsdp"}, {"optimizer": torch.optim.Adafactor}, "needs whole matrices"),
        ({}, {"optimizer": KeepsGroupState}, "state that a checkpoint cannot hold"),
        ({}, {"optimizer": lambda groups: torch.optim.SGD(groups[:1])}, "with all the groups"),
    ],
)
def test_mistakes_are_named_before_the_first_step(
    config, monkeypatch, settings, arguments, message
):
    before_each_step(monkeypatch, lambda *_: 1 / 0)
    with pytest.raises(MindtrainError, match=message):
        mindtrain.fit(config(**settings), **arguments)


def test_ctrl_c_can_raise_after_it_has_saved(config, monkeypatch, tmp_path):
    before_each_step(monkeypatch, lambda _, step: step == 2 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        mindtrain.fit(config(hidden_size=32), raise_on_interrupt=True)
    assert (tmp_path / "run/checkpoints/step-00000002/manifest.json").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
@pytest.mark.parametrize("backend", ["single", "deepspeed"])
def test_each_run_of_a_sweep_reports_its_own_peak(config, backend):
    class Hoard(mindtrain.Callback):
        def on_start(self, trainer):
            trainer.model.hoard = [trainer, torch.ones(2**26)]  # only the collector frees a cycle

    large = mindtrain.fit(
        config("large", hidden_size=32, train_steps=1, backend=backend), callbacks=[Hoard()]
    )
    small = mindtrain.fit(config("small", hidden_size=32, train_steps=1))
    assert large["peak_memory_bytes"] - small["peak_memory_bytes"] > 0.8 * 2**28
