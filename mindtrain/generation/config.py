"""How text is sampled."""

from dataclasses import dataclass

from mindtrain.fields import check_fields, setting


@dataclass(frozen=True)
class SamplingConfig:
    max_new_tokens: int = setting(200, "the most tokens to add", at_least=1)
    temperature: float = setting(0.8, "0 is greedy", at_least=0)
    top_k: int = setting(0, "sample from the k likeliest tokens; 0: all", at_least=0)
    top_p: float = setting(0.95, "sample from this much probability", above=0, at_most=1)
    repetition_penalty: float = setting(1.0, "above 1, tokens seen so far are less likely", above=0)
    stop: tuple[str, ...] = setting((), "end before this text; repeat it for several")
    seed: int | None = setting(None, "default: another text each time")

    def __post_init__(self) -> None:
        check_fields(self, "sampling")
