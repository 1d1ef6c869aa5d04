"""mindtrain export"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromCheckpoint
from mindtrain.errors import ConfigError
from mindtrain.fields import setting

SETTINGS = ()
_BY_ENDING = {".gguf": "gguf", ".pth": "minimind"}
_CHECKERS = {"hf": "transformers", "gguf": "llama.cpp", "peft": "peft"}


@dataclass(frozen=True)
class Options(FromCheckpoint):
    format: Literal["auto", "hf", "gguf", "minimind", "peft"] = setting(
        "auto", "peft: a LoRA run's adapters, which the others merge; default: by --out, else hf"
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
    out = Path(options.out)
    form = _BY_ENDING.get(out.suffix.lower(), "hf") if options.format == "auto" else options.format
    result = export(source, tokenizer, form, out, precision)
    print("Wrote", ", ".join(result["files"]))
    if result["checked"]:
        print(f"Checked on a sample: {result['checked']}.")
    else:
        print(f"Not checked: {_CHECKERS[form]} is not installed.")
    return result
