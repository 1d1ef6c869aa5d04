"""mindtrain generate"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromCheckpoint
from mindtrain.fields import setting
from mindtrain.generation.config import SamplingConfig

SETTINGS = ()


@dataclass(frozen=True)
class Options(SamplingConfig, FromCheckpoint):
    prompt: str = setting("", "the text to continue; default: start a new document")


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    model, tokenizer, _ = options.load()
    from mindtrain.generation.sampling import generate
    from mindtrain.generation.streaming import stream_text

    prompt = tokenizer.encode(options.prompt)
    token_ids: list[int] = []

    def tokens() -> Iterator[int]:
        for token in generate(model, tokenizer, prompt, options):
            token_ids.append(token)
            yield token

    pieces = stream_text(tokenizer, prompt, tokens())
    if options.json:
        return {"text": "".join(pieces), "token_ids": token_ids}
    print(options.prompt + next(pieces, ""), end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
    return {}
