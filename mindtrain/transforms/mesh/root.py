"""The two ends of the model on a mesh: dealing out the tokens, the embedding and the head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.kernels.attention import Documents
from mindtrain.kernels.loss import Head, HeadInputs
from mindtrain.kernels.sharded_loss import ShardedHeadInputs
from mindtrain.model.gpt import GPT
from mindtrain.seeds import derive_seed
from mindtrain.transforms.mesh.axes import Axes, split_parameter, wrap_method


def split_root(model: GPT, axes: Axes) -> None:
    if axes.tensor.size > 1:
        for name in ("embedding", "head", "head_bias"):
            split_parameter(model, name, axes, "tensor", 0)
        first = axes.tensor.rank * -(-model.config.vocab_size // axes.tensor.size)
        vars(model).update(first_token=first)
        if (trained := getattr(model, "trained_tokens", None)) is not None:  # LoRA's
            model.trained_tokens = trained - first
    wrap_method(model, "forward", _forward, axes)
    wrap_method(model, "embed", _embed, axes)
    wrap_method(model, "block_inputs", _block_inputs, axes)


def _forward(
    model: Any,
    input_ids: Tensor,
    *,
    head: Head | None = None,
    lengths: Tensor | None = None,
    documents: Documents | None = None,
) -> Any:
    (context, tensor, _), (rows, length) = model.axes, input_ids.shape

    def sharded_head(inputs: HeadInputs) -> dict[str, Any]:
        local = inputs._replace(hidden=tensor.gather(inputs.hidden, 1))
        shards: Any = ShardedHeadInputs(local, context, tensor, length, model.config.vocab_size)
        return head(shards) if head else {"logits": shards.logits()}

    # An exam's prompt may have any length. No earlier token sees what is added at the end.
    if padding := -length % (context.size * tensor.size):
        if documents is None and length <= model.config.max_positions < length + padding:
            positions = torch.arange(length, device=input_ids.device).expand(rows, -1)
            documents = Documents.from_positions(positions)
        lengths = input_ids.new_full((rows,), length) if lengths is None else lengths
        input_ids, documents = F.pad(input_ids, (0, padding)), _padded(documents, padding)
    with _own_dropout(model, input_ids.device):
        results = model.local_forward(
            input_ids, head=sharded_head, lengths=lengths, documents=documents
        )
    return results if head else results["logits"]


def _padded(documents: Documents | None, padding: int) -> Documents | None:
    """The padding joins each row's last document."""
    if documents is None:
        return None
    positions, _, bounds = documents
    if bounds is not None:
        bounds = bounds + bounds // positions.shape[1] * padding
    return Documents.from_positions(F.pad(positions, (0, padding), value=1), bounds)


@contextmanager
def _own_dropout(model: Any, device: torch.device) -> Iterator[None]:
    """A row's ranks share a seed, so that an objective draws alike on all. Their masks differ."""
    is_planned = not (model.axes.context.group or model.axes.tensor.group)
    if is_planned or not (model.training and model.config.dropout):
        yield
        return
    state = torch.get_rng_state().numpy().tobytes().hex()
    torch.rand(())  # so that the next micro-batch finds another state
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(derive_seed(0, state, model.axes.context.rank, model.axes.tensor.rank))
        yield


def _embed(model: Any, input_ids: Tensor) -> Tensor:
    ids, tensor = model.axes.context.own(input_ids, 1), model.axes.tensor
    if tensor.size == 1:
        return model.local_embed(ids)
    ids = ids - model.first_token
    own = ids.clamp(0, len(model.embedding) - 1)
    return tensor.reduce_scatter(model.local_embed(own).masked_fill((own != ids)[..., None], 0), 1)


def _block_inputs(model: Any, x: Tensor, positions: Tensor) -> Tensor:
    return model.local_block_inputs(x, model.axes.own_tokens(positions, -1))
