"""Loss, perplexity and bits per byte on rows of tokens."""

import math
from collections import Counter
from typing import Any

from torch import Tensor

from mindtrain.backends.world import World
from mindtrain.console import progress
from mindtrain.constants import IGNORED
from mindtrain.data.loading.loader import evaluation_batches
from mindtrain.data.loading.rows import RowSet
from mindtrain.objectives.language_model import Forward, LanguageModel
from mindtrain.objectives.loss import Loss
from mindtrain.tokenizer.base import Tokenizer


def held_out_scores(
    model: Forward,
    loss: Loss,
    rows: RowSet,
    tokenizer: Tokenizer,
    world: World,
    micro_batch: int,
    limit: int | None = None,
) -> dict[str, Any]:
    """Call without gradients. An end-of-document token adds to the loss, but has no bytes."""
    token_bytes = tokenizer.token_bytes()
    count = min(len(rows), limit or len(rows))
    micro_batch = min(micro_batch, math.ceil(count / world.data_size))
    batches = evaluation_batches(
        rows, micro_batch=micro_batch, rank=world.data_rank, world_size=world.data_size, limit=limit
    )
    local_counts: Counter[str] = Counter()
    sums: dict[str, Tensor] = {}
    with progress("evaluating", count) as report:
        for index, batch in enumerate(batches, 1):
            size = int(token_bytes[batch.targets[batch.targets != IGNORED].numpy()].sum())
            local_counts.update(loss.counts(batch) | {"bytes": size})
            batch = batch.to(world.device)
            results = loss.sums(model, batch, loss.objective.held_out_sums)
            if "nats" not in results:
                results["nats"] = LanguageModel(model).cross_entropy(batch)
            for name, value in results.items():
                sums[name] = sums.get(name, 0) + value.cpu().double()
            report(index * micro_batch * world.data_size)
    counts = world.data_counts(local_counts)
    sums = {name: world.data_sum(value) for name, value in sums.items()}
    return loss.metrics(sums, counts) | {
        "perplexity": (sums["nats"] / counts["targets"]).exp().item(),
        "bpb": (sums["nats"] / counts["bytes"]).item() / math.log(2),
        "tokens": counts["targets"],
    }
