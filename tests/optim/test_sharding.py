from dataclasses import replace

import pytest

import mindtrain
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.config import OptimConfig
from mindtrain.planning.search import _shardings
from tests.launching import torchrun
from tests.planning.test_plan import plan_of
from tests.support import SMALL


@pytest.mark.slow
def test_muon_and_8_bit_adamw_take_shares_of_any_layout():
    torchrun(3, "tests.optim.odd_layouts").finish(timeout=600)


@pytest.mark.parametrize(("optimizer", "state_bytes"), [("muon", 4.5), ("adamw8bit", 2.05)])
def test_a_budget_may_shard_with_any_built_in_optimizer(optimizer, state_bytes):
    asked = plan_of("llama-1b", devices=8, overrides={"num_layers": 22})
    asked = replace(asked, optimizer=optimizer_spec(OptimConfig(name=optimizer)))
    plans = {plan.backend.config.name: plan for plan in _shardings(asked, may_shard=True)}
    assert plans.keys() >= {"deepspeed", "fsdp"}
    each = 8 * plans["fsdp"].footprint.optimizer / asked.model.count_parameters()
    assert each == pytest.approx(state_bytes, rel=0.02)


@pytest.mark.parametrize("optimizer", ["muon", "adamw8bit"])
def test_zero3_may_update_a_few_parameters_at_a_time(corpus, optimizer):
    zero = {"zero_stage": 3, "deepspeed_config": {"zero_optimization": {"sub_group_size": 30000}}}
    settings = SMALL | zero | {"data": str(corpus), "hidden_size": 64, "optimizer": optimizer}
    assert mindtrain.verify(settings, steps=3)["ok"]
