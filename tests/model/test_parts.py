from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from mindtrain.model import loss
from mindtrain.model.attention import attend
from mindtrain.model.cache import LayerCache
from mindtrain.model.linear import linear
from mindtrain.model.presets import from_preset
from mindtrain.model.rope import rope_table
from mindtrain.model.weights import initial_weight, load_model


def build(preset, seed=0, **overrides):
    config = from_preset(
        preset, **{"vocab_size": 64, "hidden_size": 48, "num_layers": 2} | overrides
    )
    return load_model(config, partial(initial_weight, seed))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)]
)
def test_chunked_loss_is_plain_cross_entropy_without_all_the_logits(monkeypatch, dtype, tolerance):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).mul(0.5).requires_grad_() for shape in [(900, 8), (50, 8), (50,)]]
    targets = torch.randint(50, (900,)).masked_fill(torch.rand(900) < 0.3, -100)
    expected = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")

    with LargestTensor() as largest:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            actual = loss.cross_entropy_sum(*inputs, targets)
        gradients = torch.autograd.grad(actual / 7, inputs)

    assert largest.elements == loss.MIN_CHUNK_TOKENS * 50
    assert actual.dtype == torch.float32
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for ours, theirs in zip(gradients, torch.autograd.grad(expected / 7, inputs), strict=True):
        assert (ours - theirs).norm() / theirs.norm() < tolerance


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
    output, routing = moe(x, (torch.arange(10) < torch.tensor(lengths)[:, None, None]).float())

    def expert(token, up, down):
        gate, value = (up @ token).chunk(2)
        return down @ (F.silu(gate) * value)

    balance, load = 0.0, torch.zeros(4)
    for row, length in enumerate(lengths[:2]):
        tokens = moe.norm(x[row, :length])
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
    cache = [LayerCache(12) for _ in model.blocks]
    pieces = [model(part, cache=cache) for part in ids.split([5, 1, 4, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids))


@pytest.mark.parametrize(("rows", "kv_heads", "length"), [(2, 4, 1), (3, 2, 150), (9, 1, 520)])
def test_attention_gradients_are_those_of_the_formula(rows, kv_heads, length):
    torch.manual_seed(0)
    q, k, v = inputs = [
        torch.randn(rows, h, length, 8, requires_grad=True) for h in (4, kv_heads, kv_heads)
    ]
    scores = q @ k.repeat_interleave(4 // kv_heads, 1).mT / 8**0.5
    scores = scores.masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf)
    expected, grad = scores.softmax(-1) @ v.repeat_interleave(4 // kv_heads, 1), torch.randn_like(q)
    torch.testing.assert_close(
        torch.autograd.grad(attend(q, k, v, 8**-0.5), inputs, grad),
        torch.autograd.grad(expected, inputs, grad),
    )


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_decoding_steps_products_are_the_plain_ones(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(3, 2, 5), torch.randn(14, 5), torch.randn(14)
    with torch.inference_mode():
        torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias)
