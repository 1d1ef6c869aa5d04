"""Learning a teacher's distribution beside the text itself, a chunk of logits at a time."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import IGNORED
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.fusion import fusable
from mindtrain.kernels.loss import HeadInputs, chunked_loss, cross_entropy_and_gradient
from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import WeightSource, load_model
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.contract import Forward, Start
from mindtrain.objectives.language import LanguageModelling, run_model

Teacher = tuple[ModelConfig, WeightSource]


class Distillation(LanguageModelling):
    """teacher_weight × temperature² × KL(teacher ‖ student), and the rest cross-entropy."""

    def __init__(self, model: ModelConfig, config: ObjectiveConfig, teacher: Teacher) -> None:
        super().__init__(model)
        self._config, self._source = config, teacher

    def start(self, start: Start) -> None:
        config, weights = self._source
        kernels = start.kernels_for(config)
        model = load_model(
            config, lambda *key: weights(*key).to(start.dtype), start.device, kernels
        )
        self._teacher = model.requires_grad_(False).eval()

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        # The held-out loss is the plain one, to compare with others.
        if not torch.is_grad_enabled():
            return super().sums(model, batch)
        with torch.no_grad():
            taught: Any = run_model(self._teacher, batch, lambda inputs: {"all": inputs})["all"]
        states, targets = (
            taught.hidden.flatten(0, 1).to(taught.weight.dtype),
            batch.targets.flatten(),
        )
        mix = self._config.distill_temperature, self._config.teacher_weight

        def head(inputs: HeadInputs) -> dict[str, Tensor]:
            parts = []

            def of_chunk(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
                theirs = F.linear(states[rows], taught.weight, taught.bias)
                loss, grad, terms = _mixed_loss(logits, theirs, targets[rows], *mix)
                parts.append(terms)
                return loss, grad

            loss = chunked_loss(inputs, of_chunk)
            nats, divergence = torch.stack(parts).sum(dim=0)
            return {"loss": loss, "nats": nats, "kl": divergence}

        return run_model(model, batch, head)

    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        names = {"kl": "kl", "nats": "text_loss"} if "kl" in sums else {}
        means = {name: sums[key].item() / max(counts["loss"], 1) for key, name in names.items()}
        return super().metrics(sums, counts) | means


@fusable
def _mixed_loss(
    logits: Tensor, theirs: Tensor, targets: Tensor, temperature: float, share: float
) -> tuple[Tensor, Tensor, Tensor]:
    counted = (targets != IGNORED).float()
    nats, grad = cross_entropy_and_gradient(logits, targets, counted)
    # Either vocabulary may be padded further than the other.
    wanted = (theirs[:, : logits.shape[1]].float() / temperature).softmax(dim=-1)
    wanted = F.pad(wanted, (0, logits.shape[1] - wanted.shape[1]))
    log_p = (logits.float() / temperature).log_softmax(dim=-1)
    divergence = ((wanted.xlogy(wanted) - wanted * log_p).sum(dim=-1) * counted).sum()
    pull = log_p.exp_().sub_(wanted).mul_(counted[:, None] * (share * temperature))
    loss = share * temperature**2 * divergence + (1 - share) * nats
    grad = grad.mul_(1 - share).add_(pull).to(logits.dtype)
    return loss, grad, torch.stack((nats, divergence))
