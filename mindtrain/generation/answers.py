"""Whole answers from a model that is already loaded."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import nn

from mindtrain.data.chat.conversations import Message
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.generation.config import EngineConfig, SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.replies import ChatFormat
from mindtrain.generation.request import Completion, Request
from mindtrain.generation.sampling import choose_tokens, penalised
from mindtrain.model.gpt import GPT
from mindtrain.tokenizer.base import Tokenizer

_MOST_AT_A_TIME = 16


def text_requests(
    tokenizer: Tokenizer, prompts: Iterable[str], sampling: SamplingConfig
) -> list[Request]:
    ends = ChatTemplate(tokenizer).stop_ids
    encoded = tokenizer.encode_batch(prompts)
    return [Request(tokenizer.start_ids + ids, sampling, ends) for ids in encoded]


def chat_requests(
    tokenizer: Tokenizer,
    conversations: Iterable[list[Message]],
    sampling: SamplingConfig,
    think: bool | None = None,
) -> list[Request]:
    template, ends = ChatTemplate(tokenizer), ChatFormat(tokenizer).ends
    return [Request(template.prompt(turns, think), sampling, ends) for turns in conversations]


def answer(model: nn.Module, tokenizer: Tokenizer, requests: Sequence[Request]) -> list[str]:
    if not requests:
        return []
    context = max(max(1, len(r.prompt)) + r.sampling.max_new_tokens for r in requests)
    was_training = model.training
    try:
        if not isinstance(model.eval(), GPT):
            return [
                _without_cache(model, Completion(r, tokenizer, context), tokenizer)
                for r in requests
            ]
        config = EngineConfig(min(_MOST_AT_A_TIME, len(requests)), context)
        return [made.text for made in Engine(cast(GPT, model), tokenizer, config).run(requests)]
    finally:
        model.train(was_training)


@torch.no_grad()
def _without_cache(model: nn.Module, made: Completion, tokenizer: Tokenizer) -> str:
    """A user's model is only known to map ids to logits."""
    device = next(model.parameters()).device
    while not made.finish:
        output = model(torch.tensor([made.tokens], device=device))
        logits = getattr(output, "logits", output)[:, -1].float()
        known = penalised(logits, [made])[:, : tokenizer.vocab_size]
        made.add(int(choose_tokens(known, [made.request.sampling], [made.random.random()])), None)
    return made.text
