"""DeepSpeed ZeRO, stages 1 to 3."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.base import Backend, Update, evaluating
from mindtrain.backends.deepspeed_config import engine_config, zero_stage
from mindtrain.backends.deepspeed_footprint import ZeroFootprint
from mindtrain.backends.deepspeed_loading import (
    allocate_partitioned,
    allocate_replicated,
    publish_weights,
    separate_lone_weights,
)
from mindtrain.backends.deepspeed_state import Partitions
from mindtrain.backends.footprint import Footprint, Sizes
from mindtrain.backends.host_memory import pinned_copy
from mindtrain.backends.matrices import Sharded
from mindtrain.backends.process_group import require_process_group
from mindtrain.backends.state import RankState
from mindtrain.backends.zero3 import WeightViews, checkpoint_segment
from mindtrain.checkpoint.tensors import SavedState
from mindtrain.errors import ConfigError, require_extra
from mindtrain.model.layout import Piece
from mindtrain.model.weights import WeightSource
from mindtrain.objectives.language_model import Forward
from mindtrain.optim.base import parameters_of, set_learning_rate
from mindtrain.transforms.recompute import Checkpointer

_ROUNDED_IN_FP32 = "rounded to bf16, but ZeRO still holds them in fp32: --backend fsdp does not"


class DeepSpeedBackend(Backend):
    def validate(self) -> None:
        if self.job.model.is_quantized:
            raise ConfigError("DeepSpeed cannot hold quantized weights. Use --backend fsdp or ddp.")
        super().validate()
        self._validate_distributed("zero_stage", "offload", "deepspeed_config", cuts_matrices=True)
        if self._stage == 0:
            raise ConfigError(
                "ZeRO stage 0 shards nothing, and reports no gradient norm. Use --backend ddp, "
                "or --zero-stage 1."
            )
        if self.config.offload == "all" and self._stage < 3:
            raise ConfigError(
                f"ZeRO stage {self._stage} cannot offload parameters. Use --zero-stage 3, or "
                "--offload optimizer."
            )
        if self._stage == 3 and self.config.offload_activations and self.config.compile:
            raise ConfigError(
                "With --offload-activations, compiled blocks would keep ZeRO-3's gathered weights. "
                "Use --backend fsdp, or leave out --compile."
            )
        require_extra("deepspeed", "--backend deepspeed")
        self._engine_config()  # it refuses keys of --deepspeed-config that clash with the switches

    @property
    def _stage(self) -> int:
        return zero_stage(self.config)

    @property
    def _uses_own_checkpoint(self) -> bool:
        selective = self.config.grad_checkpointing == "selective"
        autocast = self.job.model.needs_autocast and self.dtype != torch.float32
        parks = self.config.offload_activations
        return self._stage < 3 and not (self.config.compile or selective or autocast or parks)

    def native_options(self) -> dict[str, Any]:
        if self.config.grad_checkpointing == "none":
            checkpointing = "off"
        elif self._uses_own_checkpoint:
            checkpointing = "deepspeed.checkpointing.non_reentrant_checkpoint"
        else:
            checkpointing = (
                "torch's, as DeepSpeed's lacks stage 3, compiling, selective, autocast and offload"
            )
        config = self._engine_config()
        zero = config["zero_optimization"]
        offloaded = [
            k for k in ("offload_optimizer", "offload_param") if zero[k]["device"] == "cpu"
        ]
        reduction = f"communication_data_type = {config['communication_data_type']}"
        if self._stage > 1 and self.job.accumulation > 1 and self.world.size > 1:
            reduction += ", in every micro-step; --zero-stage 1 reduces once a step"
        return {
            "accumulation": f"gradient_accumulation_steps = {self.job.accumulation}, in fp32",
            "reduction": reduction,
            "precision": "fp16.enabled = true, with our loss scale"
            if config["fp16"]["enabled"]
            else f"bf16.enabled = {str(config['bf16']['enabled']).lower()}",
            "clipping": f"gradient_clipping = {config['gradient_clipping']}",
            "checkpointing": checkpointing,
            "sharding": f"zero_optimization.stage = {self._stage}",
            "offload": " and ".join(offloaded) + " = cpu" if offloaded else "off",
            **({"weights": _ROUNDED_IN_FP32} if self.job.optimizer.rounds else {}),
            "config": config,
        }

    def footprint(self) -> Footprint:
        spec, cuda = self.job.model, self.world.device.type == "cuda"
        zero = ZeroFootprint(Sizes(spec), self._engine_config(), self.dtype, self.world.size, cuda)
        optimizer = self.job.optimizer
        state = optimizer.state_bytes(spec, self.kernels, self.world.size)
        return zero.footprint(state, optimizer.gathers_matrices)

    def _engine_config(self) -> dict[str, Any]:
        cuda = self.world.device.type == "cuda"
        return engine_config(self.config, self.job, self.world.size, cuda)

    def _checkpointer(self) -> Checkpointer | None:
        if self._stage == 3 and self.config.grad_checkpointing == "segments":
            return partial(checkpoint_segment, self.blocks)
        return _own_checkpoint if self._uses_own_checkpoint else None

    def _allocate(self, weights: WeightSource) -> None:
        config, model, spec = self._engine_config(), self.model, self.job.model
        deepspeed = self._start_deepspeed(config)
        self._saved_tensors: AbstractContextManager[Any] = nullcontext()
        if self._stage == 3:
            allocate_partitioned(model, config, self.dtype, self.world.device)
            self._mark_modules(deepspeed)
            self._saved_tensors = WeightViews(self.blocks)
        else:
            allocate_replicated(model, spec, weights, self.dtype, self.world.device)
            separate_lone_weights(self.job.optimizer.groups(spec, model))
        optimizer = Partitions(self.job.optimizer.groups(spec, model))
        with self._allowing_emulated_fp16(deepspeed), redirect_stdout(None):  # it prints its memory
            self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        # Stage 1 in bf16 would join its flat gradients into one more copy of them all.
        self.engine.allreduce_gradients = partial(self.engine.allreduce_gradients, bucket_size=0)
        self._is_step_new = True
        self._build_optimizer(optimizer, weights)

    def _build_optimizer(self, partitions: Partitions, weights: WeightSource) -> None:
        job, world = self.job, self.world
        partitions.split(self.engine, job.model, world)
        partitions.load(weights)
        publish_weights(self.engine, partitions.weights)
        shares = {name: tensor for name, (tensor, _) in partitions.weights.items()}
        groups = job.optimizer.groups_of(job.model, shares)
        sharding = Sharded(partitions.layouts, world.device)
        options = self.kernels, self.config.compile, self.dtype, sharding
        self.optimizer = job.optimizer.build(groups, *options)
        job.optimizer.allocate_state(self.optimizer, parameters_of(self.optimizer))
        partitions.inner = self.optimizer
        self._state = RankState(
            world, partitions.weights, job.optimizer, self.optimizer, self._loss_scale, world.size
        )

    def _start_deepspeed(self, config: dict[str, Any]) -> Any:
        require_process_group(self.world)
        os.environ["DS_ACCELERATOR"] = self.world.device.type
        if self.world.size == 1:  # it takes its device from here
            os.environ["LOCAL_RANK"] = str(self.world.device.index or 0)
        with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds
            import deepspeed
        warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # On a CPU it would spend a minute compiling an operator that training does not use.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if self.world.device.type == "cuda":
            deepspeed.get_accelerator()._torch_pin_memory = pinned_copy
        deepspeed.init_distributed(torch.distributed.get_backend())
        try:
            deepspeed.DeepSpeedConfig(config)
        except (ValueError, AssertionError, TypeError) as error:
            cause = " ".join(str(error).split("For further information")[0].split())
            raise ConfigError(f"DeepSpeed refuses --deepspeed-config: {cause}") from error
        return deepspeed

    @contextmanager
    def _allowing_emulated_fp16(self, deepspeed: Any) -> Iterator[None]:
        """DeepSpeed refuses fp16 on most CPUs and on old cards, where the other backends run it."""
        accelerator = deepspeed.get_accelerator()
        accelerator.is_fp16_supported = lambda: True
        try:
            yield
        finally:
            del accelerator.is_fp16_supported

    def _mark_modules(self, deepspeed: Any) -> None:
        # A leaf is gathered at once, and has no hooks inside it to break a compiled graph.
        deepspeed.utils.set_z3_leaf_modules(self.model, list(set(map(type, self.blocks))))
        if head := self.job.model.head:  # the loss head reads these outside that module's forward
            for parameter in self.model.get_submodule(head).parameters():
                deepspeed.zero.register_external_parameter(self.model, parameter)

    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)
        if self._loss_scale and self._is_step_new:
            self.engine.optimizer.override_loss_scale(self._loss_scale.scale.item())
        self._is_step_new = last
        with self._saved_tensors:
            loss = loss_fn(self.engine)
        # The engine would divide by the accumulation count, and does average over ranks.
        self.engine.backward(loss * self.world.size, scale_wrt_gas=False)

    def step(self, lr: float) -> Update:
        set_learning_rate(self.optimizer, lr)
        self.engine.step()
        norm = torch.as_tensor(self.engine.get_global_grad_norm()).float()
        applied = torch.full((), self.engine.was_step_applied(), device=self.world.device)
        if self._loss_scale:
            self._loss_scale.update(applied)
        return Update(norm, applied)

    @contextmanager
    def inference(self) -> Iterator[Forward]:
        with evaluating(self.engine), self._eagerly():
            yield self.engine

    def close(self) -> None:
        self.engine.destroy()  # its hooks would keep the model alive

    def export_state(self) -> Iterator[tuple[str, Piece]]:
        return self._state.export()

    def import_state(self, state: SavedState) -> None:
        self._state.restore(state)


def _own_checkpoint(function: Callable[..., Any], x: Tensor, *rest: Any, **options: Any) -> Any:
    """DeepSpeed rebuilds its arguments, which would make a plain tuple of the attention context."""
    from deepspeed import checkpointing

    return checkpointing.non_reentrant_checkpoint(lambda x: function(x, *rest, **options), x)
