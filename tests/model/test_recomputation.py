import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mindtrain.kernels.loss import loss_head
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.transforms.recompute import Recomputation, apply_recomputation, segment_layers
from tests.support import random_gpt

MODES = ["selective", "ffn", "attention", "block", "segments"]


@functools.cache
def backward_pass(preset, what):
    """Losses, gradients, and the arithmetic of the whole pass."""
    config = from_preset(
        preset, vocab_size=64, hidden_size=48, num_layers=4, dropout=0.2, ffn_size=160
    )
    model = random_gpt(config, 0)
    apply_recomputation(model, gpt_spec(config), what)
    torch.manual_seed(0)
    ids = torch.randint(64, (3, 16))
    with FlopCounterMode(display=False) as counter:
        sums = model(ids, head=loss_head(ids), lengths=torch.tensor([16, 9, 0]))
        (sums["loss"] / 48 + sums.get("balance_loss", 0)).backward()
    return sums, {name: p.grad for name, p in model.named_parameters()}, counter.get_total_flops()


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe", "gpt2-124m"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layers", [None, 3])
def test_every_mode_gives_the_loss_and_gradients_of_none(preset, mode, layers):
    actual = backward_pass(preset, Recomputation(mode, layers))[:2]
    torch.testing.assert_close(
        actual, backward_pass(preset, Recomputation())[:2], atol=1e-6, rtol=1e-5
    )


def test_selective_keeps_the_routing_that_its_kept_rows_are_sorted_by():
    def gradients(nudge):
        config = from_preset("tiny-moe", vocab_size=64, hidden_size=48, num_layers=1)
        model = random_gpt(config, 0)
        apply_recomputation(model, gpt_spec(config), Recomputation("selective"))
        ffn, ids = model.blocks[0].ffn, torch.arange(64).view(2, 32)
        ffn.router.data[:] = ffn.router.data[0] + 1e-7 * ffn.router.data  # all are near ties
        loss = model(ids, head=loss_head(ids))["loss"]
        ffn.router.data[0] *= 1 + nudge  # as another kernel's rounding would
        return torch.autograd.grad(loss, (ffn.up, ffn.down))

    torch.testing.assert_close(gradients(1e-6), gradients(0), atol=1e-4, rtol=1e-3)


def test_each_mode_redoes_its_own_part_of_the_first_blocks():
    def redone(mode, layers=None):
        flops = backward_pass("tiny", Recomputation(mode, layers))[2]
        return (flops - backward_pass("tiny", Recomputation())[2]) / (2 * 48 * 48)

    qkv, out, up, down = 96, 48, 320, 160  # widths; with dropout, `down` is needed for its mask
    assert redone("ffn") == 4 * up
    assert redone("attention") == 4 * qkv
    assert redone("selective") == 4 * (qkv + out + down)
    assert redone("block") == 4 * (qkv + out + up + down)
    assert redone("block", 1) == redone("block") / 4
    assert redone("segments") == redone("block") / 2


def test_segments_default_to_a_quarter_of_the_layers_and_keep_the_last():
    assert segment_layers(16, Recomputation()) == [range(4), range(4, 8), range(8, 12)]
    assert segment_layers(16, Recomputation(layers=5, segments=2)) == [range(3), range(3, 5)]
