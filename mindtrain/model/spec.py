"""ModelSpec: all that the backends, transforms, optimizers and planner know about a model."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils.weak import WeakIdKeyDictionary

from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.choice import Kernels, Workload
from mindtrain.kernels.loss import Head, HeadInputs
from mindtrain.model.weights import WeightSource, materialize, weight_generator
from mindtrain.seeds import derive_seed

# "hidden" is a matrix inside a block, and "vector" is a bias or the weight of a norm.
Role = Literal["embedding", "head", "hidden", "router", "vector", "adapter"]
# It changes a model in place, before the parameters have values.
Transform = Callable[[nn.Module, "ModelSpec"], None]


class ParameterInfo(NamedTuple):
    shape: torch.Size
    role: Role
    is_trained: bool
    block: int | None  # the index of the block that holds it
    dtype: torch.dtype = torch.float32
    weights_per_element: int = 1  # 2 for codes of 4 bits, and 0 for their scales

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class ModelSpec:
    """Describes a causal language model, so that it can be trained on any backend.

    `build(vocab_size)` returns a module that maps `input_ids` to logits, or to an object with
    `.logits`. `blocks` is the path of its ModuleList. The rest is optional:

    - `backbone` and `head` are the paths of the module that returns the final hidden states, and
      of the nn.Linear that turns them into logits. With them, the logits never exist all at once.
    - `init(name, shape, generator)` returns a parameter's first value. Without it, each process
      builds the whole model once on its host, and takes the values that `build` gave it.
    - `role(name)` returns a parameter's role, or None to go by its shape and place.
    - `packing` says that the model takes `position_ids`, and that no token attends across a place
      where they start again from 0.
    """

    # These attributes, and the methods below, are private to mindtrain. GPTSpec overrides them.
    vocab_size = 0
    transforms: tuple[Transform, ...] = ()
    max_positions = 2**31
    recomputation_modes: tuple[str, ...] = ("none", "block")
    costly_widths: tuple[int, ...] = ()  # of the products that selective recomputation keeps
    auxiliary_losses: Mapping[str, float] = MappingProxyType({})  # their weights, by name
    has_identical_blocks = False  # so the planner may trace a few and extrapolate
    reads_working_copies = False
    reads_stored_weights = False  # in bf16 or quantized, whatever it computes in
    has_chained_blocks = False  # Each is known to run once, on the last one's output as it is.
    storage = "fp32"  # of its weights, as in Workload
    in_fp32: "ModelSpec | None" = None  # the spec that one with another storage was made from
    fp8_sizes: Mapping[str, int] | None = None  # the sizes of its fp8 products, if it has them
    supports_cuda_graphs = False
    has_score_head = False
    needs_autocast = True  # with 16-bit weights too, since it may have fp32 buffers

    def __init__(
        self,
        build: Callable[[int], nn.Module],
        blocks: str,
        *,
        backbone: str | None = None,
        head: str | None = None,
        init: Callable[[str, torch.Size, torch.Generator], Tensor] | None = None,
        role: Callable[[str], Role | None] | None = None,
        packing: bool = False,
    ) -> None:
        if isinstance(build, nn.Module) or not callable(build):
            raise ConfigError("ModelSpec's `build` must be a function from vocab_size to a model.")
        if (backbone is None) != (head is None):
            raise ConfigError("Give ModelSpec both `backbone` and `head`, or neither.")
        self.build, self.blocks, self.backbone, self.head = build, blocks, backbone, head
        self.init, self.role, self.packing = init, role, packing

    def configured(self, vocab_size: int, *transforms: Transform) -> Self:
        """Returns a copy for one run, with its vocabulary and these further transforms."""
        spec = copy.copy(self)
        for cached in ("_skeleton", "parameters", "shared_with_blocks"):
            vars(spec).pop(cached, None)
        spec.vocab_size, spec.transforms = vocab_size, (*self.transforms, *transforms)
        return spec

    def empty_model(self, kernels: Kernels | None = None) -> nn.Module:
        """Builds the model with its parameters on the meta device, where they take no memory."""
        model = self._build_empty()
        for transform in self.transforms:
            transform(model, self)
        for module in model.modules():  # not by train(), which a model may override to use weights
            module.training = True
        if kernels:
            self._use_kernels(model, kernels)
        return model

    def load(
        self,
        weights: WeightSource,
        device: torch.device | str = "cpu",
        kernels: Kernels | None = None,
    ) -> Any:
        model = self.empty_model(kernels)
        materialize(model, weights, device)
        return model.to(device)  # for its buffers

    def initial_weights(self, seed: int) -> WeightSource:
        """They depend on the seed alone, so that every backend starts from the same model."""
        if init := self.init:
            return lambda name, shape: init(name, shape, weight_generator(seed, name)).float()
        build = functools.cache(lambda: self._build_seeded(seed))

        def weight(name: str, shape: torch.Size) -> Tensor:
            if (parameter := build().get_parameter(name)).is_meta:
                raise ConfigError(
                    f"`build` left {name} without values. Make a new model each time."
                )
            return parameter.detach().to("cpu", torch.float32, copy=True)

        return weight

    def blocks_of(self, model: nn.Module) -> nn.ModuleList:
        return _submodule(model, self.blocks, "blocks", nn.ModuleList)

    @functools.cached_property
    def parameters(self) -> dict[str, ParameterInfo]:
        model = self._skeleton
        blocks = {p: i for i, block in enumerate(self.blocks_of(model)) for p in block.parameters()}
        roles, infos = self._roles(model), {}
        for name, p in model.named_parameters():
            by_shape = "vector" if p.dim() < 2 else "hidden" if p in blocks else "head"
            role: Any = (self.role and self.role(name)) or roles.get(p, by_shape)
            if role not in get_args(Role):
                raise ConfigError(f"{name} has the role {role!r}. Choose one of {get_args(Role)}.")
            role = getattr(p, "mindtrain_role", role)  # a transform names what it adds
            stored = p.dtype, getattr(p, "mindtrain_weights_per_element", 1)
            infos[name] = ParameterInfo(p.shape, role, p.requires_grad, blocks.get(p), *stored)
        return infos

    @functools.cached_property
    def shared_with_blocks(self) -> frozenset[str]:
        """The parameters that a block holds together with another, or with the root."""
        model, prefix = self._skeleton, f"{self.blocks}."
        holders: dict[Tensor, set[str]] = defaultdict(set)
        for name, p in model.named_parameters(remove_duplicate=False):
            is_inside = name.startswith(prefix)
            holders[p].add(name.removeprefix(prefix).partition(".")[0] if is_inside else "")
        return frozenset(name for name, p in model.named_parameters() if len(holders[p]) > 1)

    @property
    def frozen_base(self) -> list[str]:
        """The parameters that LoRA leaves as they are."""
        infos = self.parameters.items() if self.names_with_role("adapter") else ()
        return [name for name, info in infos if not info.is_trained]

    @property
    def is_quantized(self) -> bool:
        return self.storage not in ("fp32", "bf16")

    def names_with_role(self, role: Role) -> list[str]:
        return [name for name, info in self.parameters.items() if info.role == role]

    def count_parameters(self, trained_only: bool = False) -> int:
        infos = (info for info in self.parameters.values() if info.is_trained or not trained_only)
        return sum(info.shape.numel() * info.weights_per_element for info in infos)

    def count_bytes(self, trained_only: bool = False) -> int:
        infos = self.parameters.values()
        return sum(info.nbytes for info in infos if info.is_trained or not trained_only)

    @property
    def num_blocks(self) -> int:
        return len(self.blocks_of(self._skeleton))

    @property
    def embedding_shape(self) -> torch.Size:
        """[vocabulary, hidden], or zeros for a model without an embedding table."""
        names = self.names_with_role("embedding")
        return self.parameters[names[0]].shape if names else torch.Size((0, 0))

    @property
    def persistent_buffers(self) -> list[str]:
        saved = self._skeleton.state_dict()
        return [name for name, _ in self._skeleton.named_buffers() if name in saved]

    @property
    def name(self) -> str:
        return type(self._skeleton).__name__

    def describe(self) -> str:
        return f"{self.num_blocks} blocks"

    def workload(self, dtype: torch.dtype) -> Workload:
        return Workload(dtype, storage=self.storage)

    def flops_per_token(self, length: int) -> int | None:
        return None

    def matrix_rows(self, name: str) -> list[int]:
        """The rows of each matrix in a hidden parameter, which may stack or fuse several."""
        shape = self.parameters[name].shape
        return [shape[-2]] * shape[:-2].numel()

    def projections(self, model: nn.Module) -> dict[nn.Linear, dict[str, int]]:
        """The layers that LoRA can adapt, each with the names and sizes of the matrices in it."""
        return {
            module: {name.rpartition(".")[2]: module.out_features}
            for name, module in self.blocks_of(model).named_modules()
            # The second kind is MultiheadAttention's output, whose forward is never called.
            if isinstance(module, nn.Linear) and type(module) is not NonDynamicallyQuantizableLinear
        }

    @functools.cached_property
    def _skeleton(self) -> nn.Module:
        return self.empty_model()

    def _roles(self, model: nn.Module) -> dict[Tensor, Role]:
        """The roles that do not follow from a parameter's shape and place."""
        return {m.weight: "embedding" for m in model.modules() if isinstance(m, nn.Embedding)}

    def _build_seeded(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights"))
            model = self.build(self.vocab_size)
        if not isinstance(model, nn.Module):
            raise ConfigError(f"ModelSpec's `build` must return an nn.Module, not {model!r:.80}.")
        return model

    def _build_empty(self) -> nn.Module:
        """Buffers keep their values, since the model computes those only when it is built."""
        with suppress(Exception), _parameters_on_meta():  # a real fault is raised again below
            model = self._build_seeded(0)
            if all(p.is_meta for p in model.parameters()) and not any(
                b.is_meta for b in model.buffers()
            ):
                materialize(model, lambda _, shape: torch.empty(shape, device="meta"), "meta")
                return model  # in fp32, whatever `build` chose
        # This `build` reads its parameters, or returns a model that must be left as it is.
        model = self._build_seeded(0)
        return copy.deepcopy(model, {id(p): _on_meta(p) for p in model.parameters()})

    def _use_kernels(self, model: nn.Module, kernels: Kernels) -> None:
        """Gives the model's forward the `head` argument that GPT.forward has."""
        plain_forward = model.forward
        body = _submodule(model, self.backbone, "backbone") if self.backbone else plain_forward
        output = _submodule(model, self.head, "head", nn.Linear) if self.head else None
        for module in model.modules():  # transformers' KV cache would break recomputation
            if getattr(getattr(module, "config", None), "use_cache", False):
                module.config.use_cache = False  # type: ignore[union-attr]

        def forward_to_head(
            input_ids: Tensor, head: Head, lengths: Any = None, documents: Documents | None = None
        ) -> dict[str, Tensor]:
            options = {"position_ids": documents.positions} if documents and self.packing else {}
            result = body(input_ids, **options)
            states = getattr(result, "last_hidden_state" if output else "logits", result)
            width = output.in_features if output else self.vocab_size
            shape = list(getattr(states, "shape", ()))
            if shape[:-1] != list(input_ids.shape) or shape[-1] < width:
                raise ConfigError(
                    f"For input_ids of shape {list(input_ids.shape)}, the model returned "
                    f"{shape or type(result).__name__}. Return [rows, length, {width}]."
                )
            weight, bias = (output.weight, output.bias) if output else (None, None)
            return head(HeadInputs(states, weight, bias, kernels))

        @functools.wraps(plain_forward)
        def forward(*inputs: Any, **options: Any) -> Any:
            return (forward_to_head if "head" in options else plain_forward)(*inputs, **options)

        model.forward = forward


def _on_meta(p: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty(p.shape, device="meta"), p.requires_grad)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    replacements: Any = WeakIdKeyDictionary()  # a parameter that is registered twice stays one

    def replace(module: nn.Module, name: str, p: nn.Parameter) -> Any:
        return p if p.is_meta else replacements.setdefault(p, _on_meta(p))

    with nn.modules.module.register_module_parameter_registration_hook(replace):
        yield


def _submodule(model: nn.Module, path: str, argument: str, kind: type = nn.Module) -> Any:
    known = {name: module for name, module in model.named_modules() if isinstance(module, kind)}
    if path not in known:
        raise ConfigError(
            f"ModelSpec has {argument}={path!r}, but {type(model).__name__} has no "
            f"{kind.__name__} there.{did_you_mean(path, known)} It has one at: "
            f"{', '.join(filter(None, list(known)[:5])) or 'no path'}."
        )
    return known[path]
