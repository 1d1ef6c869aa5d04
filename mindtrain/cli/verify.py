"""mindtrain verify"""

from dataclasses import dataclass
from typing import Any

from mindtrain.api import verify
from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromConfig
from mindtrain.fields import setting

SETTINGS = ("",)
_MEASURES = {
    "loss": "loss",
    "grad_norm": "gradient norm, relative",
    "weights": "weights, relative to their update",
}


@dataclass(frozen=True)
class Options(FromConfig):
    verify_steps: int = setting(5, "optimizer steps to compare", at_least=1)


def run(arguments: Arguments) -> dict[str, Any]:
    result = verify(arguments.config(), steps=arguments.options.verify_steps)
    print(f"{'largest difference in':<36}{'found':<10}limit")
    for name, label in _MEASURES.items():
        print(f"{label:<36}{result[f'{name}_difference']:<10.1e}{result['limits'][name]:.1e}")
    if result["ok"]:
        print("OK: these settings train as a plain single device does.")
    else:
        print(
            "FAILED: these settings change the training. To find the cause, turn off --compile, "
            "--precision, --grad-checkpointing and --backend, one at a time."
        )
    return result
