"""Continues prompts a token at a time, and streams their text."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from mindtrain.errors import ConfigError
from mindtrain.generation.config import SamplingConfig
from mindtrain.kernels.attention import Documents, KVCache
from mindtrain.kernels.linear import linear
from mindtrain.kernels.loss import HeadInputs
from mindtrain.model.gpt import GPT
from mindtrain.seeds import derive_seed
from mindtrain.tokenizer.base import Tokenizer

_UNFINISHED_CHARACTER = "\ufffd"


class Continuation:
    """One prompt's new text. It holds back half a character, and what may start a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str] = ()) -> None:
        self.ids: list[int] = []
        self.text = ""  # This is all that has been streamed so far.
        self.stopped = False  # An end token or a stop string sets this. A length limit does not.
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        # New tokens are decoded after the prompt's end, since some tokenizers drop a leading space.
        self._context = prompt[-8:]
        for size in range(9, 12):  # A start inside a character would garble all bytes after it.
            if tokenizer.decode(self._context).startswith(_UNFINISHED_CHARACTER):
                self._context = prompt[-size:]
        self._start = len(tokenizer.decode(self._context))

    def add(self, token: int) -> str:
        self.ids.append(token)
        text = self._decoded().rstrip(_UNFINISHED_CHARACTER)
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return self._emit(text[: min(places)])
        begun = (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n]))
        return self._emit(text[: len(text) - max(begun, default=0)])

    def finish(self, at_end_token: bool) -> str:
        rest = "" if self.stopped else self._emit(self._decoded().rstrip(_UNFINISHED_CHARACTER))
        self.stopped |= at_end_token
        return rest

    def _decoded(self) -> str:
        return self._tokenizer.decode(self._context + self.ids)[self._start :]

    def _emit(self, text: str) -> str:
        piece = text[len(self.text) :]
        self.text += piece
        return piece


class Generation:
    """Continues one batch of prompts. Each gets the text that it would get alone."""

    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        prompts: Sequence[list[int]],
        config: SamplingConfig,
        ends: Collection[int] = (),
    ) -> None:
        """The tokens in `ends` end a text, as the tokenizer's own end tokens do."""
        self._model, self._config, self._vocabulary = model, config, tokenizer.vocab_size
        self._prompts = [prompt or [tokenizer.eos_id] for prompt in prompts]
        self._ends = {*tokenizer.end_ids, *ends}
        self.continuations = [Continuation(tokenizer, prompt, config.stop) for prompt in prompts]
        longest, limit = max(map(len, self._prompts)), model.config.max_positions
        if longest > limit:
            raise ConfigError(
                f"The prompt has {longest:,} tokens; this model takes {limit:,}. Shorten it"
                + (", or raise --rope-scaling." if model.config.positions == "rope" else ".")
            )

    def run(self) -> list[Continuation]:
        for _ in self.pieces():
            pass
        return self.continuations

    @torch.inference_mode()
    def pieces(self) -> Iterator[tuple[int, str]]:
        """Yields a prompt's index and the next piece of its text."""
        model, config, prompts = self._model, self._config, self._prompts
        device, width = model.embedding.device, max(map(len, prompts))
        limit = model.config.max_positions
        room = [min(config.max_new_tokens, limit + 1 - len(prompt)) for prompt in prompts]
        cache = KVCache(width + max(room))
        generators = [_generator(config.seed) for _ in prompts]
        # Shorter prompts are padded on the left. The model sees the padding as another document.
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device)
        starts = torch.tensor([[width - len(p)] for p in prompts], device=device)
        is_ragged, active = any(len(p) < width for p in prompts), set(range(len(prompts)))
        while active:
            documents = None
            if is_ragged:
                places = cache.length + torch.arange(ids.shape[1], device=device) - starts
                documents = Documents(places.clamp(0, limit - 1), (places >= 0).long())
            logits = model(ids, head=last_logits, kv_cache=cache, documents=documents)["logits"]
            logits = logits[:, : self._vocabulary].float().cpu()  # The model may have more ids.
            chosen = [0] * len(prompts)
            for row in sorted(active):
                text = self.continuations[row]
                penalised = _penalise_repeats(logits[row], prompts[row] + text.ids, config)
                chosen[row] = token = choose_token(penalised, config, generators[row])
                piece = "" if token in self._ends else text.add(token)
                if token in self._ends or text.stopped or len(text.ids) == room[row]:
                    active.remove(row)
                    piece += text.finish(at_end_token=token in self._ends)
                if piece:
                    yield row, piece
            ids = torch.tensor(chosen, device=device)[:, None]

    def remarks(self) -> list[str]:
        """After a run, this warns of texts that went past the length that the model can handle."""
        lengths = [
            len(prompt) + len(text.ids)
            for prompt, text in zip(self._prompts, self.continuations, strict=True)
        ]
        config = self._model.config
        if max(lengths) > config.max_positions:
            return [f"Stopped at this model's limit of {config.max_positions:,} positions."]
        if config.positions == "rope" and max(lengths) > (reach := config.reach):
            return [
                f"That went past the {reach:,} tokens that the model is made for, where its text "
                "gets worse. --rope-scaling 4 stretches the trained length fourfold, by YaRN."
            ]
        return []


def _generator(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else derive_seed(seed))


def last_logits(inputs: HeadInputs) -> dict[str, Tensor]:
    """This head computes logits for the last position only: [rows, vocabulary]."""
    return {"logits": linear(inputs.hidden[:, -1], inputs.weight, inputs.bias)}


def _penalise_repeats(logits: Tensor, ids: list[int], config: SamplingConfig) -> Tensor:
    if (penalty := config.repetition_penalty) != 1:
        seen = torch.tensor(ids)
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    return logits


def choose_token(logits: Tensor, config: SamplingConfig, generator: torch.Generator) -> int:
    if config.temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(config.top_k or len(logits), len(logits)))
    probabilities = ((logits.double() - logits[0]) / config.temperature).softmax(dim=0)
    probabilities[probabilities.cumsum(dim=0) - probabilities >= config.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
