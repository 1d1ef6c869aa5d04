"""As a program on three ranks: optimizers on shares cut in every way, against whole parameters."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import nn

from mindtrain.backends import matrices
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.registry import open_world
from mindtrain.backends.state import RankState
from mindtrain.checkpoint.tensors import SavedState
from mindtrain.kernels.choice import REFERENCES
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.layout import Box, Layout, assemble
from mindtrain.model.presets import from_preset
from mindtrain.optim import sharding
from mindtrain.optim.base import optimizer_spec, parameters_of, seed_rounding, update_unless
from mindtrain.optim.config import OptimConfig

RANKS = 3
MODEL = gpt_spec(from_preset("tiny-moe", hidden_size=64, vocab_size=200, ffn_size=40, num_layers=2))
START = MODEL.initial_weights(0, 0.02)


def along(dim, stripes=1):
    def layout(name, shape, rank):
        boxes, count, axis = [], RANKS * stripes, dim % len(shape)
        for stripe in range(rank, count, RANKS):
            first, last = (shape[axis] * at // count for at in (stripe, stripe + 1))
            start, size = [0] * len(shape), list(shape)
            start[axis], size[axis] = first, last - first
            boxes += [Box(tuple(start), tuple(size))] * (last > first)
        return Layout(shape, tuple(boxes))

    return layout


def end_to_end(name, shape, rank):
    """As on ZeRO-2, most parameters lie on one rank, and some are cut inside a row."""
    before = itertools.takewhile(name.__ne__, MODEL.parameters)
    each = -(-MODEL.count_parameters() // RANKS)
    start = rank * each - sum(MODEL.parameters[other].shape.numel() for other in before)
    return Layout.whole(shape).part(start, start + each)


CUTS = [along(0), along(-1), along(-2, stripes=2), end_to_end]


class State(dict, SavedState):
    pass


class Training:
    """With no `cut`, this rank trains whole parameters by itself."""

    def __init__(self, world, optimizer, cut=None, saved=None, param_dtype="fp32"):
        self.world = world if cut else replace(world, rank=0, size=1, hosts=None)
        cut_of = cut or (lambda name, shape, rank: Layout.whole(shape))
        self.shares, layouts = {}, {}
        for name, info in MODEL.parameters.items():
            each = [cut_of(name, info.shape, rank) for rank in range(self.world.size)]
            whole = saved[f"model/{name}"] if saved else START(name, info.shape)
            whole, own = whole.to(DTYPES[param_dtype]), each[self.world.rank]
            share = nn.Parameter(local(whole, own) if cut else whole.clone())
            self.shares[name], layouts[share] = (share, own), each
        spec = optimizer_spec(OptimConfig(name=optimizer, param_dtype=param_dtype))
        groups = spec.groups_of(MODEL, {name: share for name, (share, _) in self.shares.items()})
        ranks = matrices.Sharded(layouts.get, world.device) if cut else sharding.WHOLE
        self.optimizer = spec.build(groups, REFERENCES, False, torch.float32, ranks)
        spec.allocate_state(self.optimizer, parameters_of(self.optimizer))
        self.state = RankState(self.world, self.shares, spec, self.optimizer, None, self.world.size)
        if saved:
            self.state.restore(saved)

    def train(self, *steps):
        """Step 1 has no finite gradient."""
        for step in steps:
            torch.manual_seed(step)
            for share, layout in self.shares.values():
                gradient = torch.randn(layout.shape) * (torch.nan if step == 1 else 1)
                share.grad = local(gradient, layout).view_as(share).to(share.dtype)
            seed_rounding(self.optimizer, step)
            update_unless(torch.tensor(step == 1), self.optimizer, 0.01)
        own = [(key, p._replace(values=p.values.clone())) for key, p in self.state.export()]
        pieces = list(itertools.chain(*self.world.gather(own)))
        return State({key: assemble(p for k, p in pieces if k == key) for key in dict(pieces)})


def local(whole, layout):
    return torch.cat([whole.new_empty(0), *(whole[box.slices].flatten() for box in layout.boxes)])


def check_muon(world):
    sharding._BATCH = 8192  # so that there are several batches
    expected = Training(world, "muon").train(0, 1, 2)
    for cut in CUTS:
        training, seen = Training(world, "muon", cut), SimpleNamespace(work=0, largest=0)
        muon = training.optimizer
        orthogonalise, exchange = muon._orthogonalise, muon._sharding._all_to_all

        def counting(some, seen=seen, orthogonalise=orthogonalise):
            seen.work += sum(min(m.shape) ** 2 * (2 * max(m.shape) + min(m.shape)) for m in some)
            orthogonalise(some)

        def measuring(sent, *counts, seen=seen, exchange=exchange):
            seen.largest = max(seen.largest, len(sent))
            return exchange(sent, *counts)

        muon._orthogonalise, muon._sharding._all_to_all = counting, measuring
        torch.testing.assert_close(training.train(0, 1, 2), expected, atol=1e-6, rtol=0)
        works = world.gather(seen.work)
        assert max(works) - min(works) <= 3 * 3 * 64**3 < min(works) / 4  # one matrix a step
        assert 0 < seen.largest <= 2 * 8192


def moved_apart(actual, expected):
    """The weights' distance, as a share of how far they have moved."""
    errors, moves = [], []
    for name, info in MODEL.parameters.items():
        errors.append((actual[f"model/{name}"] - expected[f"model/{name}"]).norm())
        moves.append((expected[f"model/{name}"] - START(name, info.shape)).norm())
    return torch.tensor(errors).norm() / torch.tensor(moves).norm()


def check_8_bits(world):
    exact = Training(world, "adamw")
    saved, expected = exact.train(0, 1, 2), exact.train(3)
    for cut in (None, *CUTS[1:]):
        # It goes on from fp32 AdamW at first, and then from the previous layout.
        assert 0 < moved_apart(Training(world, "adamw8bit", cut, saved).train(3), expected) < 0.02
        training = Training(world, "adamw8bit", cut)
        saved, final = training.train(0, 1, 2), training.train(3)
        resumed = Training(world, "adamw8bit", cut, saved).train(3)
        torch.testing.assert_close(resumed, final, atol=0, rtol=0)
        assert 0 < moved_apart(Training(world, "adamw", CUTS[0], saved).train(3), expected) < 0.02
    held = sum(v.nbytes for state in training.optimizer.state.values() for v in state.values())
    planned = training.state.spec.state_bytes(MODEL, REFERENCES, RANKS)[0]
    assert sum(world.gather(held)) <= planned < 2.6 * MODEL.count_parameters()  # a tiny model's


def check_rounding(world):
    """The noise goes by an element's place in the whole parameter, however that is cut up."""
    in_bf16 = functools.partial(Training, world, param_dtype="bf16")
    expected = in_bf16("adamw").train(0, 1, 2)
    for cut in CUTS:
        for key, value in in_bf16("adamw", cut).train(0, 1, 2).items():
            # A CPU rounds the last elements of a tensor otherwise than those in its vectors.
            assert (value != expected[key]).float().mean() < 1e-3, key
    coded = in_bf16("adamw8bit")
    saved, final = coded.train(0, 1, 2), coded.train(3)
    assert any(key.endswith("_codes") for key in saved)
    for optimizer, cut in itertools.product(("adamw", "adamw8bit"), CUTS):
        assert moved_apart(in_bf16(optimizer, cut, saved).train(3), final) < 0.02


if __name__ == "__main__":
    with open_world(BackendConfig(name="ddp", device="cpu")) as (_, world):
        check_muon(world)
        check_8_bits(world)
        check_rounding(world)
