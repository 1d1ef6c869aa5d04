"""The settings that a resumed run takes from its checkpoint."""

import os
from contextlib import suppress
from pathlib import Path

from mindtrain.backends.config import MESH_SWITCHES
from mindtrain.backends.launcher import Launch
from mindtrain.checkpoint.folders import CHECKPOINTS, candidates, run_of
from mindtrain.checkpoint.manifest import DamagedCheckpointError, Manifest, refuse_unknown_settings
from mindtrain.config import schema, timed
from mindtrain.config.automatic import LENGTH_KEYS
from mindtrain.config.merging import merge_sources, without, without_other_model
from mindtrain.config.parser import Settings
from mindtrain.config.schema import flatten
from mindtrain.console import say
from mindtrain.objectives.policy_config import parse_reward


def saved_settings(path: Path) -> Settings:
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if is_restart and path.parent.name == CHECKPOINTS and not path.exists():
        path = path.parent  # The run has gone on from that checkpoint, and removed it.
    *newer, oldest = candidates(path)
    for folder in newer:
        with suppress(DamagedCheckpointError):  # The run reports it when it opens it.
            return _settings_of(folder)
    return _settings_of(oldest)


def _settings_of(folder: Path) -> Settings:
    saved = flatten(Manifest.read(folder).settings)
    refuse_unknown_settings(folder, saved, schema.CONFIG_FIELDS)
    saved.setdefault("memory.raise_batch_size", False)  # Older runs never raised it.
    saved.setdefault("data.add_bos", False)  # Nor did they add it.
    if not saved["data.paths"]:
        saved.setdefault("data.sample", "python")  # It was the only one.
    return {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}


def with_resumed(
    saved: Settings, implied: Settings, file: Settings, flags: Settings, ranks: int
) -> Settings:
    given = merge_sources(implied, file, flags)
    saved.pop("backend.device", None)  # This may be another machine.
    if saved.get("backend.name") == "single":  # Under torchrun it then becomes ddp.
        del saved["backend.name"]
    saved = _with_usable_sharding(saved, given, ranks)
    kept = timed.resumed_length(saved, given)
    if paths := given.get("checkpoint.new_paths"):
        if flags.get("data.paths", paths) != paths:
            say("--new-data is used in place of --data.")
        flags = flags | {"data.paths": paths}
        if paths != saved.get("data.paths"):  # These were meant for the old data.
            saved = without(saved, (*LENGTH_KEYS, "data.weights"))
    kept |= _same_models(saved, given)
    return merge_sources(saved, without_other_model(file, flags), flags, kept)


def _same_models(saved: Settings, given: Settings) -> Settings:
    """A run folder still means the checkpoint that it meant at the start, though it has newer."""
    earlier = [saved.get("objective.teacher"), *saved.get("objective.rewards", ())]
    names = [parse_reward(entry)[0] for entry in earlier if entry]
    by_run = {run_of(Path(name)): name for name in names}

    def as_before(entry: str) -> str:
        name = parse_reward(entry)[0]
        return by_run.get(Path(name).resolve(), name) + entry[len(name) :]

    same: Settings = {}
    if teacher := given.get("objective.teacher"):
        same["objective.teacher"] = as_before(teacher)
    if rewards := given.get("objective.rewards"):
        same["objective.rewards"] = tuple(map(as_before, rewards))
    return same


def _with_usable_sharding(saved: Settings, given: Settings, ranks: int) -> Settings:
    """A saved mesh gives way to other devices and backends, and DeepSpeed to a given mesh."""
    keys = [f"backend.{name}" for name in MESH_SWITCHES]
    zero_keys = ("backend.zero_stage", "backend.deepspeed_config")
    if any(given.get(key, 1) > 1 for key in keys) and saved.get("backend.name") != "fsdp":
        offload = ("backend.offload",) if saved.get("backend.offload") == "optimizer" else ()
        saved = without(saved, ("backend.name", *zero_keys, *offload))
    inherited = [key for key in keys if saved.get(key, 1) > 1 and key not in given]
    if not inherited:
        return saved
    context, tensor, expert = ((saved | given).get(key, 1) for key in keys)
    wants_other = (
        given.get("backend.name", "auto") not in ("auto", "fsdp")
        or Launch.detect().by_deepspeed
        or given.get("backend.offload") == "optimizer"
        or any(given.get(key) is not None for key in zero_keys)
    )
    if ranks % (context * tensor) == ranks % expert == 0 and not wants_other:
        return saved | {"backend.name": given.get("backend.name", "fsdp")}  # Both mean FSDP here.
    flags = " ".join(f"--{key.split('.')[1].replace('_', '-')} {saved[key]}" for key in inherited)
    say(f"Going on without the saved {flags}, which changes only the cost.")
    name = "fsdp" if ranks > 1 and not wants_other else "auto"
    return without(saved, inherited) | {"backend.name": name}
