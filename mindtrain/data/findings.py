"""Telling the user what was left out of their data, or read in a way that they may not expect."""

from collections.abc import Iterator
from pathlib import Path

from mindtrain import console
from mindtrain.data.chat.conversations import EMPTY_TURN
from mindtrain.data.chat.examples import AS_TEXT, DROPPED, REMARKS, SPELLED, UNUSED, Examples
from mindtrain.data.config import DataConfig
from mindtrain.data.sources.files import format_examples
from mindtrain.data.storage.shards import ShardSet, SourceRecord
from mindtrain.errors import DataError

_MANY_CONTROL_TOKENS = 10


def _report_skipped(files: list[Path], sources: list[SourceRecord], noun: str) -> None:
    pairs = list(zip(files, sources, strict=True))
    for reason in sorted({reason for source in sources for reason in source.skipped}):
        count = sum(source.skipped.get(reason, 0) for source in sources)
        places = [f"{file} line {n}" for file, s in pairs for n in s.skipped_lines.get(reason, [])]
        nouns = f"{noun}s" if count > 1 else noun
        is_noun = reason in ("nothing to learn", EMPTY_TURN)
        what = f"{nouns} with {reason}" if is_noun else f"{reason} {nouns}"
        console.say(f"Skipped {count:,} {what}: {format_examples(places, count)}.")


def report_findings(files: list[Path], stream: ShardSet, config: DataConfig) -> None:
    _report_skipped(files, stream.sources, "document")
    pairs = list(zip(files, stream.sources, strict=True))
    if titled := [f"{s.title_lines} in {file.name}" for file, s in pairs if s.title_lines]:
        console.say(f"Lines above a header are left out: {format_examples(titled)}.")
    found = [
        f'"{source.text_field}" in {file.name}'
        for file, source in pairs
        if (source.text_field or "text").strip().lower() != "text"
    ]
    if found and not config.text_field:
        console.say(f"The text is taken from {format_examples(found)}. --text-field names another.")
    if unknown := sum(source.unknown_tokens for source in stream.sources):
        console.say(
            f"The tokenizer cannot spell all of this text: {unknown:,} of {len(stream):,} tokens "
            "are its unknown token."
        )
    spelled = sum(source.control_tokens for source in stream.sources)
    if spelled >= _MANY_CONTROL_TOKENS and not config.parse_control_tokens:
        console.say(
            f"The text spells a control token, such as <|im_end|>, {spelled:,} times. Those stay "
            "text; if they are meant as control tokens, name them in --special-tokens, or add "
            "--parse-control-tokens for all."
        )


def _tallies(
    files: list[Path], sources: list[SourceRecord], kind: str, noun: str
) -> Iterator[tuple[str, int, str]]:
    """Yields each finding's name, its characters, and in how many records it was and where."""
    found = [(file, s.findings.get(kind, {})) for file, s in zip(files, sources, strict=True)]
    for name in dict.fromkeys(name for _, tallies in found for name in tallies):
        own = {file: tallies[name] for file, tallies in found if name in tallies}
        count, first = sum(tally[0] for tally in own.values()), next(iter(own))
        where = f"{count:,} {noun}s, first at" if count > 1 else f"1 {noun}, at"
        yield name, sum(tally[1] for tally in own.values()), f"{where} {first} line {own[first][2]}"


def _report_lost_text(files: list[Path], sources: list[SourceRecord], noun: str) -> None:
    for name, _, where in _tallies(files, sources, REMARKS, noun):
        console.say(f"{name}: {where}.")
    for name, _, where in _tallies(files, sources, AS_TEXT, noun):
        console.say(f"The chat template has no place for {name}: written as text in {where}.")
    unused = list(_tallies(files, sources, UNUSED, noun))
    for name, characters, where in unused:
        console.say(f"The text of {name} is not used: {characters:,} characters in {where}.")
    if unused:
        console.say("To use a column, name its part: --columns reasoning=COLUMN, for example.")
    for name, characters, where in _tallies(files, sources, DROPPED, noun):
        console.say(
            f"The chat template dropped {characters:,} characters of {name} in {where}. "
            "To keep them, choose another --chat-template."
        )


def _report_spelled_tokens(files: list[Path], sources: list[SourceRecord], noun: str) -> None:
    if spelled := list(_tallies(files, sources, SPELLED, noun)):
        counts = format_examples([f"{token} ({count:,})" for token, count, _ in spelled])
        console.say(
            f"The text spells special tokens, which stay text: {counts}. {spelled[0][0]} is in "
            f"{spelled[0][2]}. If they are meant as tokens, name them in --special-tokens."
        )


def report_conversations(files: list[Path], examples: Examples, config: DataConfig) -> None:
    """Raises if none is left to learn from."""
    noun = examples.noun
    _report_skipped(files, examples.sources, noun)
    _report_lost_text(files, examples.sources, noun)
    _report_spelled_tokens(files, examples.sources, noun)
    if not len(examples):
        reasons = {reason for source in examples.sources for reason in source.skipped}
        cure = "Raise --max-seq-len." if "too long" in reasons else "Name other files."
        if reasons & {"textless", "broken"}:
            cure = "Run without --skip-bad-records to see why, or name the --columns."
        raise DataError(f"No {noun} in {format_examples(files)} can be learned from. {cure}")
    if examples.truncated:
        console.say(
            f"Cut {examples.truncated:,} of {len(examples):,} {noun}s at {config.max_seq_len:,} "
            "tokens: their ends are not learned. Raise --max-seq-len to keep them whole."
        )
