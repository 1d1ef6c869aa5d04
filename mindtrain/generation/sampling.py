"""Continuing a prompt, a token at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.console import say
from mindtrain.data.tokenizer import Tokenizer
from mindtrain.errors import ConfigError
from mindtrain.generation.config import SamplingConfig
from mindtrain.model.cache import LayerCache
from mindtrain.model.gpt import GPT
from mindtrain.seeds import derive_seed


@torch.no_grad()
def generate(
    model: GPT, tokenizer: Tokenizer, prompt: list[int], config: SamplingConfig
) -> Iterator[int]:
    """The continuation, up to but without the end of the document."""
    ids = prompt or [tokenizer.eos_id]
    limit = model.config.max_positions
    if len(ids) > limit:
        raise ConfigError(
            f"The prompt has {len(ids)} tokens; this model takes {limit}. Shorten it."
        )
    count = min(config.max_new_tokens, limit + 1 - len(ids))
    cache = [LayerCache(len(ids) + count) for _ in model.blocks]
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if config.seed is None else derive_seed(config.seed))
    for _ in range(count):
        inputs = torch.tensor([ids], device=model.embedding.device)
        logits = model(inputs, head=_last_logits, cache=cache)["logits"]
        # The model's vocabulary may be padded beyond the tokenizer's.
        ids = [choose_token(logits[0, : tokenizer.vocab_size].float().cpu(), config, generator)]
        if ids[0] == tokenizer.eos_id:
            return
        yield ids[0]
    if count < config.max_new_tokens:
        say(f"\nStopped at this model's limit of {limit} positions.")


def _last_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    return {"logits": F.linear(hidden[:, -1], weight, bias)}


def choose_token(logits: Tensor, config: SamplingConfig, generator: torch.Generator) -> int:
    if config.temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(config.top_k or len(logits), len(logits)))
    probabilities = ((logits.double() - logits[0]) / config.temperature).softmax(dim=0)
    probabilities[probabilities.cumsum(dim=0) - probabilities >= config.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
