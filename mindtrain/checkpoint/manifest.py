"""What a checkpoint says about itself. Its presence marks the folder as a checkpoint."""

import dataclasses
import hashlib
import json
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindtrain.errors import CheckpointError

FILE_NAME = "manifest.json"
FORMAT = "mindtrain-checkpoint"
VERSION = 1


class DamagedCheckpointError(CheckpointError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.summary = f"{path} is damaged: {cause}."

    def __str__(self) -> str:
        return f"{self.summary} Use another checkpoint, or copy it again."


@dataclass(frozen=True)
class Position:
    """How far a run has come. With the seed, it fixes the data order and dropout from here on."""

    step: int = 0
    cursor: int = 0  # rows consumed
    tokens: int = 0  # targets trained on
    skipped_steps: int = 0


@dataclass(frozen=True)
class Manifest:
    position: Position
    settings: dict[str, dict[str, Any]]  # the resolved config, by section
    tokenizer_sha256: str
    data_fingerprint: str
    devices: int  # only to tell the user of a change
    files: dict[str, str] = field(default_factory=dict)  # name → SHA-256
    # The names of the user's own model, objective and optimizer. They are never imported.
    components: dict[str, str] = field(default_factory=dict)
    init_args: dict[str, dict[str, Any]] = field(default_factory=dict)  # only to be compared

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        content["sha256"] = _content_hash(content)
        (folder / FILE_NAME).write_text(json.dumps(content, indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise CheckpointError(f"{folder} is not a mindtrain checkpoint.")
            if content["version"] > VERSION:
                raise CheckpointError(
                    f"{folder} has format version {content['version']}, and this mindtrain reads "
                    f"up to {VERSION}. Upgrade mindtrain."
                )
            if content.pop("sha256") != _content_hash(content):
                raise DamagedCheckpointError(path, "it has changed since it was written")
            values = {f.name: content[f.name] for f in dataclasses.fields(cls) if f.name in content}
            values["position"] = Position(**content["position"])
            return cls(**values)
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            cause = "it is missing" if isinstance(error, OSError) else "it cannot be parsed"
            raise DamagedCheckpointError(path, cause) from error


def refuse_unknown_settings(path: Path, given: Iterable[str], known: Container[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise CheckpointError(
            f"{path} has the setting {unknown[0]}, which is newer. Upgrade mindtrain."
        )


def _content_hash(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
