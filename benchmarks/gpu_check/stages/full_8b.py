"""`rtx3090-8b.yaml`."""

from benchmarks.gpu_check.lean import cases_of


def cases(device: str) -> dict:
    return cases_of("rtx3090-8b.yaml", device, weights_offloaded={"offload": "all"})
