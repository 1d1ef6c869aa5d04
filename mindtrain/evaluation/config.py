"""The names of the multiple-choice tasks."""

from mindtrain.errors import ConfigError, did_you_mean

TASKS = ("ceval", "cmmlu", "mmlu", "arc", "hellaswag", "piqa")


def parse_task(entry: str) -> tuple[str, str]:
    task, _, path = entry.partition("=")
    if task.lower() not in TASKS or not path:
        hint = "" if task in TASKS else did_you_mean(task, TASKS)
        raise ConfigError(
            f"--tasks takes NAME=PATH, such as ceval=exams/ceval, not {entry}."
            f"{hint} The names are {', '.join(TASKS)}."
        )
    return task.lower(), path
