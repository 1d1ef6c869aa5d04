"""The recipe decides the result; how it is executed changes only the rounding."""

import pytest
import torch
import torch.nn.functional as F

import mindtrain
from mindtrain.data.config import DataConfig
from mindtrain.data.loading.loader import training_steps
from mindtrain.data.prepare import Corpus
from tests.support import assert_identical_runs, random_gpt, records, series


def test_training_is_that_of_a_plain_torch_loop(fit, corpus):
    run = fit(batch_size=2, grad_accum=4, grad_clip=0.5, weight_decay=0.5, train_steps=6)
    trained, tokenizer = mindtrain.load(run)
    model = random_gpt(trained.config, 0, std=0.5 / 32**0.5)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    rows = Corpus(DataConfig(paths=(str(corpus),), max_seq_len=32)).prepare(tokenizer).train
    steps = training_steps(
        rows,
        seed=0,
        cursor=0,
        global_batch=8,
        micro_batch=8,
        rank=0,
        world_size=1,
        pin_memory=False,
    )
    for record, (batch,) in zip(records(run), steps, strict=False):
        loss = F.cross_entropy(model(batch.input_ids).transpose(1, 2), batch.targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        for group in optimizer.param_groups:
            group["lr"] = record["lr"]
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-5)
    steps.close()
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_micro_batch_and_checkpointing_change_nothing(fit, model):
    # A whole epoch, so that the one short row is among them.
    runs = [
        fit(
            f"{size}-{mode}",
            model=model,
            epochs=1,
            batch_size=size,
            global_batch=8,
            grad_checkpointing=mode,
        )
        for size in (8, 3, 2, 1)
        for mode in ("none", "block")
    ]
    assert series(runs[0], "tokens")[-1] % 32
    for run in runs[1:]:
        assert series(run, "loss") == pytest.approx(series(runs[0], "loss"), abs=1e-5)
        assert series(run, "grad_norm") == pytest.approx(series(runs[0], "grad_norm"), rel=1e-5)


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_checkpointing_changes_nothing_under_dropout(fit, model):
    plain = fit("plain", model=model, dropout=0.2)
    assert_identical_runs(plain, fit("block", model=model, dropout=0.2, grad_checkpointing=True))
    assert series(plain, "loss") != series(fit("without", model=model), "loss")


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_follows_fp32(fit, model, precision):
    exact, reduced = (
        fit("exact", model=model),
        fit(model=model, precision=precision, force_precision=True),
    )
    for key in ("loss", "grad_norm"):
        assert series(reduced, key) == pytest.approx(series(exact, key), rel=2e-2)
        assert series(reduced, key) != series(exact, key)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
@pytest.mark.parametrize("mode", ["none", "selective", "ffn", "attention", "block", "segments"])
def test_all_blocks_compile_to_one_graph_that_follows_eager(fit, model, mode):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    eager = fit("eager", model=model)
    compiled = fit(model=model, compile=True, grad_checkpointing=mode, eval_every=2)
    assert counters["stats"]["unique_graphs"] == 2  # the other is the loss head's
    assert not counters["graph_break"]
    for key in ("loss", "grad_norm"):
        assert series(compiled, key) == pytest.approx(series(eager, key), rel=1e-5)
