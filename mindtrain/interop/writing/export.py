"""Choosing a format that can hold the model, and writing it whole or not at all."""

import importlib
import tempfile
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.source import ModelSource
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.interop.writing.job import Job
from mindtrain.tokenizer.base import Tokenizer

# Each module has `obstacle(job)`, `write(job, path)`, `check(job, path)` and the `FILE_ENDING` of
# its main file, if that can stand alone.
FORMATS = {"hf": "hugging_face", "gguf": "gguf_file", "minimind": "minimind", "peft": "peft"}


def export(
    source: ModelSource, tokenizer: Tokenizer, form: str, out: Path, precision: str | None
) -> dict[str, Any]:
    job, writer = Job(source, tokenizer, precision, out.stem), _writer(form)
    if obstacle := writer.obstacle(job):
        able = [other for other in FORMATS if not _writer(other).obstacle(job)]
        cure = f"Use --format {' or '.join(able)}." if able else "No format can: keep the run."
        raise ConfigError(f"--format {form} cannot hold this model exactly: {obstacle}. {cure}")
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise CheckpointError(f"{out} already exists. Choose another --out, or remove it.")
    is_file = bool(writer.FILE_ENDING) and out.suffix.lower() == writer.FILE_ENDING
    folder = out.parent if is_file else out
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    nearest = folder if folder.is_dir() else folder.absolute().parent
    with tempfile.TemporaryDirectory(".partial", ".", nearest) as partial:
        path = Path(partial, out.name) if is_file else Path(partial)
        writer.write(job, path)
        checked = writer.check(job, path)
        folder.mkdir(exist_ok=True)
        files = [_move(file, folder, out.stem) for file in sorted(Path(partial).iterdir())]
    return {"format": form, "out": str(out), "files": list(map(str, files)), "checked": checked}


def _writer(form: str) -> Any:
    return importlib.import_module(f"mindtrain.interop.writing.{FORMATS[form]}")


def _move(file: Path, folder: Path, stem: str) -> Path:
    """A file that goes beside the export never replaces another's."""
    target = folder / file.name
    while target.exists():
        target = target.with_name(f"{stem}.{target.name}")
    file.chmod(file.stat().st_mode | folder.stat().st_mode & 0o044)  # safetensors makes it private
    return file.rename(target)
