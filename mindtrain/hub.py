"""Models and tokenizers from the Hugging Face hub."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindtrain.errors import MindtrainError
from mindtrain.paths import suggest_path

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SECONDS_BEFORE_A_BAR = 2


def is_hub_name(source: str) -> bool:
    if not _HUB_NAME.fullmatch(source) or source.lower().endswith((".json", ".model")):
        return False
    return "/" not in source or not Path(source).parent.is_dir()


def download_snapshot(name: str, patterns: Sequence[str], error_type: type[MindtrainError]) -> Path:
    """Returns the folder of a repository, with those of its files that match `patterns`.

    The library sends the token, retries, and uses its cache offline or when the hub refuses.
    """
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*patterns], tqdm_class=_late_bar()))
    except Exception as error:  # Each version lets the errors of another HTTP library through.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    cure = " Check the name, the connection, HF_TOKEN and HF_HUB_OFFLINE, or give a local copy."
    raise error_type(
        f"{name} is no local file or folder, and the Hugging Face hub did not supply it: "
        f"{reason}.{suggest_path(Path(name)) or cure}"
    )


def _late_bar() -> Any:
    """The library draws its bars for cached files too. These appear only if the work lasts."""
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._due = time.monotonic() + _SECONDS_BEFORE_A_BAR
            super().__init__(*arguments, **options | {"delay": _SECONDS_BEFORE_A_BAR})

        def display(self, *arguments: Any, **options: Any) -> Any:
            has_bytes = self.unit == "B" and self.n
            is_shown = has_bytes and time.monotonic() >= self._due
            return super().display(*arguments, **options) if is_shown else False

    return LateBar
