"""What an objective declares and computes. This imports no torch, so `prepare` needs none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from torch import Tensor, device

    from mindtrain.data.loading.batch import Batch
    from mindtrain.data.prepare import Kind
    from mindtrain.objectives.config import ObjectiveConfig
    from mindtrain.objectives.episodes import Rollouts
    from mindtrain.objectives.language_model import LanguageModel
    from mindtrain.objectives.policy_config import PolicyConfig
    from mindtrain.tokenizer.base import Tokenizer

# What the model can take: only rows of one shape; rows of any length; or those as SharedPrompts.
RowForm = Literal["fixed", "trimmed", "shared"]


@dataclass(frozen=True)
class Context:
    """What an objective may use. Every rank must make the same calls, in the same order."""

    device: device
    tokenizer: Tokenizer | None  # None while the planner traces a step
    inference: Callable[[], AbstractContextManager[LanguageModel]]  # no gradients, no dropout
    extra_models: Mapping[str, LanguageModel]  # frozen, and whole on each rank
    all_batches: Callable[[], Iterable[Batch]]  # this rank's share of all rows, held-out ones too
    num_sequences: int  # in packed data, which `Batch.sequences` numbers from 0
    sum_over_ranks: Callable[[Tensor], Tensor]  # for a tensor on the CPU
    # The rest is private to mindtrain's own objectives.
    note: Callable[[int], dict[str, Any]] = lambda number: {}  # of a sequence: see PreparedData
    data_rank: int = 0
    data_size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # by data rank
    rollouts: Rollouts | None = None
    reference: Callable[[], AbstractContextManager[Any]] = nullcontext  # the first weights
    row_form: RowForm = "fixed"
    longest_sample: int = 0
    # As `all_batches`, but it keeps the tensor of their scores, so that a stop loses none.
    batches_to_score: Callable[[Tensor], Iterable[Batch]] | None = None


class Objective:
    """What a run minimises: the sum over its terms of weight × sum / count.

    Sums and counts are taken over the whole global batch, so the gradient does not depend on how
    ranks and micro-batches divide it. The defaults are those of next-token prediction, and most
    subclasses override only `sums`.
    """

    data_kind: Kind | None = None  # "text", "conversations" or "pairs"; None goes by the data
    weights: Mapping[str, float] = MappingProxyType({"loss": 1.0})  # by term; one is named `loss`
    extra_models: Mapping[str, str] = MappingProxyType({})  # by name, what --checkpoint takes
    needs_trained_model = False
    # The default learning rates for pretrained weights and for LoRA's adapters, by custom.
    fine_tuning_lr, lora_lr = 1e-4, 1e-3
    # These are private to mindtrain's own objectives.
    rollouts: PolicyConfig | None = None  # It is set if the model samples what it learns from.
    needs_reference = has_score_head = False

    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        return cls()

    @classmethod
    def default_lr(cls, has_lora: bool, parameters: int) -> float | None:
        """For a rate that depends on the size of the pretrained model."""
        return None

    def start(self, context: Context) -> None:
        """Runs on every rank before the first step, and after `load_state_dict` on a resume."""

    def batches(self, batches: list[Batch]) -> list[Batch]:
        """Makes a step's micro-batches, on the CPU, from its rows: as many on every rank."""
        return batches

    def updates(self, batches: list[Batch], step: int) -> Iterable[list[Batch]]:
        """Yields the micro-batches of each update in this step. Most objectives make just one."""
        return [self.batches(batches)]

    def traced_batch(self, batch: Batch, rows: int) -> Batch:
        """Returns the largest micro-batch, for the planner, from a batch that has no values."""
        return self.batches([batch])[0].split(rows)[0]

    def counts(self, batch: Batch) -> dict[str, int]:
        """Returns what each term is a mean over, for a batch that is still on the CPU."""
        return dict.fromkeys(self.weights, batch.count_targets())

    def sums(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        """Returns each term summed over the batch, not averaged, and any other sums to log.

        `nats` is the plain cross-entropy. Without it, an evaluation runs the model a second time.
        """
        loss = model.cross_entropy(batch)
        return {"loss": loss, "nats": loss.detach()}

    def held_out_sums(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        """Takes the place of `sums` in an evaluation, which runs without gradients."""
        return self.sums(model, batch)

    def reference_sums(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        """Takes the place of `sums` in `verify`'s reference, where all gradients are autograd's."""
        return self.sums(model, batch)

    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        """Returns what is logged, from the sums and counts of all ranks."""
        return {
            name: value.item() / max(counts.get(name, counts["loss"]), 1)
            for name, value in sums.items()
            if name != "nats"
        }

    def describe(self, metrics: Mapping[str, Any]) -> str:
        """Returns text for the log line, after the loss."""
        return ""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint is to keep: tensors and JSON values, from the first rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Pretraining(Objective):
    data_kind = "text"


class SupervisedFineTuning(Objective):
    """It differs from pretraining only in its data, where just the answers are targets."""

    data_kind = "conversations"
    needs_trained_model = True
