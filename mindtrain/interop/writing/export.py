"""The export formats. An export is written whole or not at all."""

import importlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mindtrain.errors import CheckpointError, ConfigError, why_disk_is_full

if TYPE_CHECKING:  # The command line reads FORMATS for its help, which must not import torch.
    from mindtrain.checkpoint.reading import ModelSource
    from mindtrain.tokenizer.base import Tokenizer


class Format(NamedTuple):
    module: (
        str  # This module has `why_unsupported(job)`, `write(job, path)` and `check(job, path)`.
    )
    checker: str  # `check` returns None when this program is not installed.
    file_ending: str | None = None  # It is set where the main file can stand alone.


FORMATS = {
    "hf": Format("hugging_face", "transformers"),
    "gguf": Format("gguf_file", "llama.cpp", ".gguf"),
    "minimind": Format("minimind", "mindtrain", ".pth"),
    "peft": Format("peft", "peft"),
}


def format_for(out: Path) -> str:
    return next((name for name, f in FORMATS.items() if f.file_ending == out.suffix.lower()), "hf")


def export(
    source: "ModelSource", tokenizer: "Tokenizer", form: str, out: Path, precision: str | None
) -> dict[str, Any]:
    from mindtrain.interop.writing.job import ExportJob

    job, writer = ExportJob(source, tokenizer, precision, out.stem), _writer(form)
    if reason := writer.why_unsupported(job):
        able = [other for other in FORMATS if not _writer(other).why_unsupported(job)]
        cure = f"Use --format {' or '.join(able)}." if able else "No format can: keep the run."
        raise ConfigError(f"--format {form} cannot hold this model exactly: {reason}. {cure}")
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise CheckpointError(f"{out} already exists. Choose another --out, or remove it.")
    is_file = out.suffix.lower() == FORMATS[form].file_ending
    folder = out.parent if is_file else out
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        nearest = folder if folder.is_dir() else folder.absolute().parent
        with tempfile.TemporaryDirectory(".partial", ".", nearest) as partial:
            path = Path(partial, out.name) if is_file else Path(partial)
            writer.write(job, path)
            checked = writer.check(job, path)
            folder.mkdir(exist_ok=True)
            files = [_move(file, folder, out.stem) for file in sorted(Path(partial).iterdir())]
    except Exception as error:
        if not (reason := why_disk_is_full(error)):
            raise
        raise CheckpointError(
            f"Cannot write {out}: {reason}. Make room, or choose another --out."
        ) from None
    return {"format": form, "out": str(out), "files": list(map(str, files)), "checked": checked}


def _writer(form: str) -> Any:
    return importlib.import_module(f"mindtrain.interop.writing.{FORMATS[form].module}")


def _move(file: Path, folder: Path, stem: str) -> Path:
    """A file that goes beside the export never replaces an existing one."""
    target = folder / file.name
    while target.exists():
        target = target.with_name(f"{stem}.{target.name}")
    # safetensors makes its files private, so they get the folder's read permissions.
    file.chmod(file.stat().st_mode | folder.stat().st_mode & 0o044)
    return file.rename(target)
