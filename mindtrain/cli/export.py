"""mindtrain export"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromCheckpoint
from mindtrain.errors import ConfigError
from mindtrain.fields import setting
from mindtrain.interop.writing.export import FORMATS, export, format_for

SETTINGS = ()


@dataclass(frozen=True)
class Options(FromCheckpoint):
    format: Literal[("auto", *FORMATS)] = setting(  # type: ignore[valid-type]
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
    precision = None if options.dtype == "auto" else options.dtype
    out = Path(options.out)
    form = format_for(out) if options.format == "auto" else options.format
    result = export(source, tokenizer, form, out, precision)
    print("Wrote", ", ".join(result["files"]))
    if result["checked"]:
        print(f"Checked on a sample: {result['checked']}.")
    else:
        print(f"Not checked: {FORMATS[form].checker} is not installed.")
    return result
