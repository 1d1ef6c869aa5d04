"""Prints v1/flags.jsonl: what the flags, keys and configs of commit f9fda7d resolved to.

Run it in tests/formats/v1, with PYTHONPATH set to a checkout of that commit.
"""

import dataclasses
import importlib
import itertools
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from mindtrain.cli.flags import Flags
from mindtrain.settings.files import shipped_configs
from mindtrain.settings.names import FIELDS, SHORT_NAMES
from mindtrain.settings.values import is_switch
from mindtrain.training.config import flatten

from mindtrain.cli.main import COMMANDS
from mindtrain.errors import MindtrainError

VALUES = {
    "preset": "tiny",
    "device": "cpu",
    "run_name": "trial",
    "budget": "24GiB",
    "time_limit": "90m",
    "tasks": "piqa=/piqa.jsonl",
    "encoding": "gbk",
    "lora_targets": "q",
    "deepspeed_config": '{"steps_per_print": 5}',
    "resume": "pretrain",
    "init_from": "pretrain",
    "config": "quickstart",
}
# Some settings are refused without one of these.
COMPANIONS = [
    {},
    {"backend.grad_checkpointing": "segments"},
    {"backend.grad_checkpointing": "block"},
    {"backend.compile": "true"},
    {"objective.name": "distill", "objective.teacher": "/teacher"},
    {"model.lora_rank": "2"},
    {"model.rope_original_length": "64"},
    {"model.rope_scaling": "2"},
    {"data.paths": "/corpus"},
]


def parse(command, words):
    module = importlib.import_module(f"mindtrain.cli.{command}")
    return Flags(command, "", module.Options, module.SETTINGS).parse(words)


def resolved(words):
    sections = dataclasses.asdict(parse("fit", words).config())
    return flatten({name: part for name, part in sections.items() if isinstance(part, dict)})


def changes(words):
    defaults = resolved([])
    return {key: value for key, value in resolved(words).items() if value != defaults[key]}


def values(field):
    """Every choice of a field that has choices, and otherwise candidates in order."""
    if get_origin(field.type) is Literal:
        return list(map(str, get_args(field.type)))
    if field.name in VALUES:
        return [VALUES[field.name]]
    if "str" in str(field.type):
        return ["/text"]
    return [str(not field.default)] if "bool" in str(field.type) else ["16", "2", "1e-1", "64"]


def first_accepted(name, candidates):
    for others, value in itertools.product(COMPANIONS, candidates):
        words = [f"--{key}={text}" for key, text in others.items()]
        try:
            return others, value, changes([*words, f"--{name}", *filter(None, [value])])
        except MindtrainError:
            continue
    raise SystemExit(f"No value is accepted for {name}.")


def setting_records(key, field):
    tries = [[v] for v in values(field)] if get_origin(field.type) is Literal else [values(field)]
    for candidates in tries + ([[None], ["0"]] if is_switch(field) else []):
        by_result = {}
        for name in (key, *SHORT_NAMES.get(key, ())):
            by_result.setdefault(json.dumps(first_accepted(name, candidates)), []).append(name)
        for result, names in by_result.items():
            others, value, changed = json.loads(result)
            yield {"names": names, "value": value, "with": others, "changes": changed}


def command_record(command):
    module, options = importlib.import_module(f"mindtrain.cli.{command}"), {}
    for field in dataclasses.fields(module.Options):
        for value in reversed(values(field)):
            words = [value] if field.name == "runs" else [f"--{field.name}", value]
            try:
                options[field.name] = [value, getattr(parse(command, words).options, field.name)]
            except MindtrainError:
                continue
    defaults = dataclasses.asdict(parse(command, []).options)
    return {"command": command, "keys": module.SETTINGS, "options": options, "unset": defaults}


def records():
    yield {"defaults": resolved([])}
    for key, field in FIELDS.items():
        yield from setting_records(key, field)
    yield from map(command_record, COMMANDS)
    for name, path in shipped_configs().items():
        text = re.sub(r"(?m)^#.*\n| +#.*", "", path.read_text())
        flags = ["--teacher=/teacher"] if "distill" in name else []
        changed = changes(["--config", name, *flags])
        yield {"config": name, "text": text, "flags": flags, "changes": changed}


if __name__ == "__main__":
    for record in records():
        print(json.dumps(record).replace(str(Path.cwd()), "$PWD"))
