"""The exams that can be sat."""

from mindtrain.errors import ConfigError, did_you_mean

TASKS = ("ceval", "cmmlu", "mmlu", "arc", "hellaswag", "piqa")


def parse_task(entry: str) -> tuple[str, str]:
    task, _, path = entry.partition("=")
    if task.lower() not in TASKS or not path:
        raise ConfigError(
            f"--tasks takes NAME=PATH, such as ceval=exams/ceval, not {entry}."
            f"{did_you_mean(task, TASKS) * (task not in TASKS)} The names are {', '.join(TASKS)}."
        )
    return task.lower(), path
