"""The commands that turn a finished run into files: export and report."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindtrain.checkpoint.folders import CONFIG, NATIVE_OPTIONS
from mindtrain.cli.command import Command, WithTemplate
from mindtrain.config.parser import Settings
from mindtrain.config.resolve import read_config
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.fields import setting
from mindtrain.interop.writing.export import FORMATS, export, format_for
from mindtrain.paths import suggest_path
from mindtrain.tracking.comparison import History, as_text, compare, fitted_table
from mindtrain.tracking.metrics_file import METRICS
from mindtrain.tracking.plots import PICTURE, draw

_ENDINGS = (".png", ".svg", ".pdf", ".jpg")


@dataclass(frozen=True)
class Export(WithTemplate):
    summary = "Write a model for transformers, vLLM, llama.cpp, Ollama, MiniMind or PEFT."
    format: Literal[("auto", *FORMATS)] = setting(  # type: ignore[valid-type]
        "auto", "peft: a LoRA run's adapters, which the others merge; default: by --out, else hf"
    )
    out: str = setting("", "a new folder, or a .gguf or .pth file", path=True)
    dtype: Literal["auto", "fp32", "bf16", "fp16", "q8_0", "q4_0"] = setting(
        "auto", "of the weights, where gguf also has 8 and 4 bits; default: fp32, minimind fp16"
    )

    def run(self, settings: Settings) -> dict[str, Any]:
        if not self.out:
            raise ConfigError("Say where to write it: --out PATH.")
        precision = None if self.dtype == "auto" else self.dtype
        out = Path(self.out)
        form = format_for(out) if self.format == "auto" else self.format
        if self.dtype.startswith("q") and form != "gguf":
            raise ConfigError(f"Only GGUF has {self.dtype}. Use --format gguf, or --dtype bf16.")
        source, tokenizer = self.open()
        result = export(source, tokenizer, form, out, precision)
        if source.score_weight() is not None:
            print("The export is a language model: it has no reward or value head.")
        print("Wrote", ", ".join(result["files"]))
        if result["checked"]:
            print(f"Checked on a sample: {result['checked']}.")
        else:
            checker = FORMATS[form].checker
            print(
                f"Not checked: {checker} is not installed. With it, an export also tests its files."
            )
        return result


@dataclass(frozen=True)
class Report(Command):
    summary = "Plot a run, or compare several."
    runs: tuple[str, ...] = setting(
        (), "run folders; the others are compared with the first", path=True
    )
    out: str | None = setting(
        None,
        "the picture; default: report.png, in the run's folder or, for several, here",
        path=True,
    )

    def run(self, settings: Settings) -> dict[str, Any]:
        folders = list(map(Path, self.runs))
        if not folders:
            raise ConfigError("Name the runs: mindtrain report RUN_FOLDER...")
        out = Path(self.out or (folders[0] / PICTURE if len(folders) == 1 else PICTURE))
        out = out / PICTURE if out.is_dir() else out
        if out.suffix.lower() not in _ENDINGS:
            raise ConfigError(f"--out must end in one of {', '.join(_ENDINGS)}.")
        names = [folder.resolve().name for folder in folders]
        names = names if len(set(names)) == len(names) else list(map(str, folders))
        runs = list(map(_read, folders, names))
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            draw(runs, out)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {out}: {error.strerror}. Make room, or choose another --out."
            ) from None
        comparison = compare(runs)
        print(f"{as_text(fitted_table(comparison))}\n\nWrote {out}")
        return comparison | {"picture": str(out)}


def _read(folder: Path, name: str) -> History:
    if not folder.exists():
        raise CheckpointError(f"{folder} does not exist.{suggest_path(folder)}")
    settings = read_config(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if callbacks := settings.get("callbacks"):
        settings["callbacks"] = [callback.class_path for callback in callbacks if callback]
    with suppress(OSError, ValueError, KeyError):
        in_effect = json.loads((folder / NATIVE_OPTIONS).read_bytes())["in_effect"]
        settings |= {f"in_effect.{name}": value for name, value in in_effect.items()}
    history = History.read(folder, name, settings)
    if not history.records:
        raise CheckpointError(f"{folder} has no records in a {METRICS}. Name a run folder.")
    return history
