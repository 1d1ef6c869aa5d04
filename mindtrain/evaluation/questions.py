"""Each exam's records as prompts and choices, worded as lm-evaluation-harness words them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from mindtrain.data.formats.document import RecordError
from mindtrain.evaluation.subjects import CEVAL_SUBJECTS, CMMLU_SUBJECTS

LETTERS = ("A", "B", "C", "D")
_QUESTION_KEYS = ("question", "query", "goal", "ctx", "ctx_a", "ctx_b")
Fields = dict[str, Any]  # The keys are in lower case.


class Question(NamedTuple):
    prompt: str
    choices: tuple[str, ...]
    answer: int
    subject: str = ""


def introduction(task: str, subject: str) -> str:
    if task == "ceval":
        name = CEVAL_SUBJECTS.get(subject, subject)
        return f"以下是中国关于{name}的单项选择题，请选出其中的正确答案。\n\n"
    if task == "cmmlu":
        name = CMMLU_SUBJECTS.get(subject, subject)
        return f"以下是关于{name}的单项选择题，请直接给出正确答案的选项。\n\n"
    if task == "mmlu":
        name = subject.replace("_", " ")
        return f"The following are multiple choice questions (with answers) about {name}.\n\n"
    return ""


def is_empty(fields: Fields) -> bool:
    """Whether the record has a place for its question, and nothing in it."""
    texts = [fields[key] for key in _QUESTION_KEYS if key in fields]
    texts = [text.get("stem") if isinstance(text, dict) else text for text in texts]
    return bool(texts) and all(text is None or not str(text).strip() for text in texts)


def _lettered(fields: Fields, cue: str) -> Question:
    options = fields.get("choices") or [fields[letter.lower()] for letter in LETTERS]
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=True)]
    prompt = "\n".join((fields["question"].strip(), *lines, cue))
    return Question(prompt, LETTERS, _index(fields.get("answer"), LETTERS))


def _arc(fields: Fields) -> Question:
    if "query" in fields:  # This is MosaicML's layout.
        choices = tuple(fields["choices"])
        return Question(f"{fields['query']}\nAnswer:", choices, _index(fields.get("gold")))
    if isinstance(question := fields["question"], dict):  # This is AI2's own layout.
        options = question["choices"]
        question, labels = question["stem"], [option["label"] for option in options]
        choices = tuple(option["text"] for option in options)
    else:
        labels, choices = fields["choices"]["label"], tuple(fields["choices"]["text"])
    answer = _index(fields.get("answerkey"), tuple(labels))
    return Question(f"Question: {question}\nAnswer:", choices, answer)


def _hellaswag(fields: Fields) -> Question:
    def strip_markup(text: str) -> str:  # The texts come from WikiHow.
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    if "ctx_a" in fields:
        context = f"{fields['ctx_a']} {fields['ctx_b'].capitalize()}"
    else:  # The second part is the lower-case start of the last sentence.
        context = re.sub(
            r"(?<=[.!?] )[a-z][^.!?\[\]]*$", lambda part: part[0].capitalize(), fields["ctx"]
        )
    prompt = strip_markup(f"{fields['activity_label']}: {context}")
    return Question(
        prompt, tuple(map(strip_markup, fields["endings"])), _index(fields.get("label"))
    )


def _piqa(fields: Fields) -> Question:
    choices = fields["sol1"], fields["sol2"]
    return Question(f"Question: {fields['goal']}\nAnswer:", choices, _index(fields.get("label")))


def _index(answer: Any, labels: tuple[str, ...] = ()) -> int:
    text = "" if answer is None else str(answer).strip().upper()
    if text in ("", "-1"):
        raise RecordError(
            "unanswered",
            "the question has no answer, as in a published test split. Use the validation split.",
        )
    if text in labels:
        return labels.index(text)
    if text.isdecimal() and (isinstance(answer, int) or not labels):
        return int(text)
    raise RecordError("broken", f"the answer {answer!r:.40} is none of the choices. Repair it.")


PARSERS: dict[str, Callable[[Fields], Question]] = {
    "ceval": lambda fields: _lettered(fields, "答案："),
    "cmmlu": lambda fields: _lettered(fields, "答案："),
    "mmlu": lambda fields: _lettered(fields, "Answer:"),
    "arc": _arc,
    "hellaswag": _hellaswag,
    "piqa": _piqa,
}
