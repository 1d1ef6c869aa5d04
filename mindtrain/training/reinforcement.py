"""The parts that only a run of reinforcement learning has."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mindtrain.backends.world import World
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.data.chat.tools import Toolbox
from mindtrain.data.prepared import PreparedData
from mindtrain.errors import CheckpointError
from mindtrain.interop.sources import open_source
from mindtrain.kernels.choice import Kernels
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource
from mindtrain.planning.plan import Plan
from mindtrain.rollouts.collector import Collector, Weighted
from mindtrain.rollouts.sampler import Sampler, WholeWeights
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.transforms.config import LoraConfig


@dataclass(frozen=True)
class Reinforcement:
    rewards: dict[str, Weighted]
    toolbox: Toolbox | None
    lora: LoraConfig
    init_from: str | None
    seed: int

    def check(self, data: PreparedData) -> None:
        """A prompt that cannot be scored should stop the run now, and not hours later."""
        for note in map(data.note, range(data.sequences)):
            for reward, _ in self.rewards.values():
                reward.check(note)

    def summary(self, plan: Plan, data: PreparedData, devices: str) -> dict[str, str]:
        """Returns the lines of a run's summary that differ from another objective's."""
        config = plan.task.rollouts
        assert config
        is_chat = "think" in data.note(0)
        form = "in the chat template" if is_chat else "continued as plain text"
        tools = f", with the tools {', '.join(self.toolbox.names)}" if self.toolbox else ""
        rewards = (f"{w:g} × {r.name}".removeprefix("1 × ") for r, w in self.rewards.values())
        updates = (config.rollout_epochs or 1) * math.ceil(
            plan.samples / (config.minibatch_size or plan.samples)
        )
        loss = "PPO" if plan.model.has_score_head else f"GRPO with the {config.policy_loss} loss"
        return {
            "data": f"{len(data.train):,} prompts to train on, {len(data.val):,} held out, "
            + form
            + tools,
            "batch": f"{plan.global_batch} prompts (batch {plan.micro_batch} × accumulation "
            f"{plan.accumulation} × {devices}) × {config.group_size} samples of up to "
            f"{config.max_new_tokens} tokens, at temperature {config.temperature:g}",
            "reward": " + ".join(rewards),
            "policy": f"{loss}, {updates} update(s) a step, KL weight {config.kl_coef:g}",
        }

    def collector(
        self,
        plan: Plan,
        data: PreparedData,
        tokenizer: Tokenizer,
        world: World,
        weights: WholeWeights,
        dtype: torch.dtype,
        kernels_for: Callable[..., Kernels],
        total_steps: Callable[[], int],
    ) -> Collector:
        assert plan.task.rollouts
        for reward, _ in self.rewards.values():
            reward.load(world.device, dtype, kernels_for)
        place = world.device, dtype, kernels_for(plan.model, decodes=True)
        sizes = plan.sampled_at_a_time, plan.length
        sampler = Sampler(plan.model, self.lora, weights, tokenizer, place, *sizes)
        parts = plan.task.rollouts, self.rewards, self.toolbox, sampler
        return Collector(*parts, data, world, self.seed, total_steps)

    def reference_weights(self, spec: ModelSpec, resumed: Checkpoint | None) -> WeightSource:
        """A checkpoint has its own copy, unless its run has had no KL term so far."""
        if resumed and (saved := resumed.reference_weights()):
            return saved
        try:
            return (
                open_source(self.init_from).weight
                if self.init_from
                else spec.initial_weights(self.seed)
            )
        except CheckpointError as error:
            raise CheckpointError(
                f"The KL term needs the run's first weights: {error} Restore them, or give "
                "--kl-coef 0."
            ) from None
