"""From a data config to a tokenizer and rows, doing only what the cache does not hold."""

import json
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from mindtrain import console
from mindtrain.data.chat import conversations, examples, labelled, prompts, untemplated
from mindtrain.data.chat.columns import Columns, ExampleKind
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.config import DataConfig
from mindtrain.data.findings import report_conversations, report_findings
from mindtrain.data.formats import hdf5, readers
from mindtrain.data.formats.decoding import format_ending
from mindtrain.data.formats.document import Document, Record, RecordError
from mindtrain.data.prepared import PreparedData
from mindtrain.data.sources.files import Sources, find_sources, format_examples
from mindtrain.data.sources.sample import DESCRIPTIONS, sample_files
from mindtrain.data.splitting import Tokenized, split_conversations, split_text, with_curriculum
from mindtrain.data.storage import shards, tokenizing
from mindtrain.data.storage.cache import build_once, cache_root, file_sha256, hash_of
from mindtrain.data.storage.shards import ShardSet, ShardWriter, SourceRecord
from mindtrain.errors import ConfigError, DataError
from mindtrain.tokenizer import training as tokenizer_training
from mindtrain.tokenizer.base import CHAT_TOKENS, END_OF_TEXT, Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer, local_tokenizer_file

Kind = Literal["text"] | ExampleKind
_CONTROL_TOKEN = re.compile("|".join(map(re.escape, (END_OF_TEXT, *CHAT_TOKENS))))


def check_sources(config: DataConfig) -> None:
    """Raises for the mistakes that can be found without reading a file."""
    for patterns in (config.paths, config.val_paths, config.curriculum_paths):
        find_sources(patterns, None, token_files=bool(config.token_dtype))
    if config.tokenizer is not None:
        local_tokenizer_file(config.tokenizer)


class Corpus:
    """The data that a config names. Its files are found, fetched and announced once."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self._cache = cache_root(config.cache_dir)

    def holds_conversations(self) -> bool:
        """The first record decides."""
        config = self.config
        if not config.paths or config.text_field:
            return False
        file = self._files[0]
        if config.columns or hdf5.is_hdf5(file):
            return bool(config.columns) or hdf5.has_loss_mask(file)
        if readers.holds_records(file):
            with suppress(DataError):
                first = next(readers.read_records(file, config, Columns({}).header_names), None)
                return isinstance(first, Record) and conversations.is_conversation(first.fields)
        return False

    @property
    def endings(self) -> set[str]:
        held_out = self._val_sources.files if self.config.val_paths else []
        return set(map(format_ending, (*self._files, *held_out)))

    def likely_kind(self) -> Kind:
        """What the first record is, for data that no objective has been named for."""
        config, file = self.config, self._files[0]
        columns, is_chat = Columns(config.named_columns()), self.holds_conversations()
        if not readers.holds_records(file) or config.text_field:
            return "conversations" if is_chat else "text"
        with suppress(DataError, RecordError):
            first = next(readers.read_records(file, config, columns.header_names), None)
            if isinstance(first, Record):
                if not config.columns and isinstance(first.fields.get("text"), str):
                    return "text"
                kind = columns.kind_of(first.fields)
                # A lone `article` or `context` is a text, and no prompt.
                if is_chat or kind == "pairs" or first.fields.keys() >= {"prompt"}:
                    return kind or "conversations"
        return "conversations" if is_chat else "text"

    def tokenizer(self, vocab_size: int, kind: Kind = "text") -> Tokenizer:
        """Loads the tokenizer that the config names, or else trains one on the data."""
        if self.config.tokenizer is not None:
            return load_tokenizer(self.config.tokenizer)
        if tokenized := next(filter(readers.holds_tokens, self._files), None):
            raise DataError(
                f"{tokenized} holds token ids. Name the tokenizer that made it: for "
                "train-llm-from-scratch's files, --tokenizer openai-community/gpt2."
            )

        def train(folder: Path) -> None:
            console.say(f"Training a tokenizer of {vocab_size:,} tokens.")
            texts = self._texts() if kind == "text" else self._chat_texts(kind)
            tokenizer_training.train_tokenizer(texts, vocab_size).save(folder)

        recipe = [tokenizer_training.CACHE_VERSION, vocab_size, kind]
        recipe += [] if kind == "text" else self._chat_recipe
        tokenizer = load_tokenizer(self._cached("tokenizers", self._files, recipe, train))
        if tokenizer.vocab_size < vocab_size:
            console.say(
                f"The text is too small for a vocabulary of {vocab_size:,}: "
                f"the tokenizer has {tokenizer.vocab_size:,} tokens."
            )
        return tokenizer

    def text_bytes(self, kind: Kind, enough: int) -> int:
        """Counts the text, however its files are encoded, and stops once there is `enough`."""
        if self.config.tokenizer is not None or any(map(readers.holds_tokens, self._files)):
            return enough
        size = 0
        with closing(self._texts() if kind == "text" else self._chat_texts(kind)) as texts:
            for text in texts:
                if (size := size + len(text.encode())) >= enough:
                    break
        return size

    def default_chat_template(self, tokenizer: Tokenizer) -> str:
        """A model that learns from packed rows must later be asked in their format."""
        paths = list(map(Path, self.config.paths))  # `plan` calls this, and must fetch nothing.
        is_packed = any(hdf5.is_hdf5(file) for path in paths for file in (path, *path.glob("*")))
        return untemplated.PACKED_TEMPLATE if is_packed else ChatTemplate(tokenizer).source

    def prepare(
        self,
        tokenizer: Tokenizer,
        kind: Kind = "text",
        *,
        hold_out: bool = True,
        tools: Sequence[Any] = (),  # the schemas of those that prompts are offered
        reads_ends: bool = False,  # The last token of each side of a pair is an input, too.
    ) -> PreparedData:
        config = self.config
        named = [(config.paths, self._sources)]
        named += [(config.val_paths, self._val_sources)] if hold_out and config.val_paths else []
        if kind == "text":
            text, *others = (Tokenized(self._shards(s.files, tokenizer), p, s) for p, s in named)
            return split_text(text, next(iter(others), None), config, tokenizer, hold_out)
        if config.weights:
            raise ConfigError("--data-weights is for plain text. Leave it out for conversations.")
        read = partial(
            self._examples, tokenizer=tokenizer, kind=kind, tools=list(tools), reads_ends=reads_ends
        )
        chats, *more = (Tokenized(read(s.files), p, s) for p, s in named)
        data = split_conversations(chats, next(iter(more), None), config, tokenizer, hold_out)
        if config.curriculum_paths and config.curriculum_steps:
            return with_curriculum(data, read(self._find(config.curriculum_paths).files), config)
        return data

    @cached_property
    def _sources(self) -> Sources:
        if self.config.paths:
            return self._find(self.config.paths)
        name = self.config.sample
        console.say(f"No --data given: using the built-in sample, {DESCRIPTIONS[name]}.")
        return Sources(sample_files(name, self._cache))

    @property
    def _chat_recipe(self) -> list[object]:
        return [examples.READING_VERSION, sorted(self.config.named_columns().items())]

    @property
    def _files(self) -> list[Path]:
        return self._sources.files

    @cached_property
    def _val_sources(self) -> Sources:
        sources = self._find(self.config.val_paths, held_out=True)
        trained_on = {file.resolve() for file in self._files}
        if both := [file for file in sources.files if file.resolve() in trained_on]:
            console.say(
                "The held-out loss will be too good, because --val-data is also trained on: "
                f"{format_examples(both)}."
            )
        return sources

    def _find(self, patterns: tuple[str, ...], held_out: bool = False) -> Sources:
        token_files = bool(self.config.token_dtype)
        sources = find_sources(patterns, self._cache, token_files=token_files, held_out=held_out)
        for note in sources.notes():
            console.say(note)
        return sources

    def _cached(
        self, section: str, files: list[Path], recipe: object, build: Callable[[Path], None]
    ) -> Path:
        """Returns the cache folder that `build` makes from the content of these files."""

        def content_key() -> str:
            contents = [
                [file_sha256(file, self._cache), *readers.reading_options(file, self.config)]
                for file in files
            ]
            return hash_of(tokenizing.CACHE_VERSION, recipe, contents)

        def build_and_check(folder: Path) -> None:
            build(folder)
            if content_key() != key:
                raise DataError(
                    "The data changed while it was read. Run again once it is complete."
                )

        key = content_key()
        return build_once(
            self._cache / section, key, build_and_check, resumable=section == "shards"
        )

    def _texts(self) -> Generator[str, None, None]:
        total, done = sum(file.stat().st_size for file in self._files), 0
        parse = self.config.parse_control_tokens
        with console.progress("Sampling text", total) as report:
            for file in self._files:
                for item in readers.read_documents(file, self.config):
                    for piece in item.pieces() if isinstance(item, Document) else ():
                        done += len(piece.encode())
                        report(min(done, total))
                        yield from _CONTROL_TOKEN.split(piece) if parse else [piece]
        if not done:
            raise _no_text_error(self._files)

    def _chat_texts(self, kind: ExampleKind) -> Generator[str, None, None]:
        for file in self._files:
            for messages, tools, _ in self._conversations(file, kind):
                yield json.dumps(tools, ensure_ascii=False) if tools else ""
                for message in messages:
                    yield f"{message['role']}\n{message['content']}"
                    yield message.get("reasoning_content", "")

    def _conversations(self, file: Path, kind: ExampleKind) -> Iterator[conversations.Conversation]:
        config, stats = self.config, SourceRecord()
        if kind in ("labelled", "prompts"):
            read: Any = prompts.read_prompts if kind == "prompts" else labelled.read_labelled
            return (found[0] for _, found in read(file, config, stats))
        found = examples.read_examples(file, config, kind == "pairs", stats)
        return (side for _, sides in found for side in sides)

    def _shards(self, files: list[Path], tokenizer: Tokenizer) -> ShardSet:
        def write(folder: Path) -> None:
            writer = ShardWriter(folder, tokenizer, shards.SHARD_TOKENS)
            tokenizing.tokenize_files(files, self.config, tokenizer, writer)

        recipe = [shards.FORMAT_VERSION, tokenizer.sha256, tokenizer.eos_id]
        more = [tokenizing.document_start(tokenizer, self.config), sorted(tokenizer.data_tokens)]
        recipe += more if any(more) else []  # Older shards have neither, and keep their key.
        stream = ShardSet(self._cached("shards", files, recipe, write), tokenizer)
        if len(stream) < 2:
            raise _no_text_error(files)
        report_findings(files, stream, self.config)
        return stream

    def _examples(
        self,
        files: list[Path],
        tokenizer: Tokenizer,
        kind: ExampleKind,
        tools: list[Any],
        reads_ends: bool,
    ) -> examples.Examples:
        config = self.config

        def write(folder: Path) -> None:
            encoder = examples.Encoder(config, tokenizer, kind == "pairs")
            if kind == "prompts":
                encoder = prompts.PromptEncoder(config, tokenizer, tools)
            elif kind == "labelled":
                encoder = labelled.LabelledEncoder(config, tokenizer)
            elif reads_ends:
                encoder = examples.WholePairEncoder(config, tokenizer, pairs=True)
            examples.write_examples(folder, files, config, tokenizer, encoder)

        template, length = ChatTemplate(tokenizer).source, config.max_seq_len
        version = examples.FORMAT_VERSION
        recipe = [version, tokenizer.sha256, tokenizer.settings, template, length, kind == "pairs"]
        recipe += self._chat_recipe + (["ends"] if reads_ends else [])
        if kind in ("labelled", "prompts"):
            recipe += [kind, tools, config.raw_prompts, config.thinking_share]
        folder = self._cached("conversations", files, recipe, write)
        stored = examples.Examples(folder, kind, files)
        report_conversations(files, stored, self.config)
        return stored


def _no_text_error(files: list[Path]) -> DataError:
    return DataError(f"There is no text in {format_examples(files)}. Name files with text.")
