"""What layers that differ mean for the compiler, the planner and the count of arithmetic."""

import pytest
import torch

from mindtrain.errors import ConfigError
from mindtrain.kernels.choice import Workload, choose_kernels
from mindtrain.kernels.hardware import Hardware
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.planning import trace
from mindtrain.transforms.recompute import Recomputation
from tests.support import random_gpt

SHAPE = {"vocab_size": 64, "hidden_size": 32, "num_layers": 6}
MIXED = {"sliding_window": 8, "global_layers": (2, 5), "local_rope_base": 50.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "length", "expected"),
    [({"no_rope_layers": (3,)}, 16, 1), (MIXED, 8, 1), (MIXED, 16, 2)],
)
def test_the_blocks_share_their_graphs(settings, length, expected):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model, graphs = random_gpt(from_preset("tiny", **SHAPE, **settings)), []
    plain = model(ids := torch.randint(64, (2, length)))
    for block in model.blocks:
        block.forward = torch.compile(block.forward, dynamic=False, backend=backend, fullgraph=True)
    torch.testing.assert_close(model(ids), plain)
    assert len(graphs) == expected


@pytest.mark.parametrize("settings", [MIXED, {"sliding_window": 8, "no_rope_layers": (3,)}])
def test_the_planner_counts_every_kind_of_layer(settings):
    spec, cpu = gpt_spec(from_preset("tiny", **SHAPE, **settings)), Hardware("cpu")
    kernels = choose_kernels(cpu, Workload(torch.float32, 8))
    step = trace.MicroStep(
        spec, 1, 64, torch.float32, False, False, Recomputation(), False, cpu, kernels
    )
    planned, whole = trace.trace(step), trace._trace_blocks(step, 6)
    assert max(map(sum, planned.moments)) == pytest.approx(max(map(sum, whole.moments)), rel=2e-3)


def test_a_window_saves_the_arithmetic_of_the_keys_that_it_hides():
    full, mixed = (gpt_spec(from_preset("tiny", **SHAPE, **more)) for more in ({}, MIXED))
    hidden_keys = torch.ones(1000, 1000).tril(-8).sum().item() / 1000
    saved = full.flops_per_token(1000) - mixed.flops_per_token(1000)
    assert saved == pytest.approx(4 * 12 * 32 * hidden_keys, rel=2e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_layers": (1,)}, "needs model.sliding_window"),
        ({"no_rope_layers": (6,)}, "0 to 5"),
        ({"rope_attention_factor": 1.0}, "needs model.rope_scaling"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        from_preset("tiny", **SHAPE, **settings)
