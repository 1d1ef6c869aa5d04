"""Two real ranks, and models so small beside their activations that every buffer shows."""

import json
import platform
import shutil

import pytest
import torch

from benchmarks.live_tensors import counting_environment
from tests.launching import torchrun

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.libc_ver()[0] != "glibc" or not shutil.which("cc") or torch.cuda.is_available(),
        reason="a CPU's tensors are counted by a library that is compiled for glibc",
    ),
]
BACKENDS = {"fsdp": {"name": "fsdp"}} | {f"zero{n}": {"zero_stage": n} for n in (1, 2, 3)}
WORK = [("deep", 2, "bf16"), ("deep", 1, "fp32"), ("untied", 2, "fp32"), ("moe", 1, "bf16")]
CASES = {
    f"{name}-{model}-{precision}": (model, accumulation, settings | {"precision": precision})
    for name, settings in BACKENDS.items()
    for model, accumulation, precision in WORK
} | {
    f"zero{stage}-offload": ("deep", 2, {"zero_stage": stage, "offload": what, "precision": "bf16"})
    for stage, what in [(2, "optimizer"), (3, "all")]
}


@pytest.fixture(scope="module")
def results():
    with counting_environment() as env:
        job = torchrun(2, "tests.planning.sharded_ranks", json.dumps([*CASES.values()]), env=env)
        return dict(zip(CASES, json.loads(job.finish(600)[0].splitlines()[-1]), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_within_5_percent_of_the_fuller_rank(results, case):
    assert results[case]["planned"] == pytest.approx(results[case]["measured"], rel=0.05)


def test_a_rank_reads_only_its_share_of_the_weights(results):
    shares = {case: result["share_read"] for case, result in results.items()}
    assert shares == pytest.approx(dict.fromkeys(CASES, 0.5), abs=0.01)


def test_the_bytes_that_a_step_all_reduces_for_each_parameter(results):
    """With two micro-steps: stage 1 sends fp32 once, and stage 2 sends 16 bits twice."""
    sent = [results[f"zero{stage}-deep-bf16"]["all_reduced"] for stage in (1, 2)]
    assert sent == pytest.approx([4, 2 + 2], rel=0.01)
