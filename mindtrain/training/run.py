"""Run assembly: the one place where the parts meet."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from mindtrain.backends.contract import Backend, Blueprint
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.registry import make_backend
from mindtrain.backends.startup import without_broken_kernels
from mindtrain.backends.world import World
from mindtrain.checkpoint.manifest import Position
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.config import resume as recipe
from mindtrain.config.schema import Config
from mindtrain.console import progress, say
from mindtrain.data.inputs import PreparedData
from mindtrain.data.loading.batch import Batch
from mindtrain.data.loading.loader import evaluation_batches, training_steps
from mindtrain.errors import DataError
from mindtrain.evaluation.config import parse_task
from mindtrain.evaluation.exams import read_exam
from mindtrain.evaluation.questions import Question
from mindtrain.kernels.choice import Kernels, choose_kernels
from mindtrain.model.config import ModelConfig
from mindtrain.model.lora import is_adapter
from mindtrain.model.weights import WeightSource, initial_weight
from mindtrain.objectives.contract import Forward, Objective, Start
from mindtrain.objectives.registry import make_objective
from mindtrain.planning.plan import Plan
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.training import batching, memory
from mindtrain.training.ingredients import Ingredients

Inference = Callable[[], AbstractContextManager[Forward]]


@dataclass(frozen=True)
class Run:
    config: Config
    backend: Backend
    blueprint: Blueprint
    plan: Plan
    objective: Objective
    tokenizer: Tokenizer
    data: PreparedData
    exams: dict[str, list[Question]]
    resumed: Checkpoint | None
    start: Position
    total_steps: int

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.config.train.stop_after or self.total_steps)

    def allocate(self) -> None:
        backend = self.backend
        backend.setup(self.blueprint)
        if self.resumed:
            backend.import_state(self.resumed.state)
        self.start_objective(backend.inference, backend.world, DTYPES[backend.config.precision])

    def start_objective(self, inference: Inference, world: World, dtype: torch.dtype) -> None:
        def sweep(visit: Callable[[Forward, Batch], None]) -> None:
            say("Scoring the data with the first weights, once.")
            size = self.blueprint.micro_batch
            for rows in (self.data.train, self.data.val):
                batches = evaluation_batches(
                    rows, micro_batch=size, rank=world.rank, world_size=world.size
                )
                with inference() as model, progress("scoring", len(rows)) as report:
                    for done, batch in enumerate(batches, 1):
                        visit(model, batch.to(world.device))
                        report(done * size * world.size)

        def kernels_for(model: ModelConfig) -> Kernels:
            work = self.plan.task.workload(model, dtype, self.plan.settings.tf32)
            return choose_kernels(world.hardware, work)

        saved = self.resumed.state if self.resumed else {}
        self.objective.start(
            Start(world.device, dtype, saved, self.data.sequences, sweep, world.sum, kernels_for)
        )

    def batches(self, world: World, micro_batch: int) -> Generator[list[Batch], None, None]:
        train = self.config.train
        return training_steps(
            self.data.train,
            seed=train.seed,
            cursor=self.start.cursor,
            global_batch=batching.global_batch(train),
            micro_batch=micro_batch,
            rank=world.rank,
            world_size=world.size,
            pin_memory=world.device.type == "cuda",
        )


def assemble(config: Config, backend: Backend, resume_from: Path | None = None) -> Run:
    """Prepares the data and checks every setting. Allocates no model."""
    world, resumed = backend.world, Checkpoint(resume_from) if resume_from else None
    given = Ingredients(config, resumed)
    # A tokenizer that must be trained can wait until the settings are sound, and known to fit.
    asked = world.first_rank_first(given.fitted_config)
    config = batching.settle_global_batch(asked, world.size, resumed.manifest if resumed else None)
    if resumed:
        recipe.check_resume(config, resumed)
    else:
        recipe.check_initialisation(config, given.source)
    plan = world.first_rank_first(lambda: memory.plan_of(config, backend.config, world, given))
    backend.native_options(plan.blueprint)  # may refuse
    plan, backend = _with_working_kernels(plan, backend)
    plan, backend = memory.apply_budget(asked, plan, backend)
    if memory.leaves_batch_size_open(asked):
        config = config.changed("train", batch_size=None)

    exams = world.first_rank_first(lambda: _read_exams(config))
    data = world.first_rank_first(lambda: given.corpus.prepare(given.tokenizer, given.kind))
    if len(set(world.gather((data.train.fingerprint, data.val.fingerprint)))) > 1:
        raise DataError("The ranks have read different data. Give every node the same files.")
    if resumed:
        recipe.check_resumed_data(config, data.train.fingerprint, resumed)

    start = resumed.manifest.position if resumed else Position()
    teacher = (given.teacher.model_config, given.teacher.weight) if given.teacher else None
    return Run(
        config=config,
        backend=backend,
        blueprint=replace(plan.blueprint, weights=_first_weights(config, given)),
        plan=plan,
        objective=make_objective(config.objective, config.model, teacher),
        tokenizer=given.tokenizer,
        data=data,
        exams=exams,
        resumed=resumed,
        start=start,
        total_steps=batching.total_steps(config.train, len(data.train), start),
    )


def _with_working_kernels(plan: Plan, backend: Backend) -> tuple[Plan, Backend]:
    workloads = [backend.workload(plan.blueprint)]
    if plan.task.teacher:
        dtype, tf32 = workloads[0].dtype, workloads[0].tf32
        workloads.append(plan.task.workload(plan.task.teacher, dtype, tf32))
    world = without_broken_kernels(backend.world, workloads)
    plan = replace(plan, world=replace(plan.world, hardware=world.hardware))
    return plan, make_backend(backend.config, world)


def _first_weights(config: Config, given: Ingredients) -> WeightSource:
    def weight(name: str, shape: torch.Size) -> Tensor:
        if given.source and not is_adapter(name):
            return given.source.weight(name, shape)
        return initial_weight(config.train.seed, name, shape, config.model.initial_std)

    return given.resumed.stored_weight if given.resumed else weight


def _read_exams(config: Config) -> dict[str, list[Question]]:
    exams: dict[str, list[Question]] = {}
    for task, path in map(parse_task, config.train.tasks):
        files = replace(config.data, paths=(path,), weights=())
        exams[task] = exams.get(task, []) + read_exam(task, files, limit=config.train.task_limit)
        say(f"{task}: {len(exams[task]):,} questions at each evaluation.")
    return exams
