"""Loads a stored model for inference: in 16 bits or quantized, and with adapters beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mindtrain.backends.devices import DTYPES, choose_device
from mindtrain.backends.registry import without_broken_kernels
from mindtrain.backends.world import World
from mindtrain.checkpoint.reading import ModelSource
from mindtrain.errors import CheckpointError, require_extra
from mindtrain.generation.adapters import Adapters
from mindtrain.kernels.choice import Kernels, choose_kernels
from mindtrain.kernels.cpu_decoding import for_decoding, in_layout_of
from mindtrain.model.gpt import GPT
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource
from mindtrain.transforms.lora import Factors
from mindtrain.transforms.storage import CODES, SCALES, quantizing, with_storage

_COMPARED = "blocks.0.attention.qkv.weight"
# An adapter's run may have stored its base in fewer bits. nf4 changes a matrix by about a tenth.
_SAME_BASE = {False: 0.005, True: 0.15}


@dataclass(frozen=True)
class Loader:
    device: str = "auto"
    precision: str = "auto"
    quantize: str = "none"
    adapters: Mapping[str, ModelSource] = field(default_factory=dict)

    def load(self, source: ModelSource) -> GPT:
        """Loads it with the fastest kernels that run on the device."""
        if self.quantize != "none":
            require_extra("torchao", "--quantize", extra="qlora")
        world, precision = World(choose_device(self.device)), self.precision
        if precision == "auto":
            precision = "bf16" if world.hardware.is_at_least(8) else "fp32"
        spec = with_storage(source.spec, "fp32", self.quantize)
        work = replace(spec.workload(DTYPES[precision]), decodes=True)
        kernels = choose_kernels(without_broken_kernels(world, [work]).hardware, work)
        return self._load_on(source, world.device, work.dtype, kernels)

    def weights_for(self, model: GPT, source: ModelSource) -> list[tuple[str, Tensor]]:
        """Reads a later checkpoint of a loaded model into host memory, in the form that it has."""
        new = dict(
            self._load_on(source, torch.device("cpu"), stream_dtype(model), None).named_parameters()
        )
        old = dict(model.named_parameters())
        if old.keys() != new.keys() or any(
            in_layout_of(weight, new[name]).shape != weight.shape for name, weight in old.items()
        ):
            raise CheckpointError("it is a model of another shape. Start the server again.")
        return list(new.items())

    def _load_on(
        self, source: ModelSource, device: torch.device, dtype: torch.dtype, kernels: Kernels | None
    ) -> GPT:
        """Without kernels, the model is not for running, and its matrices keep their layout."""
        is_for_a_cpu = kernels is not None and device.type == "cpu"
        spec, weights = with_storage(source.spec, "fp32", self.quantize), source.weight
        named: dict[str | None, Factors] = {
            n: _factors(a, source) for n, a in self.adapters.items()
        }
        # Merged first, a change smaller than the step between two codes would be rounded away.
        if spec.is_quantized and (parts := source.base_and_adapter()):
            weights, named[None] = parts  # type: ignore[assignment]
        stored = quantizing(weights, spec, device)

        def weight(name: str, shape: torch.Size) -> Tensor:
            values = stored(name, shape)
            return values if _stays_as_stored(spec, name) else values.to(dtype)

        model = load_for_decoding(spec, weight, device, kernels, in_cpu_layout=is_for_a_cpu)
        if named:
            model.adapters = Adapters(model, named, dtype).to(device)
        return model


def load_for_decoding(
    spec: ModelSpec,
    weights: WeightSource,
    device: torch.device,
    kernels: Kernels | None,
    in_cpu_layout: bool,
) -> GPT:
    """Returns a frozen model. The layout that is fastest on a CPU costs a copy of each matrix."""

    def weight(name: str, shape: torch.Size) -> Tensor:
        values = weights(name, shape)
        if not in_cpu_layout or _stays_as_stored(spec, name):
            return values
        return for_decoding(values, spec.parameters[name].role == "hidden")

    return spec.load(weight, device, kernels).eval().requires_grad_(False)


def _stays_as_stored(spec: ModelSpec, name: str) -> bool:
    """Rounding would change the router's choice."""
    return name.endswith((CODES, SCALES)) or spec.parameters[name].role == "router"


def stream_dtype(model: GPT) -> torch.dtype:
    """That of its activations, and so of its KV cache."""
    return (model.kernels and model.kernels.stream_dtype) or model.embedding.dtype


def _factors(adapter: ModelSource, base: ModelSource) -> Factors:
    cure = "Serve it by itself, as --checkpoint."
    if not (parts := adapter.base_and_adapter()):
        raise CheckpointError(f"{adapter.name} is not a plain LoRA adapter. {cure}")
    shapes = [
        {name: info.shape for name, info in s.spec.parameters.items()} for s in (adapter, base)
    ]
    if shapes[0] != shapes[1] or not _is_same_base(parts[0], base, adapter.has_quantized_base):
        raise CheckpointError(
            f"{adapter.name} was trained on another base than {base.name}. {cure}"
        )
    return parts[1]


def _is_same_base(weights: WeightSource, base: ModelSource, is_quantized: bool) -> bool:
    shape = base.spec.parameters[_COMPARED].shape
    ours, theirs = base.weight(_COMPARED, shape), weights(_COMPARED, shape)
    return bool((ours - theirs).norm() <= _SAME_BASE[is_quantized] * ours.norm())
