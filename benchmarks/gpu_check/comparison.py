"""A few steps on the real backend, each beside the same step in plain fp32 on the CPU."""

import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_check.results import Failed, WrongNumbers
from benchmarks.gpu_check.runs import assembled, refuse_fallbacks
from mindtrain.backends.world import World
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.choice import REFERENCE, REFERENCES, Kernels
from mindtrain.model.weights import WeightSource, weight_generator
from mindtrain.objectives.loss import Loss
from mindtrain.optim.base import optimizer_spec, parameters_of, set_learning_rate
from mindtrain.training.metrics import StepResult
from mindtrain.training.run import Run, Trained
from mindtrain.training.trainer import accumulate_and_update

Tensors = dict[str, Tensor]

STEPS, RATE = 3, 1e-3  # CUDA graphs are first replayed in the third
# Relative, for the loss and for each parameter's gradient. They pass rounding, and no wrong index.
_LIMITS = {
    "fp32": (1e-4, 1e-3),
    "tf32": (2e-3, 2e-2),
    "fp16": (2e-3, 2e-2),
    "bf16": (2e-2, 6e-2),
    "fp8": (5e-2, 0.35),
}
# Rounding sends a few tokens to another expert, or to the other side of a ReLU.
_LIMIT_WITH_FLIPS = 0.3
_UPDATE_LIMITS = {"adamw": 2e-3, "muon": 0.2, "adamw8bit": 0.3}
_ATTEMPTS = 20  # fp16 skips steps until its loss scale settles
_NOT_QUADRATIC = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
]


def compare(settings: dict) -> str:
    with assembled(settings) as run:
        run = _RunWithNoZeroWeights(**{f.name: getattr(run, f.name) for f in fields(run)})
        run.allocate()
        backend, twin = run.backend, _Twin(run)
        with closing(run.loader()) as batches:
            steps = [_differences(run, twin, next(batches)) for _ in range(STEPS)]
            waits = _waits_in_a_step(run, next(batches))
        refuse_fallbacks(run, settings.get("compile", False))
    precision = "tf32" if backend.config.tf32 else backend.config.precision
    found, is_within = _verdict(steps, _limits(run, precision))
    kernels = backend.kernels
    fast = ", ".join(f"{op} {name}" for op, name in kernels.names().items() if name != REFERENCE)
    found = f"{precision}: {found}. Kernels: {fast}"
    if waits and not _must_wait(kernels):
        raise Failed(f"a steady step waits for the device. {found}\n{waits}")
    if not is_within:
        raise WrongNumbers(found)
    return found


class _RunWithNoZeroWeights(Run):
    """Zero biases and adapters, and norms of one, would hide a kernel that ignores them."""

    def first_weights(self) -> WeightSource:
        first = super().first_weights()

        def weight(name: str, shape: torch.Size) -> Tensor:
            value = first(name, shape)
            if value.min() < value.max():
                return value
            std, generator = 0.2 if value.any() else 0.02, weight_generator(0, f"{name}.noise")
            return value + torch.empty(shape).normal_(std=std, generator=generator)

        return weight


class _Twin:
    """The run's model, objective and optimizer on the CPU, with the reference kernels.

    Unlike `verify`'s reference, it starts each step from the device's weights, so that every
    parameter's gradient and update can be held to a limit of its own.
    """

    def __init__(self, run: Run) -> None:
        spec, config = run.plan.model, run.plan.optimizer.config
        self._model = spec.load(run.first_weights(), "cpu", REFERENCES)
        self._loss = Loss(run.plan.task.make_objective(), spec)
        trained, cpu = Trained.plain(self._model), World(torch.device("cpu"))
        self._loss.objective.start(run.context(trained, cpu, torch.float32, lambda _: REFERENCES))
        self._trained = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        optim = optimizer_spec(replace(config, name=config.name.removesuffix("8bit")))
        groups = optim.groups(spec, self._model)
        self._optimizer = optim.build(groups, REFERENCES, False, torch.float32)
        optim.allocate_state(self._optimizer, parameters_of(self._optimizer))

    def loss_and_gradients(self, weights: Tensors, batches: Sequence[Batch]) -> tuple:
        for name, parameter in self._trained.items():
            parameter.data.copy_(weights[name])
            parameter.grad = None
        term_weights, loss = self._loss.weights, 0.0
        counts = {t: sum(self._loss.counts(b)[t] for b in batches) for t in term_weights}
        for batch in batches:
            sums = self._loss.sums(self._model, batch)
            means = {term: sums[term] / max(count, 1) for term, count in counts.items()}
            sum(term_weights[term] * mean for term, mean in means.items()).backward()
            loss += means["loss"].detach()
        return loss, {name: parameter.grad for name, parameter in self._trained.items()}

    def updated(self, gradients: Tensors) -> Tensors:
        for name, parameter in self._trained.items():
            parameter.grad = gradients[name].clone()
        set_learning_rate(self._optimizer, RATE)
        self._optimizer.step()
        return _on_the_cpu(self._trained)


def _differences(run: Run, twin: _Twin, batches: Sequence[Batch]) -> dict[str, dict[str, float]]:
    """Both sides start from the device's weights, so that no difference carries over."""
    backend = run.backend
    trained = {name: p for name, p in backend.parameters.items() if p.requires_grad}
    before, gradients = _on_the_cpu(trained), {}

    def keep_gradients(*_: object) -> None:
        gradients.update(_on_the_cpu({name: p.grad for name, p in trained.items()}))

    with backend.optimizer.register_step_pre_hook(keep_gradients):
        for _ in range(_ATTEMPTS if backend.config.precision == "fp16" else 1):
            if (outcome := _step(run, batches)).applied:
                break
    loss, expected = twin.loss_and_gradients(before, batches)
    norm = torch.nn.utils.get_total_norm(expected.values())
    scale = (run.plan.optimizer.config.grad_clip / (norm + 1e-6)).clamp(max=1.0)
    expected = {name: gradient * scale for name, gradient in expected.items()}
    metrics = outcome.metrics(run.loss, backend.world)
    gradient_errors = _errors(gradients, expected)
    gradient_errors["the global norm"] = (metrics["grad_norm"] / norm - 1).abs().item()
    # From the device's own gradients, as Adam would turn their rounding into whole steps.
    after, due = _on_the_cpu(trained), twin.updated(gradients)
    moved = [{name: side[name] - before[name] for name in before} for side in (after, due)]
    return {
        "loss": {"": (metrics["loss"] / loss - 1).abs().item()},
        "gradient": gradient_errors,
        "update": _errors(*moved),
    }


def _step(run: Run, batches: Sequence[Batch]) -> StepResult:
    with sdpa_kernel(_NOT_QUADRATIC):
        return accumulate_and_update(run.backend, run.loss, batches, RATE)


def _on_the_cpu(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _errors(ours: Tensors, expected: Tensors) -> dict[str, float]:
    floor = 1e-4 * torch.nn.utils.get_total_norm(expected.values())  # below it, all is rounding
    return {
        n: ((ours[n] - e).norm() / e.norm().clamp(min=floor)).item() for n, e in expected.items()
    }


def _waits_in_a_step(run: Run, batches: Sequence[Batch]) -> str:
    """The traceback of the first wait, if there is one."""
    if run.backend.world.device.type != "cuda":
        return ""
    try:
        with _waiting_is_an_error():
            _step(run, batches)
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return traceback.format_exc()
    return ""


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _must_wait(kernels: Kernels) -> bool:
    """On a card without a grouped product, the loop over experts has to read their sizes."""
    return kernels.grouped_mm == REFERENCE


def _limits(run: Run, precision: str) -> dict[str, float]:
    model, (loss, gradient) = run.plan.model.config, _LIMITS[precision]
    if precision != "fp32" and (model.use_moe or model.activation == "relu"):
        gradient = max(gradient, _LIMIT_WITH_FLIPS)
    return {"loss": loss, "gradient": gradient, "update": _UPDATE_LIMITS[run.plan.optimizer.name]}


def _verdict(steps: list[dict], limits: dict[str, float]) -> tuple[str, bool]:
    parts, is_within = [], True
    for kind, limit in limits.items():
        errors = [pair for step in steps for pair in step[kind].items()]
        name, worst = max(errors, key=lambda pair: math.inf if math.isnan(pair[1]) else pair[1])
        place = f" in {name}" if name and not worst <= limit else ""
        parts.append(f"{kind} {worst:.1e}{place} (limit {limit:g})")
        is_within &= worst <= limit
    return ", ".join(parts), is_within
