"""Chooses and scores the next token of all rows at once, on the device.

Each row brings one uniform number, and gets the token where its cumulative probability passes that
number. So the device needs no generator, and no row's choice depends on another's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.request import Completion, Draw, Score
from mindtrain.kernels.linear import linear
from mindtrain.kernels.loss import HeadInputs
from mindtrain.kernels.upload import upload

# Sorting a whole vocabulary can take longer than the model does, so top-p first tries this many.
_LIKELIEST = 256
_COLDEST = 1e-30  # A lower temperature would be zero in fp32.


def last_logits(inputs: HeadInputs) -> dict[str, Tensor]:
    """This head computes logits for the last position only: [rows, vocabulary]."""
    return {"logits": linear(inputs.hidden[:, -1], inputs.weight, inputs.bias)}


def penalised(logits: Tensor, completions: Sequence[Completion]) -> Tensor:
    """Applies each row's penalties and bias to a copy of the logits [rows, vocabulary]."""
    places, changes = [], []
    for row, completion in enumerate(completions):
        config, bias = completion.request.sampling, completion.request.logit_bias
        seen = set(completion.tokens) if config.repetition_penalty != 1 else set()
        counts = completion.counts if config.presence_penalty or config.frequency_penalty else {}
        for token in {*seen, *counts, *bias}:
            count = counts.get(token, 0)
            penalty = config.frequency_penalty * count + config.presence_penalty * (count > 0)
            places.append((row, token))
            changes.append(
                (config.repetition_penalty if token in seen else 1, bias.get(token, 0) - penalty)
            )
    if not places:
        return logits
    where = tuple(upload(places, logits.device).T)
    (factor, offset), own = _floats(changes, logits).T, logits[where]
    changed = torch.where(own < 0, own * factor, own / factor) + offset
    return logits.index_put(where, changed.nan_to_num())


def choose_tokens(
    logits: Tensor, configs: Sequence[SamplingConfig], draws: Sequence[float]
) -> Tensor:
    """Takes fp32 logits [rows, vocabulary], and a number in [0, 1) for each row."""
    largest, tokens = logits.max(dim=1)
    vocabulary = logits.shape[1]
    for is_filtered in (False, True):
        rows = [
            row
            for row, config in enumerate(configs)
            if config.temperature and is_filtered == (config.top_k > 0 or config.top_p < 1)
        ]
        if not rows:
            continue
        chosen, index = [configs[row] for row in rows], upload(rows, logits.device)
        settings = [
            (
                max(c.temperature, _COLDEST),
                draws[row],
                min(c.top_k, vocabulary),
                max(c.top_p, _COLDEST),
            )
            for row, c in zip(rows, chosen, strict=True)
        ]
        temperature, draw, top_k, top_p = _floats(settings, logits).split(1, dim=1)
        probabilities = logits[index].sub_(largest[index, None]).div_(temperature).softmax(dim=1)
        if is_filtered:
            width = max(_LIKELIEST, *(config.top_k for config in chosen))
            tokens[index] = _from_the_likeliest(probabilities, draw, top_k, top_p, width)
        else:
            tokens[index] = _inverse_cdf(probabilities, draw)[:, 0]
    return tokens


def _floats(values: Sequence[object], logits: Tensor) -> Tensor:
    with np.errstate(over="ignore"):  # A huge setting becomes infinite, as it does in torch.
        return upload(values, logits.device, np.float32)


def _inverse_cdf(weights: Tensor, draw: Tensor) -> Tensor:
    sums = weights.cumsum(dim=1)
    total = sums[:, -1:].contiguous()
    # Rounding may bring the draw up to the total, which lies past the last token with any weight.
    last = torch.searchsorted(sums, total).clamp(max=weights.shape[1] - 1)
    return torch.searchsorted(sums, draw * total, right=True).minimum(last)


def _from_the_likeliest(
    probabilities: Tensor, draw: Tensor, top_k: Tensor, top_p: Tensor, width: int
) -> Tensor:
    """As in transformers, top-p counts within the top k. A `top_k` of 0 means all."""
    weights, ids = probabilities.topk(min(width, probabilities.shape[1]))
    has_k, ranks = top_k > 0, torch.arange(weights.shape[1], device=weights.device)
    sums = weights.masked_fill_(has_k & (ranks >= top_k), 0).cumsum(dim=1)
    wanted = top_p * torch.where(has_k, sums[:, -1:], 1)
    tokens = ids.gather(1, _inverse_cdf(weights * (sums - weights < wanted), draw))[:, 0]
    if width < probabilities.shape[1]:
        is_short = (sums[:, -1:] < wanted)[:, 0].tolist()
        if rows := [row for row, short in enumerate(is_short) if short]:
            own = probabilities[rows], draw[rows], top_k[rows], top_p[rows]
            tokens[rows] = _from_the_likeliest(*own, width=16 * width)
    return tokens


def describe_draws(logits: Tensor, tokens: Tensor, temperatures: Sequence[float]) -> list[Draw]:
    """A greedy choice is described at a temperature of 1."""
    if any(temperature not in (0, 1) for temperature in temperatures):
        logits = logits / _floats([t or 1 for t in temperatures], logits)[:, None]
    log_p = logits.log_softmax(dim=1)
    own, entropy = log_p.gather(1, tokens[:, None])[:, 0], -log_p.exp().mul_(log_p).nansum(dim=1)
    return list(map(Draw, tokens.tolist(), *torch.stack((own, entropy)).tolist()))


def score_tokens(
    logits: Tensor, tokens: Tensor, likeliest: Sequence[int], candidates: Sequence[Sequence[int]]
) -> list[Score]:
    """Scores a token in each row, beside its so many likeliest tokens and its candidates."""
    top, most = min(max(likeliest), logits.shape[1]), max(map(len, candidates))
    given = upload([[*own, *[0] * (most - len(own))] for own in candidates], tokens.device)
    ids = torch.cat((tokens[:, None], logits.topk(top).indices, given), dim=1)
    logprobs = logits.gather(1, ids) - logits.logsumexp(dim=1, keepdim=True)
    rows = zip(ids[:, : 1 + top].tolist(), logprobs.tolist(), likeliest, candidates, strict=True)
    scores = []
    for (token, *best), (logprob, *values), count, own in rows:
        others = *zip(best[:count], values, strict=False), *zip(own, values[top:], strict=False)
        scores.append(Score(token, logprob, dict(others)))
    return scores
