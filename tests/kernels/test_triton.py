"""Every Triton kernel of ours in Triton's interpreter, beside plain torch and torchao.

The interpreter's products are wrong in bf16, so fp16 stands for both.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mindtrain.kernels import probe
from mindtrain.kernels.adamw import Step
from mindtrain.kernels.choice import Kernels, Workload
from mindtrain.kernels.grouped import group_ends, grouped_linear
from mindtrain.kernels.hardware import Hardware
from mindtrain.kernels.loss import HeadInputs, cross_entropy_sum, loss_head
from mindtrain.kernels.quantized import quantize
from mindtrain.kernels.rope import rotate
from mindtrain.kernels.rounding import Noise
from mindtrain.kernels.stored import expanded
from mindtrain.kernels.sums import add_rounded
from mindtrain.kernels.swiglu import swiglu
from mindtrain.model.presets import from_preset
from mindtrain.optim.base import seed_rounding, update_unless
from mindtrain.optim.config import OptimConfig
from tests.kernels.support import (
    assert_ragged_decoding,
    assert_same_function,
    grouped_by_formula,
    randoms,
)
from tests.support import export_state, make_optimizer, random_gpt, restore_state

pytestmark = pytest.mark.cuda_build
TRITON = Kernels(grouped_mm="triton", rope="triton", adamw8bit="triton")
TOLERANCES = {
    torch.float32: {"atol": 1e-4, "rtol": 1e-5},
    torch.float16: {"atol": 2e-2, "rtol": 2e-3},
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"),
    [
        ([130, 0, 64, 1, 128], 70, 135),
        ([0, 0, 9], 5, 3),
        ([257, 0], 32, 128),
        ([3] * 8, 130, 16),
    ],
    ids=str,
)
def test_grouped_products(dtype, sizes, inputs, outputs):
    tensors = randoms((sum(sizes), inputs), (len(sizes), outputs, inputs), dtype=dtype)
    sizes = torch.tensor(sizes)
    ours = partial(grouped_linear, ends=group_ends(sizes, TRITON), kernels=TRITON)
    assert_same_function(ours, partial(grouped_by_formula, sizes), tensors, **TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("width", [2, 50, 64])
@pytest.mark.parametrize("positions", [(7,), (3, 7)], ids=["shared", "by row"])
def test_rope(dtype, width, positions):
    angles = 6 * torch.rand(*positions, 1, width // 2)

    def as_complex_numbers(fused):
        turned = torch.complex(*fused[:, :, 1:6].chunk(2, dim=-1)) * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), dim=-1)

    def ours(fused):  # a slice of the fused projection, as in the model
        return rotate(fused[:, :, 1:6], torch.stack((angles.cos(), angles.sin())), TRITON)

    inputs = randoms((3, 7, 8, width), dtype=dtype)
    assert_same_function(ours, as_complex_numbers, inputs, **TOLERANCES[dtype])


def test_a_whole_model_has_the_gradients_of_the_references():
    config = from_preset("tiny-moe", vocab_size=40, hidden_size=24, ffn_size=20, qk_norm=True)
    ids, gradients = torch.randint(40, (2, 9)), []
    for kernels in (TRITON, Kernels()):
        model = random_gpt(config, 0, std=0.2, kernels=kernels)
        model(ids, head=loss_head(ids))["loss"].backward()
        gradients.append({name: p.grad for name, p in model.named_parameters()})
    torch.testing.assert_close(*gradients)


def test_8_bit_adamw_follows_torchaos_through_a_skipped_step_and_a_resume():
    shapes, config = [(17, 300), (40,)], OptimConfig(name="adamw8bit", lr=0.01)

    def build(kernels, values):
        weights = [value.detach().clone().requires_grad_() for value in values]
        return weights, make_optimizer(config, [{"params": weights, "weight_decay": 0.3}], kernels)

    def train(weights, optimizer, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            for weight in weights:
                weight.grad = torch.randn(weight.shape, generator=generator)
                weight.grad += torch.nan if step == 1 else 0
            update_unless(torch.tensor(step == 1), optimizer, config.lr)
        return [
            export_state(config, optimizer, weight) | {"weight": weight.detach()}
            for weight in weights
        ]

    weights, optimizer = build(TRITON, randoms(*shapes))
    halfway = train(weights, optimizer, range(3))
    resumed_weights, resumed = build(TRITON, weights)
    for weight, state in zip(resumed_weights, halfway, strict=True):
        restore_state(config, resumed, weight, state)
    ours = train(weights, optimizer, range(3, 5))
    torch.testing.assert_close(train(resumed_weights, resumed, range(3, 5)), ours, atol=0, rtol=0)

    theirs = train(*build(Kernels(), randoms(*shapes)), range(5))
    assert ours[0]["step"] == theirs[0]["step"] == 4
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.keys() == expected.keys()
        # A moment that lies between two codes may round to either.
        for key in mine:
            assert (~mine[key].isclose(expected[key], rtol=1e-4, atol=1e-6)).float().mean() < 2e-3


def test_8_bit_adamw_makes_no_jump_where_a_square_is_too_small_for_8_bits():
    weight = torch.zeros(4096, requires_grad=True)
    groups = [{"params": [weight], "weight_decay": 0.0}]
    optimizer = make_optimizer(OptimConfig(name="adamw8bit"), groups, TRITON)
    for gradient in (torch.tensor([1.0, 1e-4]).repeat(2048), torch.zeros(4096)):
        weight.grad = gradient
        update_unless(torch.tensor(False), optimizer, 1.0)
    assert 1 < weight.abs().min() <= weight.abs().max() <= 2  # AdamW steps by at most its rate.


@pytest.mark.parametrize("name", ["adamw", "adamw8bit"])
def test_an_update_in_bf16_rounds_as_the_reference_does(name):
    config, results = OptimConfig(name=name, param_dtype="bf16"), []
    for kernels in (replace(TRITON, rounding="triton", piece=2048), Kernels()):
        weight = randoms((17, 300))[0].detach().bfloat16().requires_grad_()
        groups = [{"params": [weight], "weight_decay": 0.3, "names": {weight: "w"}}]
        optimizer = make_optimizer(config, groups, kernels)
        for step in range(3):
            weight.grad = torch.randn(
                17, 300, generator=torch.Generator().manual_seed(step)
            ).bfloat16()
            seed_rounding(optimizer, 2**40 * step + 2**31)
            update_unless(torch.tensor(step == 1), optimizer, 1e-3)
        results.append(export_state(config, optimizer, weight) | {"weight": weight.detach()})
    assert (results[0]["weight"] != randoms((17, 300))[0].bfloat16()).float().mean() > 0.2
    for key, expected in results[1].items():
        assert (~results[0][key].isclose(expected, rtol=1e-5)).float().mean() < 5e-3, key


def test_an_update_takes_its_noise_from_given_positions():
    from mindtrain.kernels.triton.adamw import update

    step = Step(torch.zeros(()), torch.ones(2), 1e-3, 0.0, 0.0, 0.0, 1e-8)
    results, order = [], torch.randperm(3000)
    for positions in (0, order.int()):
        weight, grad, first, second = torch.ones(4, 3000, dtype=torch.bfloat16)
        update(weight, grad, first, second, step, Noise(5, positions))
        results.append(weight)
    assert results[0][order].equal(results[1]) and not results[0].equal(results[1])


def test_a_sum_in_bf16_is_the_references_bit_for_bit():
    totals, addend = torch.randn(3001).bfloat16().repeat(2, 1), torch.randn(3001).bfloat16() / 64
    addend[7] = torch.nan
    for total, kernels in zip(
        totals, (Kernels(rounding="triton"), Kernels(piece=512)), strict=True
    ):
        add_rounded(total, addend, 2**31 - 1000, kernels)
    torch.testing.assert_close(*totals, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_dequantizing_is_the_references(kind):
    matrix = quantize(torch.randn(3, 37, 96), kind, torch.device("cpu"))
    for dtype in TOLERANCES:
        assert expanded(matrix, dtype, Kernels(stored="triton")).equal(matrix.to(dtype))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("vocabulary", [3, 4096, 9001])
def test_cross_entropy(dtype, vocabulary):
    torch.manual_seed(0)
    logits = (8 * torch.randn(2, 3, vocabulary)).to(dtype)
    logits[0, 0, :-1] = logits[1, 0, 0] = -torch.inf
    targets = torch.tensor([[vocabulary - 1, 0, 1], [-100, 2, vocabulary - 1]])
    weights = torch.rand(2, 3)

    kernels = Kernels(loss_head="chunked", cross_entropy="triton")

    def ours(logits):
        return cross_entropy_sum(HeadInputs(logits, None, None, kernels), targets, weights)

    def theirs(logits):
        return (F.cross_entropy(logits.float().mT, targets, reduction="none") * weights).sum()

    assert_same_function(ours, theirs, [logits.requires_grad_()], **TOLERANCES[dtype])
    with torch.no_grad():
        torch.testing.assert_close(ours(logits), theirs(logits))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(1, 2), (7, 2 * 333), (2, 3, 2048)], ids=str)
def test_swiglu(dtype, shape):
    def by_formula(x):
        gate, up = x.float().chunk(2, dim=-1)
        return (gate / (1 + (-gate).exp()) * up).to(dtype)

    ours = partial(swiglu, kernels=Kernels(swiglu="triton"))
    assert_same_function(ours, by_formula, randoms(shape, dtype=dtype), **TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("window", [None, 7, 70, 130])  # The first and last split the keys.
@pytest.mark.parametrize(("heads", "width"), [((6, 2, 2), 10), ((2, 2, 2), 64), ((17, 1, 1), 256)])
def test_paged_attention(dtype, window, heads, width):
    kernels = Kernels(paged_attention="triton")
    assert_ragged_decoding(kernels, window, heads, width, dtype, **TOLERANCES[dtype])


def test_the_start_up_probe_passes_them():
    work = Workload(
        torch.float32, 16, (24, 20), has_8bit_state=True, storage="nf4", rounds_weights=True
    )
    work, hardware = replace(work, has_muon=True, decodes=True), Hardware("cuda", (8, 6))
    assert list(probe.failures(hardware, work, torch.device("cpu"))) == []
    assert list(probe.failures(hardware, replace(work, head_width=50), torch.device("cpu"))) == []
