"""What this interpreter and machine have. Its own process, as a bad driver can hang torch."""

import json
import os
import platform
import shutil
import sys
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from mindtrain.backends import nvidia

OLDEST_TORCH = (2, 11)
REHEARSING = "To rehearse the check without a card, add --device cpu."
_REQUIRED = (
    *("filelock", "huggingface_hub", "jinja2", "jsonargparse", "matplotlib", "mlflow", "numpy"),
    *("psutil", "pyarrow", "rich", "safetensors", "sentencepiece", "tokenizers", "yaml"),
)
_OPTIONAL = ("transformers", "triton", "torchao", "deepspeed", "fairscale")


@dataclass(frozen=True)
class Survey:
    obstacle: str = ""  # why no stage can run
    cards: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)


def take_survey(device: str) -> Survey:
    host = f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores"
    present = [host, *(_with_version(name) for name in _OPTIONAL if find_spec(name))]
    absent = [f"{name} (required)" for name in _REQUIRED if not find_spec(name)]
    absent += [name for name in _OPTIONAL if not find_spec(name)]
    if not any(map(shutil.which, ("gcc", "clang", "cc"))):
        absent.append("a C compiler")
    try:
        import torch
    except Exception as error:  # a broken install raises all kinds
        return Survey(f"torch cannot be imported: {error}.", [], present, absent)
    present.insert(1, f"torch {torch.__version__}")
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        needed = ".".join(map(str, OLDEST_TORCH))
        return Survey(f"mindtrain needs torch {needed} or newer.", [], present, absent)
    if device == "cpu":
        return Survey("", [], present, absent)
    if unusable := nvidia.find_obstacle():
        return Survey(f"{unusable.message} {REHEARSING}", [], present, absent)
    try:
        torch.ones(1, device="cuda").add(1).item()  # a build can lack this card's kernels
        cards = [_describe_card(index) for index in range(torch.cuda.device_count())]
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        obstacle = f"There is no card that torch {torch.__version__} can use ({cause})."
        return Survey(f"{obstacle} {REHEARSING}", [], present, absent)
    return Survey("", cards, [*present, f"CUDA {torch.version.cuda}"], absent)


def _with_version(name: str) -> str:
    try:
        return f"{name} {version(name)}"
    except PackageNotFoundError:
        return name


def _describe_card(index: int) -> str:
    import torch

    card = torch.cuda.get_device_properties(index)
    return f"{card.name} ({card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor})"


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(asdict(take_survey(sys.argv[1]))), encoding="utf-8")
