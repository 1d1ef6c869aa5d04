"""Rewards and tools are code, which a checkpoint alone must never make mindtrain run.

So this machine's cache notes each file that its user has named. A resume runs only those.
"""

from contextlib import suppress
from pathlib import Path

from mindtrain.config.parser import Settings
from mindtrain.data.storage.cache import cache_root, hash_of
from mindtrain.errors import ConfigError
from mindtrain.objectives.policy_config import VERIFIERS, parse_reward
from mindtrain.user_code import split_name

CODE_KEYS = {"objective.rewards": "--reward", "objective.tools": "--tools"}


def with_absolute_file(entry: str) -> str:
    name = parse_reward(entry)[0]
    file = parts[0] if (parts := split_name(name)) else name
    is_local = bool(parts) or (name not in VERIFIERS and Path(name).exists())
    return str(Path(file).absolute()) + entry[len(file) :] if is_local else entry


def check_named_code(settings: Settings, given: Settings) -> None:
    """`given` are those of the settings that the user has named this time."""
    for key, flag in CODE_KEYS.items():
        for entry in settings.get(key, ()):
            if not (parts := split_name(parse_reward(entry)[0])):
                continue
            note = cache_root(None) / "named-code" / hash_of(parts[0])  # A run names its own cache.
            if key in given:
                with suppress(OSError):
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.touch()
            elif not note.exists():
                raise ConfigError(
                    f"This run needs the code in {parts[0]}, and a run's files alone never make "
                    f"mindtrain import code. If you trust it, add {flag} {' '.join(settings[key])}"
                )
