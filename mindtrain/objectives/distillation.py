"""Learning a teacher's distribution beside the text itself, a chunk of logits at a time."""

from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import IGNORED
from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError
from mindtrain.kernels.fusion import fusable
from mindtrain.kernels.loss import HeadInputs, chunked_loss, cross_entropy_and_gradient
from mindtrain.objectives.base import Context, Objective
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.language_model import LanguageModel, Sums


class Distillation(Objective):
    """The loss is share × temperature² × KL(teacher ‖ student) + (1 - share) × cross-entropy."""

    def __init__(self, teacher: str, temperature: float, share: float) -> None:
        self.extra_models = {"teacher": teacher}
        self.temperature, self.share = temperature, share

    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        if not config.teacher:
            raise ConfigError("--objective distill needs a model to learn from: --teacher PATH.")
        return cls(config.teacher, config.distill_temperature, config.teacher_weight)

    def start(self, context: Context) -> None:
        self._teacher = context.extra_models["teacher"]

    def sums(self, model: LanguageModel, batch: Batch) -> Sums:
        with torch.no_grad():
            teacher = self._teacher.run(batch, lambda inputs: {"inputs": inputs})["inputs"]
        states = teacher.hidden.flatten(0, 1)
        targets, mix = batch.targets.flatten(), (self.temperature, self.share)

        def head(inputs: HeadInputs) -> Sums:
            parts = []

            def of_chunk(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
                teacher_logits = teacher._replace(hidden=states[rows]).logits()
                loss, grad, terms = _mixed_loss(logits, teacher_logits, targets[rows], *mix)
                parts.append(terms)
                return loss, grad

            loss = chunked_loss(inputs, of_chunk)
            nats, divergence = torch.stack(parts).sum(dim=0)
            return {"loss": loss, "kl": divergence, "text_loss": nats}

        return model.run(batch, head)

    def held_out_sums(self, model: LanguageModel, batch: Batch) -> Sums:
        """The held-out loss is the plain one, so that it can be compared with other runs'."""
        return super().sums(model, batch)

    def reference_sums(self, model: LanguageModel, batch: Batch) -> Sums:
        counted = batch.targets != IGNORED
        logits = model.logits(batch)[counted]
        with torch.no_grad():
            teacher_logits = self._teacher.logits(batch)[counted][:, : logits.shape[1]]
        wanted = (teacher_logits / self.temperature).softmax(dim=-1)
        log_p = (logits / self.temperature).log_softmax(dim=-1)[:, : wanted.shape[1]]
        divergence = F.kl_div(log_p, wanted, reduction="sum")
        nats = F.cross_entropy(logits, batch.targets[counted], reduction="sum")
        return {"loss": self.share * self.temperature**2 * divergence + (1 - self.share) * nats}

    def describe(self, metrics: Mapping[str, Any]) -> str:
        return (
            f"text loss {metrics['text_loss']:.4f}  KL {metrics['kl']:.4f}"
            if "kl" in metrics
            else ""
        )


@fusable
def _mixed_loss(
    logits: Tensor, teacher_logits: Tensor, targets: Tensor, temperature: float, share: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a chunk's loss, its gradient by the logits, and [cross-entropy, KL] for the log."""
    counted = (targets != IGNORED).float()
    nats, grad = cross_entropy_and_gradient(logits, targets, counted)
    # Either vocabulary may be padded further than the other.
    wanted = (teacher_logits[:, : logits.shape[1]].float() / temperature).softmax(dim=-1)
    wanted = F.pad(wanted, (0, logits.shape[1] - wanted.shape[1]))
    log_p = (logits.float() / temperature).log_softmax(dim=-1)
    divergence = ((wanted.xlogy(wanted) - wanted * log_p).sum(dim=-1) * counted).sum()
    kl_grad = log_p.exp_().sub_(wanted).mul_(counted[:, None] * (share * temperature))
    loss = share * temperature**2 * divergence + (1 - share) * nats
    grad = grad.mul_(1 - share).add_(kl_grad).to(logits.dtype)
    return loss, grad, torch.stack((nats, divergence))
