"""mindtrain export"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromCheckpoint
from mindtrain.errors import ConfigError
from mindtrain.fields import setting

SETTINGS = ()
_CHECKERS = {"hf": "transformers", "gguf": "llama.cpp", "peft": "peft"}


@dataclass(frozen=True)
class Options(FromCheckpoint):
    format: Literal["hf", "gguf", "minimind", "peft"] = setting(
        "hf", "peft: a LoRA run's adapters; the others merge them"
    )
    out: str = setting("", "a new folder, or a .gguf or .pth file", path=True)
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "of the stored weights; default: fp32, or fp16 for minimind"
    )


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    if not options.out:
        raise ConfigError("Say where to write it: --out PATH.")
    source, tokenizer = options.open()
    from mindtrain.interop.writing.export import export

    precision = None if options.dtype == "auto" else options.dtype
    result = export(source, tokenizer, options.format, Path(options.out), precision)
    print("Wrote", ", ".join(result["files"]))
    if result["checked"]:
        print(f"Checked on a sample: {result['checked']}.")
    else:
        print(f"Not checked: {_CHECKERS[options.format]} is not installed.")
    return result
