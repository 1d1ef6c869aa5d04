"""How likely a model finds good replies, and bad ones. This needs no reference model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mindtrain.console import progress
from mindtrain.constants import IGNORED
from mindtrain.data.loading.loader import evaluation_batches
from mindtrain.data.loading.rows import RowSet
from mindtrain.objectives.language_model import LanguageModel
from mindtrain.objectives.preference import by_sequence, log_likelihoods
from mindtrain.tokenizer.base import Tokenizer


def reply_scores(
    model: LanguageModel,
    rows: RowSet,
    tokenizer: Tokenizer,
    device: torch.device,
    batch_size: int,
    label_of: Callable[[int], bool] | None,
) -> dict[str, Any]:
    """Scores pairs, or with `label_of`, labelled replies. The loss is that of the good ones."""
    token_bytes, found = torch.as_tensor(tokenizer.token_bytes()), dict[int, list[float]]()
    with progress("evaluating", len(rows)) as report:
        batches = evaluation_batches(rows, micro_batch=batch_size, rank=0, world_size=1)
        for done, batch in enumerate(batches, 1):
            assert batch.sequences is not None
            is_target = batch.targets != IGNORED
            nats = -log_likelihoods(model, batch.to(device)).cpu()
            tokens = by_sequence(is_target.float(), batch)
            size = by_sequence((token_bytes[batch.targets.clamp(min=0)] * is_target).float(), batch)
            figures = torch.stack((nats, tokens, size), dim=-1).flatten(0, 1).tolist()
            found |= dict(zip(batch.sequences.flatten().tolist(), figures, strict=True))
            report(done * batch_size)
    numbers = sorted(found.keys() - {-1})
    table = np.array([found[number] for number in numbers])  # [sequences, 3]
    good, bad = table[::2], table[1::2]
    if label_of:  # The odd sequences are made up, for KTO's baseline.
        labels = np.array(list(map(label_of, numbers[::2])))
        good, bad = good[labels], good[~labels]
    (nats, tokens, size), (bad_nats, bad_tokens, _) = good.sum(axis=0), bad.sum(axis=0)
    loss = nats / tokens if tokens else math.nan
    scores = {
        "loss": float(loss),
        "perplexity": float(np.exp(min(loss, 700))),
        "bpb": float(nats / size / math.log(2)) if size else math.nan,
        "tokens": int(tokens),
        "rejected_loss": float(bad_nats / bad_tokens) if bad_tokens else math.nan,
    }
    if not label_of:
        scores["accuracy"] = float(np.mean(good[:, 0] / good[:, 1] < bad[:, 0] / bad[:, 1]))
    return scores
