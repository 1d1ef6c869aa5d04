"""LoRA adapters that stay apart from their base, so that one batch can mix them.

The factors of all adapters of a matrix are joined along their rank, and each token masks those that
are not its own. That takes two products, whichever adapters the batch has.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.model.gpt import GPT
from mindtrain.transforms.lora import Factors

_ALWAYS = -1


class _Joined(nn.Module):
    """All adapters' changes to one matrix. Row r of `a` and column r of `b` are `owners[r]`'s."""

    owners: Tensor

    def __init__(self, factors: Mapping[int, tuple[Tensor, Tensor]], dtype: torch.dtype) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.cat([a for a, _ in factors.values()]).to(dtype), False)
        self.b = nn.Parameter(torch.cat([b for _, b in factors.values()], dim=1).to(dtype), False)
        owners = [owner for owner, (a, _) in factors.items() for _ in a]
        self.register_buffer("owners", torch.tensor(owners), persistent=False)

    def own(self, features: Tensor, numbers: Tensor) -> Tensor:
        return features * ((self.owners == numbers[:, None]) | (self.owners == _ALWAYS))

    def forward(self, x: Tensor, numbers: Tensor) -> Tensor:
        return F.linear(self.own(F.linear(x, self.a), numbers), self.b)


class Adapters(nn.Module):
    """It becomes the model's `adapters`. Before a pass, `numbers` gets each token's adapter."""

    numbers: Tensor

    def __init__(self, model: GPT, named: Mapping[str | None, Factors], dtype: torch.dtype) -> None:
        """The adapter that is named None applies to every request."""
        super().__init__()
        self.names = [None, *filter(None, named)]
        self.changes = nn.ModuleDict()
        for matrix in dict.fromkeys(name for factors in named.values() for name in factors):
            owned = {
                self.names.index(name) or _ALWAYS: factors[matrix]
                for name, factors in named.items()
                if matrix in factors
            }
            self.changes[matrix.replace(".", "/")] = change = _Joined(owned, dtype)
            if matrix == "embedding":
                vars(model)["embed"] = partial(self._embed, model.embed, change)
            elif matrix != "head":
                layer = model.get_submodule(matrix.removesuffix(".weight"))
                layer.register_forward_hook(partial(self._add_to_output, change))

    def with_head_change(self, logits: Tensor, hidden: Tensor, numbers: Tensor) -> Tensor:
        return logits + self.changes["head"](hidden, numbers) if "head" in self.changes else logits

    def _embed(self, embed: Any, change: _Joined, input_ids: Tensor) -> Tensor:
        return embed(input_ids) + change.own(change.b[input_ids], self.numbers) @ change.a

    def _add_to_output(self, change: _Joined, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output + change(inputs[0], self.numbers)
