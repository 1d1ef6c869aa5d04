"""How much data a plan is for. A plan must be quick, so it tokenizes only small files."""

from dataclasses import dataclass

from mindtrain.console import quietly
from mindtrain.data.formats.decoding import format_ending
from mindtrain.data.sources.files import find_sources
from mindtrain.errors import MindtrainError
from mindtrain.training.assembly.inputs import Inputs

_MOST_BYTES = 4 * 2**20
_BYTES_PER_TOKEN = 4  # This is usual for English and for Chinese, with a tokenizer made for them.
_PLAIN_ENDINGS = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")


@dataclass(frozen=True)
class DataSize:
    is_counted: bool = False  # `inputs.data` then has it.
    tokens: int = 0  # an estimate, if it is not
    why_unknown: str = ""


def measure_data(inputs: Inputs) -> DataSize:
    config = inputs.config.data
    if not config.paths:
        return DataSize()
    if any("://" in path for path in (*config.paths, *config.val_paths)):
        return DataSize(why_unknown="a plan downloads nothing")
    try:
        dtype = bool(config.token_dtype)
        files = find_sources((*config.paths, *config.val_paths), None, token_files=dtype).files
        if "data" in vars(inputs) or sum(file.stat().st_size for file in files) <= _MOST_BYTES:
            with quietly():
                return DataSize(is_counted=len(inputs.data.train) > 0)
        files = find_sources(config.paths, None, token_files=dtype).files
    except MindtrainError as error:
        return DataSize(why_unknown=str(error).rstrip("."))
    is_plain = all(file.suffix.lower() == format_ending(file) in _PLAIN_ENDINGS for file in files)
    if not is_plain or inputs.kind == "prompts" or not config.packing:
        return DataSize(
            why_unknown="its size does not show its rows. `mindtrain prepare` counts them"
        )
    return DataSize(tokens=sum(file.stat().st_size for file in files) // _BYTES_PER_TOKEN)
