"""Finding and reading an exam's files, as they are published."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from mindtrain.console import say
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.decoding import format_ending, read_chunks
from mindtrain.data.formats.document import BadRecord, Record, RecordError
from mindtrain.data.formats.readers import holds_records, read_records
from mindtrain.data.sources.files import find_sources, format_examples
from mindtrain.data.storage.cache import cache_root
from mindtrain.errors import DataError
from mindtrain.evaluation.questions import PARSERS, Question, introduction, is_empty
from mindtrain.evaluation.subjects import CEVAL_SUBJECTS, CMMLU_SUBJECTS

_SPLITS = {"val": "val", "valid": "val", "validation": "val", "tests": "test"}
_SPLITS |= {split: split for split in ("test", "dev", "train")}
# The first of these splits is scored, as some exams do not publish the test split's answers.
_SCORED = {"ceval": ("val", "test"), "hellaswag": ("val",), "piqa": ("val", "dev")}
_BY_SUBJECT = ("ceval", "cmmlu", "mmlu")
_MMLU_COLUMNS = ("question", "A", "B", "C", "D", "answer")


def read_exam(
    task: str, config: DataConfig, shots: int = 0, limit: int | None = None
) -> list[Question]:
    """Each prompt holds its introduction, its solved examples and the question."""
    questions: list[Question] = []
    for file in scored_files(task, config):
        if limit is None or len(questions) < limit:
            own = list(_read_file(task, file, config))
            examples = _examples(task, file, config, shots) or own
            for question in own[: limit and limit - len(questions)]:
                questions.append(_with_examples(task, question, examples, shots, file))
    if not questions:
        raise DataError(f"There is no question in {', '.join(config.paths)}. Name an exam's files.")
    return questions


def scored_files(task: str, config: DataConfig) -> list[Path]:
    files = []
    for path in config.paths:
        found = find_sources([path], cache_root(config.cache_dir), held_out=True).files
        if len(found) > 1:
            found = [f for f in found if holds_records(f)]
            found = _without_copies([f for f in found if f.name.lower() != "subject_mapping.json"])
            for split in _SCORED.get(task, ("test", "val")):
                if chosen := [file for file in found if _split_of(file) == split]:
                    say(f"Scoring the {split} split: {len(chosen)} of {len(found)} file(s).")
                    found = chosen
                    break
        files += found
    return files


def _without_copies(files: list[Path]) -> list[Path]:
    """AI2 gives each file as a table too, and the hub's MMLU all subjects again under all/."""
    best = sorted(files, key=lambda file: format_ending(file) in (".csv", ".tsv"), reverse=True)
    by_stem = {(file.parent, file.name.partition(".")[0]): file for file in best}
    files = [file for file in files if file in by_stem.values()]
    return [file for file in files if file.parent.name != "all"] or files


def _words(name: str) -> list[str]:
    return re.split(r"[-_. ]", name.lower())


def _split_of(file: Path) -> str | None:
    words = [*_words(file.name), file.absolute().parent.name.lower()]
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _subject_of(file: Path) -> str:
    words = _words(file.name.partition(".")[0])
    if words[0] in _SPLITS:  # The hub has SUBJECT/test-00000-of-00001.parquet.
        return file.absolute().parent.name.lower()
    return "_".join(itertools.takewhile(lambda word: word not in _SPLITS, words))


def _read_file(task: str, file: Path, config: DataConfig) -> Iterator[Question]:
    subject, labels = _subject_of(file) if task in _BY_SUBJECT else "", _labels_beside(file)
    if task == "arc":
        subject = next((s for s in ("easy", "challenge") if s in _words(_subject_of(file))), "")
    keys = ("goal",) if task == "piqa" else ("question",)
    records = list(read_records(file, config, keys, _MMLU_COLUMNS if task == "mmlu" else ()))
    if labels and len(labels) != len(records):
        raise DataError(
            f"{file} has {len(records):,} questions, and its labels file {len(labels):,} answers. "
            "Give both whole, and use --limit."
        )
    empty = []
    for index, record in enumerate(records):
        if isinstance(record, BadRecord):
            say(f"Skipped {file} line {record.line}: {record.message}")
            continue
        if is_empty(record.fields):
            empty.append(f"line {record.line}")
            continue
        fields = {"label": labels[index]} if labels else {}
        fields |= {key: value for key, value in record.fields.items() if value is not None}
        question = _parse(task, Record(record.line, fields), file)
        yield question._replace(subject=str(fields.get("subject") or subject))
    if empty:
        say(f"Skipped {len(empty):,} empty question(s): {file} {format_examples(empty)}.")
    known = {"ceval": CEVAL_SUBJECTS, "cmmlu": CMMLU_SUBJECTS}.get(task)
    if known and subject not in known:
        say(
            f"{task} has no subject {subject}, which the prompts of {file} will name. To compare "
            "with published scores, check --task and keep the file's published name."
        )


def _labels_beside(file: Path) -> list[str]:
    """PIQA keeps its answers in a file of their own."""
    name = f"{file.name.partition('.')[0]}-labels.lst".lower()
    found = [path for path in file.parent.iterdir() if path.name.lower() == name]
    return "".join(read_chunks(found[0], None)).split() if found else []


def _parse(task: str, record: Record, file: Path) -> Question:
    try:
        question = PARSERS[task](record.fields)
        if not all(isinstance(choice, str) for choice in question.choices):
            raise TypeError
        if not 0 <= question.answer < len(question.choices):
            raise RecordError("broken", "the answer is none of the choices. Repair it.")
        return question
    except RecordError as error:
        problem = str(error)
        if task == "piqa" and error.reason == "unanswered":
            problem = f"no answer. Put {file.stem}-labels.lst, with one a line, beside the file."
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = (
            f"it has no {error}" if isinstance(error, KeyError) else "its values have other forms"
        )
        problem = f"this is not a question of {task}'s: {cause}. Check --task."
    raise DataError(f"{file}, line {record.line}: {problem}")


def example_file(task: str, file: Path) -> Path | None:
    """Finds the subject's dev split or the exam's train split, beside the file or its folder."""
    split, folder = _example_split(task), file.absolute().parent
    nearby = [*sorted(folder.iterdir()), *sorted((folder.parent / split).glob("*"))]
    for other in _without_copies(nearby):
        alike = _subject_of(other) == _subject_of(file) and holds_records(other)
        if alike and _split_of(other) == split and not other.samefile(file):
            return other
    return None


def _example_split(task: str) -> str:
    return "dev" if task in _BY_SUBJECT else "train"


def _examples(task: str, file: Path, config: DataConfig, shots: int) -> list[Question]:
    if not shots:
        return []
    if other := example_file(task, file):
        return list(_read_file(task, other, config))
    split = _example_split(task)
    say(f"There is no {split} split for {file.name}: its own first questions are the examples.")
    return []


def _with_examples(
    task: str, question: Question, examples: list[Question], shots: int, file: Path
) -> Question:
    others = (e for e in examples if e is not question and e.subject == question.subject)
    shown = list(itertools.islice(others, shots))
    if len(shown) < shots:
        raise DataError(f"There are only {len(shown)} examples for {file}. Lower --shots.")
    solved = "".join(f"{e.prompt} {e.choices[e.answer]}\n\n" for e in shown)
    return question._replace(prompt=introduction(task, question.subject) + solved + question.prompt)
