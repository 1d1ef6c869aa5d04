"""How likely a model finds each choice."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from mindtrain.backends.world import World
from mindtrain.console import progress, say
from mindtrain.evaluation.questions import Question
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.request import Request
from mindtrain.kernels.loss import HeadInputs, token_losses
from mindtrain.objectives.language_model import Forward
from mindtrain.tokenizer.base import Tokenizer

Ids = tuple[int, ...]


def log_likelihoods_on(
    engine: Engine, questions: Sequence[Question], max_length: int
) -> list[list[float]]:
    """Scores each question's choices. The engine computes what prompts share only once."""
    inputs, totals = _requests(engine.tokenizer, questions, max_length), {}
    requests = (
        Request(
            ids,
            SamplingConfig(max_new_tokens=1, temperature=0, ignore_eos=True),
            logprobs=0,
            candidates=[token for _, targets in choices for token in targets[-1:]],
            score_from=len(ids) + 1 - max(len(targets) for _, targets in choices),
        )
        for ids, choices in inputs.items()
    )
    with progress("scoring", len(inputs)) as report:
        for done, (choices, made) in enumerate(
            zip(inputs.values(), engine.run(requests), strict=True)
        ):
            known = [score.logprob for score in made.prompt_scores]
            for number, targets in choices:  # A choice's last token is no input.
                last = [made.scores[0].others[token] for token in targets[-1:]]
                totals[number] = math.fsum(known[len(known) + 1 - len(targets) :] + last)
            report(done)
    return _by_question([totals[number] for number in range(len(totals))], questions)


def log_likelihoods(
    model: Forward,
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    world: World,
    max_length: int,
    batch_tokens: int,
) -> list[list[float]]:
    """The same for a model in training, which may be sharded. Every rank must call it."""
    requests = _requests(tokenizer, questions, max_length)
    batches = list(_batches(sorted(requests, key=len, reverse=True), batch_tokens))
    totals = torch.zeros(sum(len(q.choices) for q in questions), dtype=torch.float64)
    with progress("scoring", len(batches)) as report:
        for start in range(0, len(batches), world.data_size):
            # Each pass is collective, so a rank with nothing left runs one token.
            is_idle = start + world.data_rank >= len(batches)
            rows: list[Ids] = [(0,)] if is_idle else batches[start + world.data_rank]
            # Each target token has a row, a position, its id and its choice's number.
            wanted = [
                (row, len(ids) - len(targets) + offset, target, choice)
                for row, ids in enumerate(rows)
                for choice, targets in requests.get(ids, ())
                for offset, target in enumerate(targets)
            ]
            table = torch.tensor(wanted, dtype=torch.long).view(-1, 4).T
            padded = torch.tensor([ids + (0,) * (len(rows[0]) - len(ids)) for ids in rows])
            head = partial(_losses_at, table[:3].to(world.device))
            losses = model(padded.to(world.device), head=head)["losses"]
            if not is_idle:
                totals.index_add_(0, table[3], -losses.cpu().double())
            report(start + world.data_size)
    return _by_question(world.data_sum(totals).tolist(), questions)


def _by_question(totals: list[float], questions: Sequence[Question]) -> list[list[float]]:
    scores = iter(totals)
    return [list(itertools.islice(scores, len(question.choices))) for question in questions]


def _requests(
    tokenizer: Tokenizer, questions: Sequence[Question], max_length: int
) -> dict[Ids, list[tuple[int, Ids]]]:
    """Maps each model input to its choices' numbers and targets. One-token choices share one."""
    requests, numbers, cut = defaultdict(list), itertools.count(), 0
    room = max_length - len(tokenizer.start_ids)  # A question that is cut keeps its start token.
    for question in questions:
        texts = [question.prompt.rstrip(), *(f"{question.prompt} {c}" for c in question.choices)]
        context, *wholes = tokenizer.encode_batch(texts)
        for whole in wholes:
            targets = tuple(whole[len(context) :])
            ids = (*tokenizer.start_ids, *(*context, *targets)[-room - 1 : -1])
            requests[ids].append((next(numbers), targets[-len(ids) :]))
        cut += max(map(len, wholes)) > room + 1
    if cut:
        say(f"{cut:,} question(s) lose their start: the limit is {max_length:,} tokens.")
    return requests


def _batches(longest_first: list[Ids], tokens: int) -> Iterator[list[Ids]]:
    start = 0
    while start < len(longest_first):
        rows = max(1, tokens // len(longest_first[start]))
        yield longest_first[start : start + rows]
        start += rows


def _losses_at(table: Tensor, inputs: HeadInputs) -> dict[str, Tensor]:
    """This head scores only the given positions. `hidden` may already hold logits."""
    rows, places, targets = table
    return {"losses": token_losses(inputs._replace(hidden=inputs.hidden[rows, places]), targets)}
