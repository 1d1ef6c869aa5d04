"""Each kernel that a CPU can run, and each reference, beside a formula."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from mindtrain.data.loading.batch import sequence_bounds
from mindtrain.kernels import attention, loss, paged
from mindtrain.kernels.attention import AttentionContext, Documents
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.cpu_decoding import for_decoding
from mindtrain.kernels.grouped import group_ends, grouped_linear
from mindtrain.kernels.linear import block_linear, linear
from mindtrain.kernels.norm import rms_norm
from mindtrain.kernels.router import fp32_matmul
from mindtrain.model.presets import from_preset
from tests.kernels.support import (
    assert_ragged_decoding,
    assert_same_function,
    attention_by_formula,
    attention_in_pieces,
    grouped_by_formula,
    randoms,
)
from tests.support import packed_batch, random_gpt

pytestmark = pytest.mark.usefixtures("two_threads")


# On a CPU, the three CUDA kernels' padding and repeating of heads run around torch's CPU kernel.
ATTENTION = ["reference", "blocked", "sdpa", "efficient", "flash", "cudnn"]


@pytest.mark.parametrize("kernel", ATTENTION)
@pytest.mark.parametrize(
    ("rows", "kv_heads", "length", "width"), [(2, 4, 1, 8), (3, 2, 150, 10), (9, 1, 520, 8)]
)
def test_attention(kernel, rows, kv_heads, length, width):
    inputs = randoms(*((rows, length, heads, width) for heads in (4, kv_heads, kv_heads)))
    context, kernels = AttentionContext(torch.arange(length)), Kernels(attention=kernel)
    ours = partial(attention.attend, context=context, kernels=kernels)
    assert_same_function(ours, attention_by_formula, inputs)


@pytest.mark.parametrize("in_place", ["reference", "bags"])
@pytest.mark.parametrize("kernel", ATTENTION)
def test_attention_with_a_cache(kernel, in_place):
    inputs = randoms(*((2, 39, heads, 10) for heads in (4, 2, 2)))
    ours = attention_in_pieces(
        inputs, [4, 1, 3, 1, 6, 1, 1, 21, 1], Kernels(kernel, paged_attention=in_place)
    )
    torch.testing.assert_close(ours, attention_by_formula(*inputs))


@pytest.fixture
def varlen_on_a_cpu(monkeypatch):
    def by_its_documentation(q, k, v, starts, _, longest, __, *, scale, window_size, **options):
        assert (window_size[1], starts.dtype, starts[-1]) == (0, torch.int32, len(q))
        assert starts.diff().max() <= longest
        q, window = q * scale * q.shape[-1] ** 0.5, window_size[0] + 1
        spans = [slice(*pair) for pair in pairwise(starts)]
        return torch.cat([attention_by_formula(q[s], k[s], v[s], window) for s in spans])

    monkeypatch.setattr(attention, "varlen_attn", by_its_documentation)


@pytest.mark.parametrize("kernel", ATTENTION)
@pytest.mark.parametrize("window", [1, 5, 16, 23])
def test_a_sliding_window(kernel, window, varlen_on_a_cpu, monkeypatch):
    monkeypatch.setattr(attention, "_WINDOW_QUERIES", 16)
    inputs, kernels = randoms(*((2, 49, heads, 10) for heads in (4, 2, 2))), Kernels(kernel)
    context = AttentionContext(torch.arange(49), window=window)
    formula = partial(attention_by_formula, window=window)
    assert_same_function(
        partial(attention.attend, context=context, kernels=kernels), formula, inputs
    )
    for in_place in ("reference", "bags"):
        ours = attention_in_pieces(
            inputs, [4, 1, 40, 1, 3], Kernels(kernel, paged_attention=in_place), window
        )
        torch.testing.assert_close(ours, formula(*inputs))


@pytest.mark.parametrize("kernel", ["blocked", "efficient"])
def test_a_windows_memory_is_linear_in_the_length(kernel):
    def saved_bytes(length):
        sizes, context = {}, AttentionContext(torch.arange(length), window=100)

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            inputs = randoms(*((1, length, heads, 8) for heads in (2, 1, 1)))
            attention.attend(*inputs, context, Kernels(kernel))
        return sum(sizes.values())

    assert saved_bytes(4096) < 2.1 * saved_bytes(2048)


@pytest.mark.parametrize("window", [None, 3])
def test_bounds_features_and_masks_keep_the_same_documents_apart(window, varlen_on_a_cpu):
    config = from_preset("tiny", vocab_size=50, hidden_size=40, sliding_window=window)
    batch = packed_batch([[3, 2, 4, 3], [], [5, 4], [12]], 12, 50)
    bounds = sequence_bounds(batch.positions)
    assert bounds.tolist() == [0, 3, 5, 9, 12, 24, 29, 36, 48]
    documents = Documents.from_positions(batch.positions, bounds)
    varlen = Kernels(attention="flash", packed_attention="varlen")
    by_mask, by_features, by_bounds = (
        random_gpt(config, 0, std=0.3, kernels=kernels)
        for kernels in (Kernels(), Kernels(attention="blocked"), varlen)
    )
    logits = by_bounds(batch.input_ids, documents=documents)
    torch.testing.assert_close(logits, by_features(batch.input_ids, documents=documents))
    torch.testing.assert_close(logits, by_mask(batch.input_ids, documents=documents))
    torch.testing.assert_close(logits[:1, 5:9], by_mask(batch.input_ids[:1, 5:9]))


@pytest.mark.parametrize("kernel", ["reference", "bags"])
@pytest.mark.parametrize("window", [None, 7])
def test_sequences_stay_apart_in_a_cache(kernel, window, monkeypatch):
    assert_ragged_decoding(Kernels(paged_attention=kernel), window)
    monkeypatch.setattr(paged, "GATHERED_BYTES", 1)  # Each row is then a group.
    assert_ragged_decoding(Kernels(paged_attention=kernel), window)


@pytest.mark.parametrize("kernel", ["reference", "torch"])
def test_grouped_products(kernel):
    sizes, kernels = torch.tensor([5, 0, 11]), Kernels(grouped_mm=kernel)
    ours = partial(grouped_linear, ends=group_ends(sizes, kernels), kernels=kernels)
    assert_same_function(ours, partial(grouped_by_formula, sizes), randoms((16, 8), (3, 12, 8)))


@pytest.mark.parametrize("kernel", ["reference", "lean", "fused"])
def test_rms_norm(kernel):
    assert_same_function(
        partial(rms_norm, eps=0.1, kernels=Kernels(norm=kernel)),
        lambda x, weight: x / ((x**2).mean(-1, keepdim=True) + 0.1).sqrt() * weight,
        randoms((3, 5, 8), (8,)),
    )


def test_the_routers_products_are_never_in_tf32_or_16_bits(request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("high")
    a, b = randoms((2, 7, 5), (2, 5, 3))
    seen, matmul = [], torch.Tensor.__matmul__

    def watched(*factors):
        seen.append(torch.get_float32_matmul_precision())
        return matmul(*factors)

    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu", torch.bfloat16):
        patch.setattr(torch.Tensor, "__matmul__", watched)
        result = fp32_matmul(a, b, Kernels(router="without_tf32"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__matmul__", watched)
        result.sum().backward()
    assert (seen, result.dtype) == (["highest"] * 3, torch.float32)
    assert torch.get_float32_matmul_precision() == "high"
    ours = partial(fp32_matmul, kernels=Kernels(router="without_tf32"))
    assert_same_function(ours, torch.bmm, [a, b])


@pytest.mark.parametrize("tokens", [32, 21])
def test_fp8_products_are_those_of_scaled_and_rounded_factors(tokens):
    def rounded(x, dtype):
        scale = torch.finfo(dtype).max / x.abs().max()
        return (x * scale).to(dtype).float() / scale

    x, weight, bias, grad = randoms((1, tokens, 32), (48, 32), (48,), (1, tokens, 48))
    kernels = Kernels(linear="fp8_emulated")
    result = block_linear(x, weight, bias, kernels)
    gradients = torch.autograd.grad(result, (x, weight), grad)
    x8, weight8 = (rounded(factor, torch.float8_e4m3fn) for factor in (x, weight))
    grad8 = rounded(grad, torch.float8_e5m2)
    torch.testing.assert_close(result, x8 @ weight8.T + bias)
    torch.testing.assert_close(gradients, (grad8 @ weight8, grad8[0].T @ x8[0]))
    with torch.no_grad():
        torch.testing.assert_close(block_linear(x, weight, bias, kernels), x @ weight.T + bias)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "addmm" in str(func) and args[3:] == (torch.float32,):  # which only CUDA has
            return kwargs["out"].copy_(args[0] + args[1].float().mm(args[2].float()))
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(("multiple", "columns"), [(1, 50), (64, 64)])
@pytest.mark.parametrize("kernel", ["reference", "chunked", "chunked_fp32_out"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)]
)
def test_the_loss_head_is_plain_cross_entropy(kernel, dtype, tolerance, multiple, columns):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).mul(0.5).requires_grad_() for shape in [(900, 8), (50, 8), (50,)]]
    targets = torch.randint(50, (900,)).masked_fill(torch.rand(900) < 0.3, -100)
    expected = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")
    kernels = replace(Kernels(), loss_head=kernel, chunk_logits=1, head_multiple=multiple)

    with LargestTensor() as largest:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            actual = loss.cross_entropy_sum(loss.HeadInputs(*inputs, kernels), targets)
        gradients = torch.autograd.grad(actual / 7, inputs)

    chunk = loss.MIN_CHUNK_TOKENS * columns
    assert largest.elements == (900 * 50 if kernel == "reference" else chunk)
    scored = loss.token_losses(loss.HeadInputs(*inputs, kernels), targets)
    assert scored.sum().item() == pytest.approx(expected.item(), rel=1e-6)
    assert actual.dtype == torch.float32
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for ours, theirs in zip(gradients, torch.autograd.grad(expected / 7, inputs), strict=True):
        assert (ours - theirs).norm() / theirs.norm() < tolerance


@pytest.mark.parametrize("tokens", [(1, 1), (3, 2), (1, 40), (2, 90)], ids=str)
@pytest.mark.parametrize(
    ("cpu", "rows", "strides"),
    [
        ("AMD", 64, (80, 16, 1)),
        ("AMD", 14, (5, 1)),
        ("Intel", 64, (1, 64)),
        ("Apple", 64, (5, 1)),
    ],
    ids=["panels", "too few rows", "columns", "tiles"],
)
def test_a_decoding_steps_products_are_the_plain_ones(monkeypatch, cpu, rows, strides, tokens):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu})
    x, weight, bias = torch.randn(*tokens, 5), torch.randn(rows, 5), torch.randn(rows)
    stored = for_decoding(weight, is_only_multiplied=True)
    assert stored.stride() == strides
    with torch.inference_mode():
        torch.testing.assert_close(linear(x, stored, bias), x @ weight.T + bias)
