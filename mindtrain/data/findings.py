"""Telling the user what was left out of their data, or read in a way that they may not expect."""

from pathlib import Path

from mindtrain import console
from mindtrain.data.chat.examples import Examples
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
        what = f"{nouns} with {reason}" if reason == "nothing to learn" else f"{reason} {nouns}"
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
            "text; if they are meant as control tokens, add --parse-control-tokens."
        )


def report_conversations(files: list[Path], examples: Examples, config: DataConfig) -> None:
    """Raises if none is left to learn from."""
    noun = "pair" if examples.group_size == 2 else "conversation"
    _report_skipped(files, examples.sources, noun)
    if not len(examples):
        is_too_long = any("too long" in source.skipped for source in examples.sources)
        cure = "Raise --max-seq-len." if is_too_long else "Name other files."
        raise DataError(f"No {noun} in {format_examples(files)} can be learned from. {cure}")
    if examples.truncated:
        console.say(
            f"Cut {examples.truncated:,} of {len(examples):,} {noun}s at {config.max_seq_len:,} "
            "tokens: their ends are not learned. Raise --max-seq-len to keep them whole."
        )
