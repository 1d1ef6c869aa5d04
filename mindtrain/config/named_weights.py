"""MiniMind names weights by their stage and width, and not by a path."""

import re
from pathlib import Path

from mindtrain.checkpoint.folders import saved_steps
from mindtrain.console import say
from mindtrain.errors import ConfigError

RUNS = "runs"


def weights_name(name: str, width: int | None, is_moe: bool | None) -> str:
    return name + (f"_{width}" if width else "") + ("_moe" if is_moe else "")


def find_weights(name: str, folder: str | None, width: int | None, is_moe: bool | None) -> Path:
    """Finds MiniMind's NAME_WIDTH[_moe].pth, or the run that --save_weight NAME made."""
    # Their training scripts run in trainer/, and the others in the folder above it.
    folders = list(dict.fromkeys(filter(None, (folder, RUNS, "out", "../out"))))
    folders += [f"{parent}/lora" for parent in folders if Path(parent, "lora").is_dir()]
    ending = "_moe" if is_moe else "(_moe)?" if is_moe is None else ""
    pattern = re.compile(rf"{re.escape(name)}(_{width or '[0-9]+'})?{ending}(\.pth)?")
    present = []
    for parent in map(Path, folders):
        weights = [p for p in sorted(parent.glob("*")) if p.suffix == ".pth" or saved_steps(p)]
        present += weights
        found = [path for path in weights if pattern.fullmatch(path.name)]
        widths = {re.sub(r"\D", "", path.name.removeprefix(name)) for path in found}
        if len(widths) > 1 and not width:
            raise ConfigError(
                f"{name} can mean {' or '.join(map(str, found))}. Add its --hidden_size."
            )
        if found:
            # A run sorts before the file that was exported from it, and dense before MoE.
            best = next((path for path in found if f"_{width}" in path.name), found[0])
            say(f"The weights named {name} are {best}.")
            return best
    if Path(name).is_file() or saved_steps(Path(name)):
        return Path(name)
    stem = weights_name(name, width, is_moe)
    there = f" There are: {', '.join(map(str, present[:8]))}." if present else ""
    raise ConfigError(
        f"There is no run or .pth file named {stem} in {', '.join(folders)}.{there} "
        "Name their folder with --save_dir."
    )


def tokenizer_for(weights: Path) -> str | None:
    """In MiniMind's checkout, the tokenizer is in model/, beside out/."""
    folders = (weights.resolve().parent, weights.resolve().parent.parent / "model")
    found = (str(folder) for folder in folders if (folder / "tokenizer.json").is_file())
    return next(found, None) if weights.is_file() else None


def checkout_tokenizer() -> str | None:
    """Finds MiniMind's tokenizer, if the command was typed in its checkout."""
    folders = (Path("../model"), Path("model"))
    found = (f for f in folders if (f / "tokenizer.json").is_file() and any(f.glob("model_*.py")))
    return next((str(folder.resolve()) for folder in found), None)
