"""`rtx3090-3b.yaml`."""

from benchmarks.gpu_check.lean import cases_of


def cases(device: str) -> dict:
    return cases_of("rtx3090-3b.yaml", device, step_in_backward={"step_in_backward": True})
