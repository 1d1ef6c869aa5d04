"""`rtx3090-qlora.yaml`."""

from benchmarks.gpu_check.lean import cases_of


def cases(device: str) -> dict:
    return cases_of("rtx3090-qlora.yaml", device, long_row={"max_seq_len": 65536, "grad_accum": 1})
