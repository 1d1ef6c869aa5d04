"""mindtrain report"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.folders import CONFIG, NATIVE_OPTIONS
from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import Output
from mindtrain.config.layers import read_config
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.fields import setting
from mindtrain.paths import suggest_path
from mindtrain.tracking.comparison import History, as_text, compare, table
from mindtrain.tracking.metrics_file import METRICS
from mindtrain.tracking.plots import PICTURE, draw

SETTINGS = ()
_ENDINGS = (".png", ".svg", ".pdf", ".jpg")


@dataclass(frozen=True)
class Options(Output):
    runs: tuple[str, ...] = setting(
        (), "run folders; the others are compared with the first", path=True
    )
    out: str | None = setting(
        None,
        "the picture; default: report.png, in the run's folder or, for several, here",
        path=True,
    )


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    folders = list(map(Path, options.runs))
    if not folders:
        raise ConfigError("Name the runs: mindtrain report RUN_FOLDER...")
    out = Path(options.out or (folders[0] / PICTURE if len(folders) == 1 else PICTURE))
    out = out / PICTURE if out.is_dir() else out
    if out.suffix.lower() not in _ENDINGS:
        raise ConfigError(f"--out must end in one of {', '.join(_ENDINGS)}.")
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, folders))
    runs = list(map(_read, folders, names))
    out.parent.mkdir(parents=True, exist_ok=True)
    draw(runs, out)
    comparison = compare(runs)
    print(f"{as_text(table(comparison))}\n\nWrote {out}")
    return comparison | {"picture": str(out)}


def _read(folder: Path, name: str) -> History:
    if not folder.exists():
        raise CheckpointError(f"{folder} does not exist.{suggest_path(folder)}")
    settings = read_config(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if callbacks := settings.get("callbacks"):
        settings["callbacks"] = [callback.class_path for callback in callbacks]
    with suppress(OSError, ValueError, KeyError):
        in_effect = json.loads((folder / NATIVE_OPTIONS).read_bytes())["in_effect"]
        settings |= {f"in_effect.{name}": value for name, value in in_effect.items()}
    history = History.read(folder, name, settings)
    if not history.records:
        raise CheckpointError(f"{folder} has no records in a {METRICS}. Name a run folder.")
    return history
