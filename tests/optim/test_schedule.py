import pytest
import torch

from mindtrain.optim.config import OptimConfig, learning_rate


def test_cosine_is_torchs_after_a_linear_warm_up():
    config = OptimConfig(schedule="cosine", lr=1.0, min_lr=0.2, warmup_steps=4)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=16, eta_min=0.2)
    expected = [0.25, 0.5, 0.75]
    for _ in range(17):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert [learning_rate(config, step, 20) for step in range(1, 21)] == pytest.approx(expected)


def test_warm_up_stable_decay():
    config = OptimConfig(lr=1.0, min_lr=0, warmup_steps=2, schedule="wsd", decay_fraction=0.4)
    expected = [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]
    assert [learning_rate(config, step, 10) for step in range(1, 11)] == pytest.approx(expected)


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_a_run_of_one_step_learns(schedule):
    assert learning_rate(OptimConfig(schedule=schedule), 1, 1) == OptimConfig.lr
