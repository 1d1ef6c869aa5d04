"""The stages, the most valuable first. Each module's `cases(device)` gives its cases in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    name: str
    module: str
    share: float  # of the time that is left, against the later stages' shares
    purpose: str
    ranks: int = 1


STAGES = tuple(
    Stage(name, f"{__name__}.{name}", *rest)
    for name, *rest in (
        ("fit", 7, "fit, generate and resume, by the real commands"),
        ("gradients", 6, "losses, gradients and updates against fp32 on the CPU"),
        ("plan", 2, "the planned memory against the allocator's peak"),
        ("engine", 2, "the inference engine against fp32 on the CPU, and its speed"),
        ("reinforcement", 2, "GRPO and PPO: the sampler against the trainer, and a resume"),
        ("speed", 5, "tokens per second beside the peers"),
        ("profile", 1, "where one steady step spends its time"),
        ("ranks", 2, "`verify` for each backend, on two ranks unless there is only one card", 2),
        ("recipe", 6, "`--train-for` against MiniMind's recipe, in a third of its time"),
        ("full_3b", 2, "`rtx3090-3b.yaml`: its numbers, memory and speed"),
        ("full_8b", 3, "`rtx3090-8b.yaml`: its numbers, memory and speed"),
        ("qlora", 3, "`rtx3090-qlora.yaml`: its numbers, memory and speed"),
    )
)
