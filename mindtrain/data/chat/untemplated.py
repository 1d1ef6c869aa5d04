"""Examples that bring their own layout and mask: packed token files, and labelled segments."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mindtrain.data.chat.conversations import Conversation
from mindtrain.data.formats import hdf5
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer, any_token

# train-llm-from-scratch packs its conversations in this format.
PACKED_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>\\n' + message.content + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)


def packed_rows(
    file: Path, tokenizer: Tokenizer, pairs: bool
) -> Iterator[tuple[int, NDArray[np.integer], NDArray[np.bool_]]]:
    """Yields the number, the ids and the loss mask of each row of train-llm-from-scratch's file."""
    if pairs:
        raise DataError(f"{file} holds tokens, and no preference pairs. Check --objective.")
    for number, (ids, mask) in enumerate(hdf5.read_packed_rows(file), 1):
        if len(outside := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
            raise DataError(
                f"{file}, row {number}: id {outside[0]} is not among the tokenizer's "
                f"{tokenizer.vocab_size:,}. Give the --tokenizer that made the file."
            )
        yield number, ids, mask != 0


class SegmentEncoder:
    """Encodes axolotl's segments one after the other, and adds nothing to them."""

    def __init__(self, tokenizer: Tokenizer, parse_control_tokens: bool) -> None:
        self._tokenizer, self._parse = tokenizer, parse_control_tokens
        self._control = tokenizer.control_tokens()
        self._spelled = any_token(self._control)

    def encode(self, segments: Conversation) -> tuple[list[int], list[bool]]:
        ids: list[int] = []
        learned: list[bool] = []
        for index, segment in enumerate(segments.messages):
            pieces = self._spelled.split(segment["content"])  # Text and control tokens alternate.
            if len(pieces) > 1 and not self._parse:
                pieces = [segment["content"]]
            for number, piece in enumerate(pieces):
                if number % 2:
                    ids.append(self._control[piece])
                elif piece:
                    ids += self._tokenizer.encode_within(piece, first=not ids)
            learned += [index in segments.target_turns] * (len(ids) - len(learned))
        return ids, learned
