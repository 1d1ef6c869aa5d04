"""One update of an objective on given tokens, without a trainer. benchmarks/ uses it too."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from mindtrain.data.loading.batch import Batch
from mindtrain.objectives.base import Context
from mindtrain.objectives.episodes import Episode
from mindtrain.objectives.language_model import LanguageModel


def episode(prompt, written, reward, skipped=()):
    """`skipped` are the places in `written` that hold a tool's result."""
    sampled = [len(prompt) + i for i in range(len(written)) if i not in skipped]
    turns = [{"role": "assistant", "content": ""}]
    tokens, logprobs = [*prompt, *written], [0.0] * len(sampled)
    return Episode(0, tokens, len(prompt), sampled, logprobs, turns=turns, reward=reward)


def first_update(objective, episodes, old, reference, vocabulary, form="shared", prompts=1):
    """Returns its micro-batches. `old` is the model that has sampled."""
    context = Context(
        *(torch.device("cpu"), SimpleNamespace(vocab_size=vocabulary), _frozen(old), {}),
        *(list, 0, lambda x: x),
        rollouts=SimpleNamespace(collect=lambda *_: episodes),
        reference=_frozen(reference),
        row_form=form,
        longest_sample=max(len(one.tokens) for one in episodes),
    )
    objective.start(context)
    rows = torch.zeros(prompts, 1, dtype=torch.long)
    [batch] = next(iter(objective.updates([Batch(rows, rows, rows[:, 0], rows, rows)], 1)))
    return batch.split(prompts)


def packed(rows, length):
    """Each row is a list of sequences, and each of those a prompt and a reply."""
    ids, positions = torch.zeros(len(rows), length).long(), torch.ones(len(rows), length).long()
    targets, numbers = torch.full_like(ids, -100), torch.full((len(rows), 256), -1)
    lengths, count = [], 0
    for row, sequences in enumerate(rows):
        at = 0
        for slot, (prompt, reply) in enumerate(sequences):
            size = len(prompt) + len(reply) - 1
            ids[row, at : at + size] = torch.tensor([*prompt, *reply][:-1])
            targets[row, at + len(prompt) - 1 : at + size] = torch.tensor(reply)
            positions[row, at : at + size] = torch.arange(size)
            numbers[row, slot], at, count = count, at + size, count + 1
        lengths.append(at)
    return Batch(ids, targets, torch.tensor(lengths), positions, numbers)


def preference_update(objective, batches, model, reference, labels=()):
    count = sum(batch.count_sequences() for batch in batches)
    current = [reference]

    def inference():
        return _frozen(current[0])()

    parts = torch.device("cpu"), None, inference, {}, lambda: batches, count, lambda x: x
    objective.start(Context(*parts, lambda number: {"label": labels[number // 2]}))
    current[0] = model
    return objective.batches(batches)


def mean_loss(objective, model, batches, method="sums"):
    """Returns what the trainer backpropagates, and what it logs."""
    counts = [{"targets": b.count_targets(), **objective.counts(b)} for b in batches]
    counts = {key: sum(own[key] for own in counts) for key in counts[0]}
    call = getattr(objective, method)
    sums = [call(LanguageModel(model), batch.to(torch.device("cpu"))) for batch in batches]
    sums = {key: sum(own[key] for own in sums) for key in sums[0]}
    loss = sum(weight * sums[term] / counts[term] for term, weight in objective.weights.items())
    return loss, objective.metrics({k: v.detach() for k, v in sums.items()}, counts)


def _frozen(model):
    def forward(*inputs, **options):
        with torch.no_grad():
            return model(*inputs, **options)

    return lambda: nullcontext(LanguageModel(forward))
