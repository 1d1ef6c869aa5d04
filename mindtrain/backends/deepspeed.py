"""DeepSpeed ZeRO, stages 1 to 3."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.contract import Backend, Blueprint, StepResult
from mindtrain.backends.deepspeed_config import engine_config, zero_stage
from mindtrain.backends.deepspeed_state import ZeroState
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.footprint import Footprint, Sizes
from mindtrain.backends.process_group import require_process_group
from mindtrain.backends.transforms import evaluating, recompute_and_compile
from mindtrain.backends.zero3_segments import checkpoint_segment
from mindtrain.backends.zero3_views import WeightViews
from mindtrain.checkpoint import keys
from mindtrain.errors import ConfigError, require_extra
from mindtrain.model.gpt import GPT
from mindtrain.model.weights import load_model, parameter_shapes
from mindtrain.objectives.contract import Forward
from mindtrain.optim.optimizers import make_optimizer, parameter_groups


class DeepSpeedBackend(Backend):
    def check(self) -> None:
        self._refuse_sharding_switches(but=("zero_stage", "offload", "deepspeed_config"))
        self._refuse_mps()
        self._stage = zero_stage(self.config)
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
        require_extra("deepspeed", "--backend deepspeed")

    @property
    def _uses_own_checkpoint(self) -> bool:
        selective = self.config.grad_checkpointing == "selective"
        return self._stage < 3 and not (self.config.compile or selective)

    def native_options(self, blueprint: Blueprint) -> dict[str, Any]:
        self._refuse_8bit_state(blueprint)
        self._refuse_muon(blueprint)
        self._refuse_unfit_for_fp8(blueprint)
        if self.config.grad_checkpointing == "none":
            checkpointing = "off"
        elif self._uses_own_checkpoint:
            checkpointing = "deepspeed.checkpointing.non_reentrant_checkpoint"
        else:
            checkpointing = "torch's, as DeepSpeed's cannot do stage 3, compiling or selective"
        config = self._engine_config(blueprint)
        zero = config["zero_optimization"]
        offloaded = [
            k for k in ("offload_optimizer", "offload_param") if zero[k]["device"] == "cpu"
        ]
        return {
            "accumulation": f"gradient_accumulation_steps = {blueprint.accumulation}, in fp32",
            "precision": "fp16.enabled = true, with our loss scale"
            if config["fp16"]["enabled"]
            else f"bf16.enabled = {str(config['bf16']['enabled']).lower()}",
            "clipping": f"gradient_clipping = {config['gradient_clipping']}",
            "checkpointing": checkpointing,
            "sharding": f"zero_optimization.stage = {self._stage}",
            "offload": " and ".join(offloaded) + " = cpu" if offloaded else "off",
            "config": config,
        }

    def footprint(self, blueprint: Blueprint) -> Footprint:
        sizes, width = Sizes.of(blueprint.model), DTYPES[self.config.precision].itemsize
        stage, offload, shard = self._stage, self.config.offload, sizes.trained / self.world.size
        bucket = self._engine_config(blueprint)["zero_optimization"]["reduce_bucket_size"]
        weights = width * sizes.total / (self.world.size if stage == 3 else 1)
        gradients, persistent = 4 * shard, 4 * shard if stage == 3 else 0
        if stage == 1 and offload == "none":  # in bf16, beside an fp32 sum
            gradients = (4 if width == 4 else 6) * sizes.trained
            persistent = 0 if width == 4 else gradients
        buffers = 2 * 4 * bucket + (width * (sizes.root + 3 * sizes.block) if stage == 3 else 0)
        # A tensor above the bucket's size is reduced by itself, through an fp32 copy.
        late = max(buffers + (width + 4) * sizes.largest, 4 * shard if stage < 3 else 0)
        on_host = {"none": 0, "optimizer": 16 * shard, "all": 16 * shard + weights}[offload]
        if offload != "none":
            # Below stage 3, the fp32 sum of bf16 gradients stays on the device.
            persistent = 4 * shard if stage < 3 and width == 2 else 0
            gradients = persistent + (width * sizes.trained if stage == 1 else 0)
            late = buffers + (width + 4) * sizes.largest
        return Footprint(
            weights=0 if offload == "all" else weights,
            gradients=gradients,
            optimizer=12 * shard if offload == "none" else 0,  # with the master weights
            persistent_gradients=persistent,
            buffers=buffers,
            late_buffers=late,
            host=on_host + 4 * (sizes.total - sizes.trained),
            runtime=100 * 2**20,
            sharded=True,
            casts_weights=True,
        )

    def _engine_config(self, blueprint: Blueprint) -> dict[str, Any]:
        cuda = self.world.device.type == "cuda"
        return engine_config(self.config, blueprint, self.world.size, cuda)

    def setup(self, blueprint: Blueprint) -> None:
        config = self._engine_config(blueprint)
        deepspeed = self._start_deepspeed(config)
        if self._stage == 3:
            model = self._partitioned_model(deepspeed, blueprint, config)
        else:
            model = load_model(
                blueprint.model, blueprint.weights, self.world.device, self.kernels(blueprint)
            )
        own = partial(_own_checkpoint, deepspeed) if self._uses_own_checkpoint else None
        if self._stage == 3 and self.config.grad_checkpointing == "segments":
            own = partial(checkpoint_segment, model)
        recompute_and_compile(model, self.config, self.compiler, own)
        self._saving: AbstractContextManager[Any] = (
            WeightViews(model) if self._stage == 3 else nullcontext()
        )
        groups = parameter_groups(blueprint.optim, model.named_parameters(), matrices={})
        optimizer = make_optimizer(blueprint.optim, groups)
        with self._allowing_emulated_fp16(deepspeed):
            self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self._loss_scale, self._is_step_new = self._make_loss_scale(blueprint), True
        shapes = parameter_shapes(blueprint.model)
        self._state = ZeroState(self.engine, self.world)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                if self.world.rank == 0:  # the engine keeps no master copy of these
                    self._state.frozen[name] = blueprint.weights(name, shapes[name])
            elif self.config.precision != "fp32":  # its master weights are copies of rounded ones
                self._state.set_master_weight(parameter, blueprint.weights(name, shapes[name]))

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

    def _partitioned_model(self, deepspeed: Any, blueprint: Blueprint, config: Any) -> GPT:
        remote = "cpu" if self.config.offload == "all" else None
        with deepspeed.zero.Init(config_dict_or_path=config, remote_device=remote):
            model = GPT(blueprint.model, self.kernels(blueprint))
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                if self.world.rank == 0:
                    parameter.detach().copy_(blueprint.weights(name, parameter.shape))
        # One gather a block, and no hooks inside it to break a compiled graph.
        deepspeed.utils.set_z3_leaf_modules(model, [type(model.blocks[0])])
        return model

    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)
        if self._loss_scale and self._is_step_new:
            self.engine.optimizer.override_loss_scale(self._loss_scale.scale.item())
        self._is_step_new = last
        with self._saving:
            loss = loss_fn(self.engine)
        # The engine would divide by the accumulation count, and does average over ranks.
        self.engine.backward(loss * self.world.size, scale_wrt_gas=False)

    def step(self, lr: float) -> StepResult:
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        self.engine.step()
        norm = torch.as_tensor(self.engine.get_global_grad_norm()).float()
        applied = torch.full((), self.engine.was_step_applied(), device=self.world.device)
        if self._loss_scale:
            self._loss_scale.update(applied)
        return StepResult(norm, applied)

    @contextmanager
    def inference(self) -> Iterator[Forward]:
        with evaluating(self.engine, self.config):
            yield self.engine

    def export_state(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._state.export()
        if self._loss_scale:
            yield keys.LOSS_SCALE, self._loss_scale.state()

    def import_state(self, state: Mapping[str, Tensor]) -> None:
        self._state.restore(state)
        if self._loss_scale and keys.LOSS_SCALE in state:
            self._loss_scale.restore(state[keys.LOSS_SCALE])


def _own_checkpoint(deepspeed: Any, function: Callable[..., Any], x: Tensor, *context: Any) -> Any:
    """DeepSpeed rebuilds its arguments, which would make a plain tuple of the attention context."""
    return deepspeed.checkpointing.non_reentrant_checkpoint(lambda x: function(x, *context), x)
