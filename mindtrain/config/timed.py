"""What `--train-for` means for the settings, before anything has been timed or counted."""

from mindtrain.checkpoint.config import duration_seconds
from mindtrain.config.parser import Settings
from mindtrain.config.schema import Config
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.model import family
from mindtrain.model.config import ModelConfig

_WORTH_COMPILING, _WORTH_COMPILING_ON_A_CARD = 20 * 60, 5 * 60  # seconds


def implied_settings(given: Settings) -> Settings:
    """Whoever names a time wants the fast switches. A size that they give names the depth."""
    if not (seconds := duration_seconds(given.get("train.train_for") or "")):
        return {}
    implied: Settings = {} if "backend.amp" in given else {"backend.precision": "bf16"}
    if seconds >= _WORTH_COMPILING:
        implied["memory.budget"] = "auto"
        if _may_compile(given.get("backend.zero_stage"), given.get("backend.offload_activations")):
            implied["backend.compile"] = True
    layers, width = given.get("model.num_layers"), given.get("model.hidden_size")
    if (layers or width) and not given.get("checkpoint.init_from"):
        nearest = min(family.DEPTHS[1:], key=lambda d: abs(family.width_at(d) - (width or 0)))
        depth = nearest if width else min(layers or 1, family.DEPTHS[-1])
        implied["model.preset"] = family.preset_name(depth)
    return {key: value for key, value in implied.items() if key not in given}


def on_a_card(config: Config) -> Config:
    """Adds what a shorter time implies on a GPU, whose small micro-batches would leave it idle."""
    seconds, used = config.train.train_for_seconds, []
    if not seconds:
        return config
    may_compile = _may_compile(config.backend.zero_stage, config.backend.offload_activations)
    if (
        seconds >= _WORTH_COMPILING_ON_A_CARD
        and may_compile
        and "backend.compile" not in config.given
    ):
        config = config.fixing("backend", compile=True)
        used.append("--compile")
    sets_micro_batch = config.given & {"memory.budget", "train.batch_size", "train.grad_accum"}
    if not (sets_micro_batch or "memory.budget" in config.turned_off):
        config = config.fixing("memory", budget="auto").changed("train", batch_size=None)
        used.append("--memory-budget auto")
    if used:
        say(f"On a GPU, --train-for also implies {' and '.join(used)}.")
    return config


def _may_compile(zero_stage: int | None, offloads_activations: bool | None) -> bool:
    return not (zero_stage == 3 and offloads_activations)


def resumed_length(saved: Settings, given: Settings) -> Settings:
    """A resumed run keeps the length that was chosen. Another time scales it."""
    seconds = duration_seconds(given.get("train.train_for") or "")
    if not seconds or given.get("train.steps") or given.get("train.epochs"):
        return {}
    before = duration_seconds(saved.get("train.train_for") or "")
    if seconds == before:
        names = ("steps", "epochs", "earlier_lengths", "rationale")
        return {key: saved[key] for name in names if (key := f"train.{name}") in saved}
    if given.get("checkpoint.new_paths"):
        raise ConfigError(
            "--train-for cannot choose a length for --new-data. Leave it out for one pass over "
            "that data, or give --train-steps or --epochs."
        )
    if not (before and saved.get("train.steps")):
        raise ConfigError(
            "--train-for has not chosen this run's length, so it cannot change it. To make the "
            "run longer, give --train-steps or --epochs."
        )
    return {"train.steps": max(1, round(saved["train.steps"] * seconds / before))}


def run_name(preset: str | None, train_for: str | None) -> str:
    """A run's folder is named before its depth is chosen."""
    timed = train_for and "train-for-" + train_for.replace(":", "-").replace(" ", "")
    return preset or timed or ModelConfig.preset


def run_name_of(config: Config) -> str:
    return run_name(None if config.has_open_depth else config.model.preset, config.train.train_for)
