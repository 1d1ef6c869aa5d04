"""An engine with the weights that are being trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from mindtrain.generation.adapters import Adapters
from mindtrain.generation.config import EngineConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.loading import load_for_decoding
from mindtrain.kernels.choice import Kernels
from mindtrain.model.gpt import GPT
from mindtrain.model.spec import ModelSpec
from mindtrain.planning.sampling import cache_tokens, sampler_dtype, sampler_spec, takes_cpu_layout
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.lora import adapted_layers, factors_by_matrix

WholeWeights = Callable[[], Callable[[str, torch.dtype], Tensor]]  # see Backend.whole_weights


class Sampler:
    """The engine lasts for one step's sampling, so its memory is free for the updates.

    It has whole weights, so ranks may finish apart. Where it can, it uses the trainer's own.
    """

    def __init__(
        self,
        trained: ModelSpec,
        lora: LoraConfig,
        weights: WholeWeights,
        tokenizer: Tokenizer,
        place: tuple[torch.device, torch.dtype, Kernels],
        batch: int,
        context: int,
    ) -> None:
        self._trained, self._lora, self._weights = trained, lora, weights
        self._adapted = adapted_layers(trained) if lora.is_enabled else {}
        self.tokenizer, (self._device, self._dtype, self._kernels) = tokenizer, place
        self._config = EngineConfig(batch, context, cache_tokens(batch, context))

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """Entering it is collective."""
        engine = Engine(self._model(), self.tokenizer, self._config)
        try:
            yield engine
        finally:
            self._config = replace(self._config, cuda_graphs=engine.runner.uses_graphs)
            engine.release()

    @torch.no_grad()
    def _model(self) -> GPT:
        spec, whole = sampler_spec(self._trained), self._weights()
        is_laid_out = takes_cpu_layout(self._trained, self._device)

        def weight(name: str, shape: torch.Size) -> Tensor:
            return whole(name, sampler_dtype(spec, name, self._dtype))

        def adapter(name: str) -> Tensor | None:
            return whole(name, torch.float32) if name in self._trained.parameters else None

        model = load_for_decoding(spec, weight, self._device, self._kernels, is_laid_out)
        if self._adapted:  # Merged, a small change would be lost in the base's rounding.
            factors = factors_by_matrix(self._adapted, self._lora, adapter, spec.vocab_size)
            model.adapters = Adapters(model, {None: factors}, self._dtype).to(self._device)
        return model
