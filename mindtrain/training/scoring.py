"""A stored model's score on any data that `fit` takes, as a run's own evaluation gives it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from mindtrain.backends.devices import choose_device
from mindtrain.backends.registry import without_broken_kernels
from mindtrain.backends.world import World
from mindtrain.checkpoint.reading import ModelSource
from mindtrain.data.chat.packing import PackedRows
from mindtrain.data.chat.tools import Toolbox
from mindtrain.data.loading.batch import Batch
from mindtrain.data.loading.loader import evaluation_batches
from mindtrain.data.loading.rows import RowSet
from mindtrain.data.prepare import Corpus, Kind
from mindtrain.data.prepared import PreparedData
from mindtrain.errors import ConfigError
from mindtrain.evaluation.held_out import held_out_scores
from mindtrain.evaluation.replies import reply_scores
from mindtrain.generation.config import EngineConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.loading import Loader
from mindtrain.kernels.choice import Kernels, choose_kernels
from mindtrain.model.config import pad_to_tile
from mindtrain.model.spec import ModelSpec
from mindtrain.objectives.base import Context, Objective
from mindtrain.objectives.episodes import summarise
from mindtrain.objectives.language_model import LanguageModel
from mindtrain.objectives.loss import Loss
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.rollouts.collector import Collector, open_rewards
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.training.assembly.vocabulary import for_kind
from mindtrain.transforms.score_head import with_score_head, with_score_weight

_SHORTEST_ROW = 512  # Examples are packed into rows of this length, or of the longest one's.


@dataclass
class Scorer:
    source: ModelSource
    tokenizer: Tokenizer
    corpus: Corpus
    kind: Kind
    device: str
    batch_size: int
    limit: int | None  # of a text's rows, or of the examples

    def __post_init__(self) -> None:
        self.tokenizer = for_kind(self.tokenizer, self.kind, self.corpus, self.source)

    def loss(self, objective: Objective, reference: ModelSource | None = None) -> dict[str, Any]:
        data = self._prepare(reads_ends=objective.has_score_head)
        rows, spec, weights = self._rows(data), self.source.spec, self.source.weights
        if reference:  # It is gone before the model is loaded.
            objective.start(self._context(data, rows, reference))
        if objective.has_score_head:
            spec = with_score_head(spec)
            weights = with_score_weight(weights, self.source.score_weight())
        model = spec.load(weights, self._world.device, self._kernels(spec)).eval()
        limit = self.limit if self.kind == "text" else None
        with torch.no_grad():
            loss = Loss(objective, spec)
            scores = held_out_scores(
                model, loss, rows, self.tokenizer, self._world, self.batch_size, limit
            )
        return scores | _size_of(rows)

    @torch.no_grad()
    def replies(self) -> dict[str, Any]:
        data = self._prepare()
        rows, model = self._rows(data), self._language_model(self.source)
        label_of: Callable[[int], bool] | None = None
        if self.kind == "labelled":
            label_of = lambda number: data.note(number)["label"]  # noqa: E731
        sizes = self._world.device, min(self.batch_size, len(rows))
        return reply_scores(model, rows, self.tokenizer, *sizes, label_of) | _size_of(rows)

    def rewards(self, config: PolicyConfig, seed: int) -> dict[str, Any]:
        rewards = open_rewards(config)
        toolbox = Toolbox(config.tools, config.call_timeout) if config.tools else None
        data = self._prepare(tools=toolbox.schemas if toolbox else ())
        prompts = range(data.sequences)[: self.limit]
        for reward, _ in rewards.values():
            for number in prompts:
                reward.check(data.note(number))
            reward.load(self._world.device, torch.float32, self._kernels)
        context = data.longest_example + config.max_new_tokens
        model = Loader(self.device, "fp32").load(self.source)
        engine = Engine(model, self.tokenizer, EngineConfig(4 * self.batch_size, context))
        sampler: Any = _LoadedSampler(self.tokenizer, partial(nullcontext, engine))
        collector = Collector(config, rewards, toolbox, sampler, data, self._world, seed, lambda: 1)
        return summarise(collector.held_out(prompts, step=0)) | {"n": len(prompts)}

    @cached_property
    def _world(self) -> World:
        return World(choose_device(self.device))

    def _kernels(self, spec: ModelSpec) -> Kernels:
        work = replace(spec.workload(torch.float32), is_packed=self.kind != "text")
        return choose_kernels(without_broken_kernels(self._world, [work]).hardware, work)

    def _language_model(self, source: ModelSource) -> LanguageModel:
        return LanguageModel(source.model(self._world.device, self._kernels(source.spec)))

    def _prepare(self, **options: Any) -> PreparedData:
        return self.corpus.prepare(self.tokenizer, self.kind, hold_out=False, **options)

    def _rows(self, data: PreparedData) -> RowSet:
        if self.kind == "text":
            return data.train
        stored = data.stores[0]
        length = min(data.train.length, max(_SHORTEST_ROW, pad_to_tile(int(stored.room.max()))))
        chosen = np.arange(len(stored))[: self.limit]
        return PackedRows(stored, chosen, length, self.tokenizer.eos_id, packing=True)

    def _context(self, data: PreparedData, rows: RowSet, reference: ModelSource) -> Context:
        if not reference.tokenizer().has_tokens_of(self.tokenizer):
            raise ConfigError(f"{reference.name} has another tokenizer. Name another --reference.")
        device = self._world.device

        def batches() -> Iterator[Batch]:
            size = min(self.batch_size, len(rows))
            found = evaluation_batches(rows, micro_batch=size, rank=0, world_size=1)
            return (batch.to(device) for batch in found)

        @contextmanager
        def inference() -> Iterator[LanguageModel]:
            with torch.no_grad():
                yield self._language_model(reference)

        sequences = data.sequences, self._world.data_sum, data.note
        return Context(device, self.tokenizer, inference, {}, batches, *sequences)


@dataclass(frozen=True)
class _LoadedSampler:
    """In place of a run's, which loads the model again for each step."""

    tokenizer: Tokenizer
    engine: Callable[[], Any]


def _size_of(rows: RowSet) -> dict[str, int]:
    return {"n": rows.count} if isinstance(rows, PackedRows) else {}
