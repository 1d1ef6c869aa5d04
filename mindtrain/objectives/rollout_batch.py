"""Samples as the rows of a micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mindtrain.constants import IGNORED
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.loss import Head, HeadInputs
from mindtrain.kernels.shared_prompts import SharedPrompts
from mindtrain.objectives.base import RowForm
from mindtrain.objectives.episodes import Episode
from mindtrain.objectives.language_model import LanguageModel

Columns = dict[str, NDArray[np.floating]]


class Sample(NamedTuple):
    episode: Episode
    columns: Columns  # Each has a number for every token that the model wrote.


def count_sampled(samples: Sequence[Sample]) -> int:
    """Counts the tokens that the model wrote."""
    return sum(len(sample.episode.sampled) for sample in samples)


@dataclass(frozen=True, kw_only=True)
class RolloutBatch(Batch):
    prompt_lengths: Tensor  # [rows]
    columns: Tensor  # [rows, length, names], with zeros where there is no target
    names: tuple[str, ...]
    group_size: int
    form: RowForm
    most_rows: int | None = None  # in a part that `split` gives
    # `to` finds these two, on the host. On the device it would have to wait for their sizes.
    places: Tensor | None = None  # of the targets, in the flattened rows
    shared: SharedPrompts | None = None

    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        rows: int,  # The rest are filler.
        length: int,
        names: tuple[str, ...],
        group_size: int,
        form: RowForm,
    ) -> Self:
        ids, targets = np.zeros((rows, length), np.int64), np.full((rows, length), IGNORED)
        sizes, columns = np.zeros((2, rows), np.int64), np.zeros((rows, length, len(names)), "f4")
        for row, (episode, own) in enumerate(samples):
            tokens, sampled = np.array(episode.tokens), np.array(episode.sampled, np.int64)
            sizes[:, row] = len(tokens) - 1, episode.prompt_length
            ids[row, : len(tokens) - 1], targets[row, sampled - 1] = tokens[:-1], tokens[sampled]
            for index, name in enumerate(names):
                columns[row, sampled - 1, index] = own[name]
        arrays = {"input_ids": ids, "targets": targets, "columns": columns}
        arrays |= {"lengths": sizes[0], "prompt_lengths": sizes[1]}
        tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return cls(**tensors, names=names, group_size=group_size, form=form)

    def split(self, rows: int) -> list[Self]:
        """`rows` counts prompts, as the batch size does."""
        rows *= self.group_size
        return [part._trimmed() for part in super().split(min(rows, self.most_rows or rows))]

    def _trimmed(self) -> Self:
        if self.form == "fixed":
            return self
        length = max(1, int(self.lengths.numpy().max()))
        long = {name: getattr(self, name) for name in ("input_ids", "targets", "columns")}
        return replace(self, **{name: x[:, :length].contiguous() for name, x in long.items()})

    def to(self, device: torch.device) -> Self:
        # Without a target, one place of no weight keeps the model in the backward pass.
        places = np.flatnonzero(self.targets.numpy() != IGNORED)
        places = places if len(places) else np.zeros(1, np.int64)
        shared = None
        if self.form == "shared":
            arrays = (x.numpy() for x in (self.input_ids, self.lengths, self.prompt_lengths))
            shared = SharedPrompts.find(*arrays).to(device)
        return Batch.to(replace(self, places=torch.from_numpy(places), shared=shared), device)

    def at_targets(self, values: Tensor) -> Tensor:
        """From [rows, length, ...] to [targets, ...]."""
        assert self.places is not None, "`to` comes first"
        return values.flatten(0, 1).index_select(0, self.places)

    @property
    def tokens(self) -> Tensor:
        return self.at_targets(self.targets).clamp(min=0)

    def named_columns(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.at_targets(self.columns).unbind(dim=1), strict=True))

    def run(self, model: LanguageModel, head: Head) -> dict[str, Any]:
        """The head gets only the hidden states that have a target: [targets, width]."""
        shared = self.shared

        def of_targets(inputs: HeadInputs) -> dict[str, Any]:
            if shared is None:
                return head(inputs._replace(hidden=self.at_targets(inputs.hidden)))
            hidden = inputs.hidden.squeeze(0).index_select(0, self.at_targets(shared.sources))
            return head(inputs._replace(hidden=hidden))

        if shared is None:
            return model.run(self, of_targets)
        ids = self.input_ids.flatten().index_select(0, shared.places)
        return model.forward(ids[None], head=of_targets, kv_cache=shared)
