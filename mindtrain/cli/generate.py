"""mindtrain generate"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import GeneratingModel
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.fields import setting
from mindtrain.generation.config import SamplingConfig

SETTINGS = ()


@dataclass(frozen=True)
class Options(SamplingConfig, GeneratingModel):
    prompt: tuple[str, ...] = setting(
        (), "the text to continue; repeat it for several; default: start a new document"
    )
    prompts_file: str | None = setting(None, "a text file with a prompt on each line", path=True)
    batch_size: int = setting(16, "prompts at a time", at_least=1)


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    prompts = [*options.prompt, *_read_prompts(options.prompts_file)] or [""]
    model, tokenizer = options.load(options.precision)
    from mindtrain.data.chat.template import ChatTemplate
    from mindtrain.generation.sampling import Generation

    ends = ChatTemplate(tokenizer).stop_ids if tokenizer.chat_template else []
    results, remarks = [], set()
    for start in range(0, len(prompts), options.batch_size):
        batch = prompts[start : start + options.batch_size]
        encoded = [tokenizer.start_ids + ids for ids in tokenizer.encode_batch(batch)]
        generation = Generation(model, tokenizer, encoded, options, ends)
        if len(prompts) == 1 and not options.json:
            print(prompts[0], end="", flush=True)
            for _, piece in generation.pieces():
                print(piece, end="", flush=True)
            print()
        else:
            for prompt, made in zip(batch, generation.run(), strict=True):
                results.append({"prompt": prompt, "text": made.text, "token_ids": made.ids})
                if not options.json:
                    print(f"--- {len(results)}\n{prompt}{made.text}", flush=True)
        remarks.update(generation.remarks())
    for remark in sorted(remarks):
        say(remark)
    first = {key: results[0][key] for key in ("text", "token_ids")} if results else {}
    return first | ({"results": results} if len(results) > 1 else {})


def _read_prompts(file: str | None) -> list[str]:
    if file is None:
        return []
    from mindtrain.data.formats.decoding import read_chunks

    prompts = [line for line in "".join(read_chunks(Path(file), None)).split("\n") if line.strip()]
    if not prompts:
        raise ConfigError(f"{file} holds no prompt. Write one on each line.")
    return prompts
