"""The settings of reinforcement learning. Their keys are in the objective's section."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from mindtrain.errors import ConfigError
from mindtrain.fields import setting

VERIFIERS = ("exact", "gsm8k", "contains", "format")
_WEIGHTED = re.compile(r"(.+?)[=:]([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.S)


def parse_reward(entry: str) -> tuple[str, float]:
    """Returns the name and the weight of `NAME` or `NAME=WEIGHT`."""
    name, weight = found.groups() if (found := _WEIGHTED.fullmatch(entry)) else (entry, "1")
    if not math.isfinite(float(weight)):
        raise ConfigError(f"The weight of --reward {name} must be a finite number.")
    return name, float(weight)


@dataclass(frozen=True)
class PolicyConfig:
    rewards: tuple[str, ...] = setting(
        (),
        f"grpo, ppo: {', '.join(VERIFIERS)}, FILE.py:FUNCTION or a reward model; repeat it for a "
        "sum, and weight one as in format=0.2",
        path=True,
    )
    group_size: int | None = setting(None, "samples for each prompt; default: 8", at_least=1)
    max_new_tokens: int = setting(
        256, "the most tokens in a sample, with its tools' results", at_least=1
    )
    temperature: float = setting(1.0, "of the samples, and so of their probabilities", above=0)
    top_p: float = setting(
        1.0, "sample from this much probability; below 1 it biases the gradient", above=0, at_most=1
    )
    eval_temperature: float = setting(0.0, "for the held-out prompts; 0 is greedy", at_least=0)
    tools: tuple[str, ...] = setting(
        (), "functions that the model may call: FILE.py:FUNCTION, or FILE.py for all", path=True
    )
    max_turns: int = setting(4, "the model's turns in a sample, with tools", at_least=1)
    call_timeout: float = setting(
        60.0, "seconds for a tool's call, and for a reward function's on one group", above=0
    )
    rollout_batch: int | None = setting(
        None, "samples that a device writes at a time; default: up to 256, or what fits", at_least=1
    )
    samples_per_pass: int | None = setting(
        None, "splits a micro-batch further, for groups too large for it; same result", at_least=1
    )
    policy_loss: Literal["dapo", "grpo", "dr_grpo", "cispo", "gspo"] = setting(
        "dapo", "grpo: the variant of its loss"
    )
    kl_coef: float | None = setting(
        None, "holds the model to its first weights; default: 0, with ppo 0.02", at_least=0
    )
    clip: float | None = setting(
        None, "how far the ratio to the sampled policy may fall; default: by the loss", above=0
    )
    clip_high: float | None = setting(
        None, "how far it may rise; with cispo, its cap; default: by the loss", above=0
    )
    scale_advantages: bool | None = setting(
        None, "divide them by their spread; default: unless the loss is dr_grpo"
    )
    entropy_coef: float = setting(0.0, "a bonus for the policy's entropy", at_least=0)
    rollout_epochs: int | None = setting(
        None, "passes over each step's samples; default: 1, with ppo 2", at_least=1
    )
    minibatch_size: int | None = setting(
        None, "samples in an update; default: all of the step's", at_least=1
    )
    target_kl: float | None = setting(
        None, "a step's updates end once the policy is this far from the sampled one", above=0
    )
    skip_flat_groups: bool = setting(
        False, "grpo: groups whose rewards are all equal count for nothing in the loss's mean"
    )
    mask_truncated: bool = setting(False, "learn nothing from samples that were cut off")
    normalize_rewards: bool = setting(
        True, "ppo: centre them for each prompt, and scale a spread above 1 down to 1"
    )
    gamma: float = setting(1.0, "ppo: the discount for each token", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "ppo: GAE's decay for each token", at_least=0, at_most=1)
    value_coef: float = setting(0.1, "ppo: the weight of the value head's loss", at_least=0)
    value_clip: float = setting(0.2, "ppo: how far a value may move in a step", above=0)

    def samples_at_a_time(self, prompts: int, ranks: int = 1) -> int:
        """Returns the rows of a micro-batch of so many prompts."""
        rows = prompts * (self.group_size or 1)
        share = math.ceil((self.minibatch_size or rows * ranks) / ranks)
        return min(rows, share, self.samples_per_pass or rows)
