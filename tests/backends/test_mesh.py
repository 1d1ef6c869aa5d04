"""The mesh through the commands. test_conformance.py holds its gradients against plain torch."""

import json

import pytest

from mindtrain.backends.mesh import MeshShape
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.transforms.mesh.axes import split_of
from mindtrain.transforms.mesh.plan import on_mesh
from tests.backends.test_launching import RECIPE, assert_follows, fits
from tests.launching import torchrun
from tests.support import command, flags, last_checkpoint


def planned(capsys, *words):
    status, out, said = command(capsys, "plan", "--json", "--card", "H100", "--amp", *words)
    assert status == 0, said
    return json.loads(out)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--tensor-parallel 4", "the key and value heads (2). These sizes do: 1, 2."),
        ("--context-parallel 3", "the ranks (8) or the row length (512) or the query heads (8)"),
        ("--context-parallel 8 --max-seq-len 340", "row length (340). These sizes do: 1, 2, 4."),
        ("--context-parallel 8 --tensor-parallel 2", "These sizes do: 1, 2, 4."),
        ("--use-moe --expert-parallel 8", "the experts (4). These sizes do: 1, 2, 4."),
        ("--expert-parallel 2", "needs experts"),
        ("--context-parallel 4 --hybrid-shard --node-size 2", "the ranks of a node (2)"),
        ("--context-parallel 2 --world-size 1", "start several ranks"),
        ("--tensor-parallel 2 --backend ddp", "has no --tensor-parallel. Use --backend fsdp"),
        ("--tensor-parallel 2 --zero-stage 3", "has no --tensor-parallel. Use --backend fsdp"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused_with_what_can(capsys, words, expected):
    status, _, said = command(capsys, "plan", "--world-size", 8, *words.split())
    assert status != 0 and expected in said


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", ("fsdp", 2)),
        ("--backend fsdp", ("fsdp", 2)),
        ("--backend auto", ("fsdp", 2)),
        ("--backend ddp", ("ddp", 1)),
        ("--world-size 3", ("fsdp", 1)),
    ],
)
def test_a_resume_keeps_its_mesh_or_says_that_it_does_not(fit, capsys, words, expected):
    run = fit(stop_after=1, **{"model.num_kv_heads": 2})
    manifest = Manifest.read(last_checkpoint(run))
    manifest.settings["backend"] |= {"name": "auto", "tensor_parallel": 2}
    manifest.write(last_checkpoint(run))
    line = ["plan", "--json", "--card", "H100", "--resume", run, "--world-size", 2, *words.split()]
    _, out, said = command(capsys, *line)
    assert (json.loads(out)["backend"], json.loads(out)["tensor_parallel"]) == expected
    assert ("without the saved --tensor-parallel 2" in said) == (expected[1] == 1)


def test_each_element_lives_on_one_rank_of_a_replica():
    spec = gpt_spec(from_preset("tiny-moe", vocab_size=61, hidden_size=32, head_bias=True))
    shape = MeshShape(replicas=2, shards=12, context=2, tensor=2, expert=4)
    for name, part in on_mesh(spec, shape.planned_axes).empty_model().named_parameters():
        whole = spec.parameters[name].shape
        holders = part.new_zeros(whole, device="cpu")
        for rank in range(12, 24):
            for box in shape.layout(whole, split_of(part), rank).boxes:
                holders[box.slices] += 1
        assert (holders == 1).all(), name


@pytest.mark.slow
def test_the_plan_counts_a_mesh_and_the_budget_chooses_one(capsys):
    words = ["--world-size", 2, "--num-layers", 2, "--max-seq-len", 8192, "--batch-size", 1]
    plain = planned(capsys, *words, "--backend", "fsdp")
    for axis in ("--context-parallel", "--tensor-parallel"):
        mesh = planned(capsys, *words, axis, 2)
        assert (mesh["backend"], mesh["global_batch"], plain["global_batch"]) == ("fsdp", 1, 2)
        assert mesh["items"]["activations"] < 0.65 * plain["items"]["activations"]
    words += ["--max-seq-len", 32768, "--hidden-size", 4096, "--model.num_heads", 32]
    leanest = planned(capsys, *words, "--backend", "fsdp", "--grad-checkpointing")["peak_bytes"]
    chosen = planned(capsys, *words, "--memory-budget", int(0.85 * leanest))
    assert (chosen["context_parallel"], chosen["global_batch"], chosen["fits"]) == (2, 2, True)


@pytest.mark.slow
def test_any_length_any_head_and_dropout():
    assert "checked" in torchrun(2, "tests.backends.on_a_mesh").finish()[0]


@pytest.mark.slow
def test_a_run_goes_from_a_mesh_to_one_device_to_zero_3_and_back(fit, capsys):
    recipe = RECIPE | {"train_steps": 12, "batch_size": 2, "global_batch": 6}
    unbroken, run = fit("unbroken", **recipe), fit(**recipe, stop_after=2)

    def leg(stop, **settings):
        return ["fit", *flags(resume=run, stop_after=stop, **settings)]

    fits(4, leg(4, context_parallel=2, tensor_parallel=2))
    status, _, said = command(capsys, *leg(6))
    assert status == 0 and "without the saved --context-parallel 2 --tensor-parallel 2" in said
    _, said = fits(
        4,
        leg(7, tensor_parallel=2, expert_parallel=2),
        leg(9, zero_stage=3),
        leg(11, context_parallel=2, expert_parallel=2),
        leg(12),
    )
    assert said.count("DeviceMesh with context 2 × expert 2") == 2
    assert "zero_optimization.stage = 3" in said
    assert_follows(run, unbroken)
