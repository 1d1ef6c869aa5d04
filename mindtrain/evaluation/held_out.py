"""Loss, perplexity and bits per byte on rows of tokens."""

import math

import torch
from torch import Tensor

from mindtrain.backends.world import World
from mindtrain.console import progress
from mindtrain.data.batch import IGNORED
from mindtrain.data.loader import evaluation_batches
from mindtrain.data.rows import Rows
from mindtrain.data.tokenizer import Tokenizer
from mindtrain.model.loss import loss_head
from mindtrain.objectives.contract import Forward


def held_out_scores(
    model: Forward,
    rows: Rows,
    tokenizer: Tokenizer,
    world: World,
    micro_batch: int,
    limit: int | None = None,
) -> dict[str, float]:
    """Call without gradients. An end-of-document token adds to the loss, but has no bytes."""
    token_bytes = tokenizer.token_bytes()
    count = min(len(rows), limit or len(rows))
    micro_batch = min(micro_batch, math.ceil(count / world.size))
    batches = evaluation_batches(
        rows, micro_batch=micro_batch, rank=world.rank, world_size=world.size, limit=limit
    )
    nats, tokens, size = 0.0, 0, 0
    with progress("evaluating", count) as report:
        for index, batch in enumerate(batches, 1):
            targets = batch.targets[batch.targets != IGNORED].numpy()
            tokens, size = tokens + len(targets), size + int(token_bytes[targets].sum())
            batch = batch.to(world.device)
            sums: dict[str, Tensor] = model(batch.input_ids, head=loss_head(batch.targets))
            nats += sums["loss"].item()
            report(index * micro_batch * world.size)
    totals = world.sum(torch.tensor([nats, tokens, size], dtype=torch.float64))
    loss = totals[0] / totals[1]
    return {
        "loss": loss.item(),
        "perplexity": loss.exp().item(),
        "bpb": (totals[0] / totals[2]).item() / math.log(2),
        "tokens": int(totals[1]),
    }
