"""The assembled parts of a run."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from mindtrain.backends.base import Backend, evaluating
from mindtrain.backends.world import World
from mindtrain.checkpoint.manifest import Position
from mindtrain.checkpoint.reading import Checkpoint, ModelSource
from mindtrain.checkpoint.tensors import reference_name, weight_key
from mindtrain.console import progress, say
from mindtrain.data.loading.batch import Batch
from mindtrain.data.loading.loader import evaluation_batches, training_steps
from mindtrain.data.prepared import PreparedData
from mindtrain.errors import ConfigError
from mindtrain.evaluation.questions import Question
from mindtrain.kernels.choice import Kernels, choose_kernels
from mindtrain.model.layout import Piece
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource
from mindtrain.objectives.base import Context
from mindtrain.objectives.language_model import Forward, LanguageModel
from mindtrain.objectives.loss import Loss
from mindtrain.optim.schedule import Schedule
from mindtrain.planning.plan import Plan
from mindtrain.rollouts.collector import Collector
from mindtrain.rollouts.sampler import WholeWeights
from mindtrain.seeds import derive_seed
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.tracking.metrics_file import Record, read_metrics
from mindtrain.training.reinforcement import Reinforcement
from mindtrain.transforms.lora import adapters_off, with_new_adapters
from mindtrain.transforms.score_head import with_score_weight
from mindtrain.transforms.storage import frozen_dtype, quantizing


class ScoringStopped(Exception):
    """The run has stopped before its first step."""

    def __init__(self, how: str, is_signalled: bool) -> None:
        super().__init__(how)
        self.how, self.is_signalled = how, is_signalled


class Trained(NamedTuple):
    """The model that is being trained, as an objective's context needs it."""

    model: nn.Module
    inference: Callable[[], AbstractContextManager[Forward]]
    whole_weights: WholeWeights

    @classmethod
    def plain(cls, model: nn.Module) -> "Trained":
        """Of a model that no backend has wrapped or sharded."""

        def weight(name: str, dtype: torch.dtype) -> torch.Tensor:
            return model.get_parameter(name).detach().to(dtype)

        return cls(model, partial(evaluating, model), lambda: weight)


@dataclass
class Run:
    backend: Backend
    plan: Plan  # its micro-batch is lowered if memory runs out
    loss: Loss
    tokenizer: Tokenizer
    data: PreparedData
    exams: dict[str, list[Question]]
    extra_models: dict[str, ModelSource]
    source: ModelSource | None  # of the first weights
    resumed: Checkpoint | None
    seed: int
    start: Position
    schedule: Schedule
    stop_after: int | None
    # These three are what a checkpoint says about the run. The first gives `settings` and
    # `config_yaml`, which change with the schedule.
    describe: Callable[[Schedule], tuple[dict[str, dict[str, Any]], str]]
    components: dict[str, str]
    init_args: dict[str, dict[str, Any]]
    reinforcement: Reinforcement | None = None
    # `allocate` sets these two, for reinforcement learning.
    collector: Collector | None = None
    reference_weights: dict[str, torch.Tensor] = field(default_factory=dict)  # by their saved names
    # `open_run` sets the rest. `verify` has no use for them.
    out_dir: Path = Path()
    history: Path = Path()  # the run folder whose records this run continues
    start_evaluation: Record | None = None  # the one that was due at the step resumed from
    scoring_stopped: ScoringStopped | None = None
    owes_evaluation: bool = False  # the run had stopped between that step's save and evaluation

    def __post_init__(self) -> None:
        self.follow(self.schedule)

    def follow(self, schedule: Schedule) -> None:
        self.schedule, self.total_steps = schedule, schedule.total_steps
        self.stop_at_step = min(self.total_steps, self.stop_after or self.total_steps)
        self.settings, self.config_yaml = self.describe(schedule)

    @property
    def world(self) -> World:
        return self.backend.world

    @property
    def is_already_done(self) -> bool:
        return self.start.step >= self.stop_at_step and not self.owes_evaluation

    def learning_rate(self, step: int) -> float:
        return self.schedule.rate(step)

    def rounding_seed(self, step: int, earlier_updates: int = 0) -> int:
        return derive_seed(self.seed, "rounding", step, *filter(None, [earlier_updates]))

    def loader(
        self, world: World | None = None, micro_batch: int | None = None
    ) -> Generator[list[Batch], None, None]:
        world = world or self.world
        return training_steps(
            self.data.train,
            seed=self.seed,
            cursor=self.start.cursor,
            global_batch=self.plan.global_batch,
            micro_batch=micro_batch or self.plan.micro_batch,
            rank=world.data_rank,
            world_size=world.data_size,
            pin_memory=world.device.type == "cuda",
        )

    def all_batches(self, world: World, start: int = 0) -> Iterator[tuple[Batch, int]]:
        """Yields this rank's share of all rows from `start` on, and how many are then done."""
        say("Scoring the data, once.")
        size, parts, first = self.plan.micro_batch, (self.data.train, self.data.val), 0
        ranks = {"rank": world.data_rank, "world_size": world.data_size}
        with progress("scoring", sum(map(len, parts)), start) as show:
            for rows in parts:
                done = max(0, start - first)
                for batch in evaluation_batches(rows, micro_batch=size, start=done, **ranks):
                    done = min(len(rows), done + size * world.data_size)
                    yield batch.to(world.device), first + done
                    show(first + done)
                first += len(rows)

    def first_weights(self) -> WeightSource:
        """Do not keep the result: for a user's model it holds a whole copy on the host."""
        if self.resumed:
            return self.resumed.stored_weight
        spec = self.plan.model
        weights = self.source.weights if self.source else spec.initial_weights(self.seed)
        weights = quantizing(weights, spec, self.world.device)
        has_adapters = bool(spec.names_with_role("adapter"))
        weights = with_new_adapters(weights, spec, self.seed) if has_adapters else weights
        if spec.has_score_head:  # A critic's head is of no use to a reward model, nor the reverse.
            was = getattr(self.source, "objective", "reward")
            is_same = self.source and was == self.settings["objective"]["name"]
            return with_score_weight(
                weights, self.source.score_weight() if self.source and is_same else None
            )
        return weights

    def export_state(self) -> Iterator[tuple[str, Piece]]:
        """The backend's, and from the first rank, the reference of a KL term."""
        yield from self.backend.export_state()
        for name, weight in self.reference_weights.items() if self.world.rank == 0 else ():
            yield weight_key(name), Piece.whole(weight)

    def allocate(self, adapt: Callable[[Context], Context] = lambda context: context) -> None:
        backend, weights = self.backend, self.first_weights()
        if "model" in self.components and not self.source and self.world.size > 1:
            self._check_ranks_agree(weights)
        backend.setup(weights)
        del weights
        if self.source:
            self.source.load_buffers(backend.model)
        if self.resumed:
            backend.import_state(self.resumed.state)
            if state := self.resumed.state_of("objective"):
                self.loss.objective.load_state_dict(state)

        def kernels_for(spec: ModelSpec, decodes: bool = False) -> Kernels:
            work = self.plan.task.workload(spec, backend.dtype, backend.config.tf32, decodes)
            return choose_kernels(self.world.hardware, work)

        # GracefulStop will wrap `backend.inference`. A user's objective may not be left midway.
        is_own = "objective" not in self.components
        inference = (lambda: backend.inference()) if is_own else backend.inference
        trained = Trained(backend.model, inference, backend.whole_weights)
        context = self.context(trained, self.world, backend.dtype, kernels_for)
        self.loss.objective.start(adapt(context))

    def _check_ranks_agree(self, weights: WeightSource) -> None:
        infos = self.plan.model.parameters.items()
        samples = [
            weights(name, info.shape).flatten()[:4].numpy().tobytes() for name, info in infos
        ]
        if any(other != samples for other in self.world.gather(samples)):
            raise ConfigError(
                "The model's initial weights differ between ranks. Draw them from torch's default "
                "generator, or from the one that `init` is given: those are seeded."
            )

    def context(
        self,
        trained: Trained,
        world: World,
        dtype: torch.dtype,
        kernels_for: Callable[..., Kernels],
    ) -> Context:
        """Loads the objective's extra models, and returns what it may use."""

        @contextmanager
        def language_model() -> Iterator[LanguageModel]:
            with trained.inference() as forward:
                yield LanguageModel(forward)

        def all_batches() -> Iterator[Batch]:
            return (batch for batch, _ in self.all_batches(world))

        def frozen(name: str, spec: ModelSpec) -> LanguageModel:
            if self.reinforcement:
                source = self.reinforcement.reference_weights(spec, self.resumed)
            else:
                source = self.extra_models[name].weight
            weights = quantizing(source, spec, world.device)

            def weight(name: str, shape: torch.Size) -> torch.Tensor:
                return weights(name, shape).to(frozen_dtype(spec, name, dtype))

            model = spec.load(weight, world.device, kernels_for(spec))
            return LanguageModel(model.requires_grad_(False).eval())

        extras = {name: frozen(name, spec) for name, spec in self.plan.task.extra_models}
        data = all_batches, self.data.sequences, world.data_sum, self.data.note
        ranks = world.data_rank, world.data_size, world.data_gather
        context = Context(world.device, self.tokenizer, language_model, extras, *data, *ranks)
        if not self.reinforcement:
            return context

        @contextmanager
        def base_model() -> Iterator[LanguageModel]:
            with adapters_off(trained.model), language_model() as model:
                yield model

        reference: Any = base_model
        if copy := extras.get("reference"):
            reference, weights = (
                partial(nullcontext, copy),
                cast(nn.Module, copy.forward).state_dict(),
            )
            self.reference_weights = {reference_name(name): w for name, w in weights.items()}
        parts = self.plan, self.data, self.tokenizer, world, trained.whole_weights
        self.collector = self.reinforcement.collector(
            *parts, dtype, kernels_for, lambda: self.total_steps
        )
        form = {"row_form": self.plan.row_form, "longest_sample": self.plan.length}
        return replace(context, rollouts=self.collector, reference=reference, **form)  # type: ignore[arg-type]

    def earlier_result(self) -> dict[str, Any]:
        latest = {
            key: value for record in read_metrics(self.history) for key, value in record.items()
        }
        return {
            "out_dir": str(self.history),
            **latest,
            "finished": self.start.step >= self.total_steps,
        }
