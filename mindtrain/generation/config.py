"""How text is sampled, and what the engine may use."""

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
    presence_penalty: float = setting(0.0, "is taken from the logit of each token written so far")
    frequency_penalty: float = setting(0.0, "the same, for each time that it was written")
    ignore_eos: bool = setting(False, "write on past the model's end tokens")

    def __post_init__(self) -> None:
        check_fields(self, "sampling")


@dataclass(frozen=True)
class EngineConfig:
    max_batch: int = 32  # sequences in one pass
    context: int | None = None  # of a prompt with its continuation; default: the model's reach
    cache_tokens: int | None = None  # default: enough for a full batch, as far as memory allows
    pass_tokens: int | None = None  # A longer prompt takes several passes, beside others' decoding.
    cuda_graphs: bool = True
