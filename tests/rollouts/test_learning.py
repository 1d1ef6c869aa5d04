"""With their defaults, the methods learn. `benchmarks/learning.py` has more seeds and tasks."""

import pytest

import mindtrain
from benchmarks.learning import reinforce, start_below
from tests.sorting import QUIET, write_task

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    prompts, pairs = write_task(folder := tmp_path_factory.mktemp("task"), 5000)
    return prompts, pairs, start_below(0.3, prompts, folder, seed=0)


@pytest.mark.parametrize(("objective", "steps"), [("grpo", 350), ("ppo", 200)])
def test_a_weak_model_learns_to_sort(objective, steps, task, tmp_path):
    first, last = reinforce(
        task[0], task[2], tmp_path / "run", objective=objective, train_steps=steps
    )
    assert first < 0.3 and last > 0.8


def test_ppo_against_a_learned_reward_raises_the_true_score(task, tmp_path):
    (prompts, pairs, start), judge = task, tmp_path / "judge"
    recipe = {"objective": "reward", "max_seq_len": 32, "batch_size": 32, "train_steps": 1200}
    files = {"data": pairs, "init_from": start, "out_dir": judge, "data.val_fraction": 0.1}
    assert mindtrain.fit(QUIET | recipe | files)["val_accuracy"] >= 0.9
    settings = {"objective": "ppo", "reward": [judge, "exact=0"], "train_steps": 200}
    first, last = reinforce(prompts, start, tmp_path / "run", **settings)
    assert last > first + 0.15
