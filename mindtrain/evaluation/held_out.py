"""Loss, perplexity and bits per byte on rows of tokens."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.world import World
from mindtrain.console import progress
from mindtrain.constants import IGNORED
from mindtrain.data.loading.loader import evaluation_batches
from mindtrain.data.loading.rows import RowSet
from mindtrain.objectives.contract import Forward, Objective
from mindtrain.tokenizer.base import Tokenizer


def held_out_scores(
    model: Forward,
    objective: Objective,
    rows: RowSet,
    tokenizer: Tokenizer,
    world: World,
    micro_batch: int,
    limit: int | None = None,
) -> dict[str, Any]:
    """Call without gradients. An end-of-document token adds to the loss, but has no bytes."""
    token_bytes = tokenizer.token_bytes()
    count = min(len(rows), limit or len(rows))
    micro_batch = min(micro_batch, math.ceil(count / world.size))
    batches = evaluation_batches(
        rows, micro_batch=micro_batch, rank=world.rank, world_size=world.size, limit=limit
    )
    own: Counter[str] = Counter()
    sums: dict[str, Tensor] = {}
    with progress("evaluating", count) as report:
        for index, batch in enumerate(batches, 1):
            size = int(token_bytes[batch.targets[batch.targets != IGNORED].numpy()].sum())
            own.update(objective.counts(batch) | {"bytes": size})
            for name, value in objective.sums(model, batch.to(world.device)).items():
                sums[name] = sums.get(name, 0) + value.cpu().double()
            report(index * micro_batch * world.size)
    counts = dict(zip(own, world.sum(torch.tensor(list(own.values()))).tolist(), strict=True))
    sums = {name: world.sum(value) for name, value in sums.items()}
    return objective.metrics(sums, counts) | {
        "perplexity": (sums["nats"] / counts["targets"]).exp().item(),
        "bpb": (sums["nats"] / counts["bytes"]).item() / math.log(2),
        "tokens": counts["targets"],
    }
