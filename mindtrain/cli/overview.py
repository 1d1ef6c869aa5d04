"""The short help of the commands that take all of `fit`'s flags. --help-all has the rest."""

import textwrap

from mindtrain.config.files import shipped_configs
from mindtrain.model.presets import IMPORTED, PRESETS

_EXAMPLES = {
    "fit": {
        "The best model that your text and your hours allow": (
            "--data corpus.jsonl --train-for 8h --out-dir runs/first"
        ),
        "Teach it to chat": ("--config rtx3090-sft.yaml --init-from runs/first --data chats.jsonl"),
        "Go on after a stop": "--resume runs/first",
    },
    "plan": {
        "Will it fit, and how long will it take?": (
            "--model llama-1b --amp --card 3090 --train-steps 10000"
        ),
        "Find settings that fit two H100s": (
            "--model llama-8b --amp --card H100 --world-size 2 --memory-budget auto"
        ),
    },
    "verify": {"Does this train as plain fp32 does?": "--config quickstart.yaml --grad-accum 2"},
}
_COMMON = {
    "--data FILE...": "files, folders, globs or URLs; default: a built-in sample",
    "--out-dir FOLDER": "the run folder; default: a new runs/NAME",
    "--config NAME": "a YAML file, or one of those below; flags win over it",
    "--train-for TIME": "such as 10m or 8h; it chooses the size, batch, rates and length",
    "--model NAME": "one of the presets below; default: minimind2-small",
    "--init-from MODEL": "fine-tune a run, or a Hugging Face folder or hub name",
    "--objective NAME": "pretrain, sft, dpo, orpo, simpo, kto, distill, reward, grpo or ppo",
    "--lora-rank N": "train only adapters, such as 16",
    "--epochs N": "passes over the data; or give --train-steps",
    "--batch-size N": "rows at a time, of --max-seq-len tokens; see also --grad-accum",
    "--lr X": "the peak learning rate; default: by the model and the objective",
    "--amp": "compute in bf16",
    "--memory-budget SIZE": "choose settings that fit, such as 24GiB or auto",
    "--resume [RUN]": "go on from the newest checkpoint",
    "--json": "print the result as one JSON object",
}
_OWN = {
    "plan": {
        "--card NAME": "3060, 3090, 4090, A100 or H100; default: this machine",
        "--world-size N": "the number of devices",
    },
    "verify": {"--verify-steps N": "optimizer steps to compare; default: 5"},
}


def short_help(name: str, summary: str) -> str | None:
    if name not in _EXAMPLES:
        return None
    examples = (
        f"  # {what}\n  mindtrain {name} {flags}" for what, flags in _EXAMPLES[name].items()
    )
    flags = (f"  {flag:<22}{text}" for flag, text in (_OWN.get(name, {}) | _COMMON).items())
    presets = ", ".join(preset for preset in PRESETS if preset != IMPORTED)
    configs = ", ".join(config.removesuffix(".yaml") for config in shipped_configs())
    sections = (
        f"usage: mindtrain {name} [flags]",
        summary,
        "\n".join(("examples:", *examples)),
        "\n".join(("the usual flags:", *flags)),
        f"presets:\n{_wrapped(f'{presets}, or --depth N for the tuned family')}",
        f"configs:\n{_wrapped(configs)}",
        f"For every flag, also for backends, optimizers and the model: mindtrain {name} --help-all",
    )
    return "\n\n".join(sections)


def _wrapped(text: str) -> str:
    return textwrap.fill(
        text, 96, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
