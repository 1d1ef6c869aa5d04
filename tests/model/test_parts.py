import pytest
import torch
import torch.nn.functional as F

from mindtrain.kernels import loss
from mindtrain.kernels.attention import AttentionContext
from mindtrain.kernels.choice import Kernels
from mindtrain.model.gpt import rope_table
from mindtrain.model.presets import from_preset
from tests.kernels.support import logits_in_pieces
from tests.support import random_gpt


def build(preset, seed=0, **overrides):
    config = from_preset(
        preset, **{"vocab_size": 64, "hidden_size": 48, "num_layers": 2} | overrides
    )
    return random_gpt(config, seed)


def test_initial_weights_depend_on_seed_and_name_alone():
    torch.manual_seed(1)
    shallow = build("tiny").state_dict()
    torch.manual_seed(2)
    deep, reseeded = build("tiny", num_layers=5).state_dict(), build("tiny", seed=1).state_dict()
    assert all(value.equal(deep[name]) for name, value in shallow.items())
    assert not shallow["embedding"].equal(reseeded["embedding"])
    assert not deep["blocks.0.attention.qkv.weight"].equal(deep["blocks.1.attention.qkv.weight"])


@pytest.mark.parametrize("preset", ["minimind3-moe", "minimind2-moe"])
def test_the_language_loss_reaches_the_router(preset):
    model, ids = build(preset), torch.randint(64, (2, 16))
    model(ids, head=loss.loss_head(ids))["loss"].backward()
    assert all(block.ffn.router.grad.norm() > 1e-3 for block in model.blocks)


def test_shared_experts_and_balance_loss_follow_the_formula():
    moe, x = build("minimind2-moe").blocks[0].ffn, torch.randn(3, 10, 48)
    lengths = [10, 4, 0]
    real = (torch.arange(10) < torch.tensor(lengths)[:, None, None]).float()
    output, routing = moe(x, AttentionContext(torch.arange(10), balance_mask=real), Kernels())

    def expert(token, up, down):
        gate, value = (up @ token).chunk(2)
        return down @ (F.silu(gate) * value)

    balance, load = 0.0, torch.zeros(4)
    for row, length in enumerate(lengths[:2]):
        tokens = moe.norm(x[row, :length], Kernels())
        probabilities = (tokens @ moe.router.T).softmax(-1)
        weights, chosen = probabilities.topk(2)
        counts = chosen.flatten().bincount(minlength=4)
        balance += (counts * 4 / (2 * length) * probabilities.mean(0)).sum()
        load += counts
        for t, token in enumerate(tokens):
            pairs = zip(weights[t] / weights[t].sum(), chosen[t], strict=True)
            expected = sum(w * expert(token, moe.up[e], moe.down[e]) for w, e in pairs)
            expected += expert(token, moe.shared.up.weight, moe.shared.down.weight)
            torch.testing.assert_close(output[row, t], expected)
    torch.testing.assert_close(routing, torch.cat([balance[None], load]))


def test_rope_angles_stay_in_fp32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        table = rope_table(torch.tensor([3001]), from_preset("tiny", head_size=8))
    angles = 3001 * 1e4 ** (-torch.arange(0, 8, 2, dtype=torch.float64) / 8)
    torch.testing.assert_close(table[0].flatten(), angles.cos().float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe", "gpt2-124m"])
@torch.no_grad()
def test_the_cache_gives_the_logits_of_a_whole_pass(preset):
    model, ids = build(preset), torch.randint(64, (2, 12))
    torch.testing.assert_close(logits_in_pieces(model, ids, [5, 1, 4, 1, 1]), model(ids))
