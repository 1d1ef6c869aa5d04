"""Opens the model that the user names."""

import re

from mindtrain.checkpoint import manifest
from mindtrain.checkpoint.reading import Checkpoint, ModelSource
from mindtrain.errors import CheckpointError
from mindtrain.hub import is_hub_name
from mindtrain.interop.reading.hugging_face import CONFIG, download, read_folder
from mindtrain.interop.reading.state_files import read_state_file
from mindtrain.paths import expand_home, suggest_path

_PART_OF_A_FOLDER = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|.*\.json")


def open_source(name: str) -> ModelSource:
    """Takes a run, a checkpoint, a Hugging Face folder or hub name, or another project's file."""
    path = expand_home(name)
    if path.is_file():
        beside_config = _PART_OF_A_FOLDER.fullmatch(path.name) and any(
            (path.parent / file).exists() for file in (CONFIG, manifest.FILE_NAME)
        )
        return open_source(str(path.parent)) if beside_config else read_state_file(path)
    if (path / CONFIG).is_file() and not (path / manifest.FILE_NAME).exists():
        return read_folder(path, str(path.absolute()))
    if not path.exists() and "/" in name and path.parts[0] != "runs" and is_hub_name(name):
        return read_folder(download(name), name)
    if not path.exists() and is_hub_name(name):
        hint = suggest_path(path) or " A model on the hub is named OWNER/NAME."
        raise CheckpointError(f"{path} does not exist.{hint}")
    return Checkpoint.find(path)
