"""The learning rate of a run that names none. docs/benchmarks.md has the experiments."""

_TIMES_WIDTH = {"adamw": 0.4, "adamw8bit": 0.4, "muon": 1.3}
_HIGHEST = 1e-2
# Customary values, not tuned here: of all weights, and of LoRA's adapters.
_FINE_TUNING, _DPO = (1e-4, 1e-3), (5e-6, 5e-5)


def default_lr(optimizer: str, width: int, objective: str, pretrained: bool, lora: bool) -> float:
    if pretrained or lora:
        return (_DPO if objective == "dpo" else _FINE_TUNING)[lora]
    return float(f"{min(_HIGHEST, _TIMES_WIDTH[optimizer] / width):.2g}")
