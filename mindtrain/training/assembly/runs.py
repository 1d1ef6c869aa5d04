"""From the inputs to a run that is ready for its first step. All of this is collective."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import find_device
from mindtrain.backends.launcher import Launch, expandable_segments
from mindtrain.backends.memory import (
    free_host_memory,
    free_memory,
    hold_memory_under,
    note_model,
    reset_peak_memory,
    reuse_freed_memory,
)
from mindtrain.backends.registry import make_backend, open_world, without_broken_kernels
from mindtrain.backends.world import World
from mindtrain.checkpoint.folders import SCORES, saved_steps
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.config import resume, timed, tuned
from mindtrain.config.schema import Config
from mindtrain.console import quietly, say
from mindtrain.data.loading.rows import CurriculumRows
from mindtrain.data.prepared import PreparedData
from mindtrain.errors import ConfigError, DataError, require_extra
from mindtrain.evaluation.config import parse_task
from mindtrain.evaluation.exams import read_exam
from mindtrain.evaluation.questions import Question
from mindtrain.model.spec import ModelSpec
from mindtrain.objectives.loss import Loss
from mindtrain.optim.schedule import Schedule
from mindtrain.planning import report
from mindtrain.planning.host import refuse_if_beyond_the_machine
from mindtrain.planning.plan import Plan, StateCopy
from mindtrain.planning.speed import guess_rate
from mindtrain.tracking.metrics_file import is_evaluation, read_metrics
from mindtrain.tracking.trackers import check_tracker
from mindtrain.training.assembly import little_data, plans, sizing, vocabulary
from mindtrain.training.assembly.continuation import choose_start, with_schedule
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.assembly.situation import report_unused
from mindtrain.training.assembly.sizing import Speed
from mindtrain.training.assembly.trials import Step, time_a_step
from mindtrain.training.callbacks.base import Callback, CallbackList, is_due
from mindtrain.training.callbacks.checkpointing import Checkpointer
from mindtrain.training.callbacks.divergence import DivergenceGuard
from mindtrain.training.callbacks.evaluation import Evaluator, Sampler
from mindtrain.training.callbacks.logging import Logger
from mindtrain.training.callbacks.milestones import Milestones, Patience
from mindtrain.training.callbacks.pacing import Pacer
from mindtrain.training.callbacks.rollouts import RolloutWatch
from mindtrain.training.callbacks.stopping import GracefulStop, unhurried
from mindtrain.training.description import describe_run, warn_of_length
from mindtrain.training.reference_scores import batches_to_score
from mindtrain.training.reinforcement import Reinforcement
from mindtrain.training.restarts import RestartNote
from mindtrain.training.run import Run, ScoringStopped
from mindtrain.training.run_folder import claim_run_folder


@contextmanager
def open_run(inputs: Inputs, step: Step | None = None) -> Iterator[tuple[Run, list[Callback]]]:
    """Takes the device and the run folder, prepares the data, and allocates the model.

    `step` is what `--train-for` times.
    """
    began = time.monotonic()
    check_tracker(inputs.config.tracking)
    inputs.check_data()
    inputs.check_rewards()
    with (
        ExitStack() as signal_handlers,  # they go last, so that a late signal kills nothing
        expandable_segments(),
        _open_world(inputs) as (settings, world),
        ExitStack() as held,
    ):
        config = inputs.config
        reset_peak_memory()
        _check_ranks_share_a_recipe(config, world)
        note = RestartNote()
        claim = claim_run_folder(config.checkpoint, timed.run_name_of(config), note.read(world))
        folder = world.on_first_rank(lambda: held.enter_context(claim)).verified(world)
        inputs.resumed = Checkpoint(folder.resume_from) if folder.resume_from else None
        pace = sizing.settle(inputs, world, partial(_speed, inputs, settings, world, step))
        run = assemble(inputs, settings, world)
        if not run.resumed:
            world.on_first_rank(lambda: resume.check_restart(folder.path, run.components))
        run.out_dir, run.history = folder.path, folder.history
        _find_start_evaluation(run, config.train.eval_every)
        _report_unused(inputs, "fit", run)
        if run.is_already_done:
            say(
                f"{folder.resume_from} is already at step {run.start.step}: nothing to do. "
                "Raise --train-steps, --epochs or --stop-after to go on."
            )
            yield run, []
            return
        run.plan = replace(run.plan, state_copy=_plan_state_copy(inputs, run))
        say(describe_run(run, folder.path))
        warn_of_length(run, inputs.config.has_chosen_epochs)
        if config.memory.report and world.rank == 0:
            say(f"\n{report.itemised(run.plan)}\n\n{report.modes_table(run.plan)}\n")
        limit = config.train.time_limit_seconds
        deadline = began + limit if limit else None
        callbacks = [
            *inputs.callbacks,
            *([Pacer(pace)] if pace else []),
            *_standard_callbacks(inputs, deadline, signal_handlers),
        ]
        if run.resumed:
            _restore_callbacks(callbacks, run.resumed)
        with report.explaining_out_of_memory(lambda: run.plan):
            try:
                scoring = partial(batches_to_score, run, deadline)
                run.allocate(partial(replace, batches_to_score=scoring))
            except ScoringStopped as stop:
                run.scoring_stopped = stop
            note_model(run.backend.model)
            source = run.resumed.folder if run.resumed else None
            world.on_first_rank(lambda: folder.begin(run.config_yaml, run.start.step, source))
            world.on_first_rank(lambda: inputs.dependencies.keep(folder.path, inputs.other_models))
            note.write(folder.path)
            yield run, callbacks
            if world.rank == 0 and saved_steps(folder.path):  # A checkpoint has them too.
                (folder.path / SCORES).unlink(missing_ok=True)
            run.backend.close()


def _report_unused(inputs: Inputs, command: str, run: Run) -> None:
    device, devices = run.world.device.type, run.world.size
    report_unused(inputs, command, device=device, devices=devices, steps=run.total_steps)


def _open_world(inputs: Inputs) -> AbstractContextManager[tuple[BackendConfig, World]]:
    if inputs.config.train.train_for:
        sizing.imply_switches(inputs, find_device(inputs.config.backend.device, Launch.detect()))
    return open_world(inputs.config.backend)


def _speed(inputs: Inputs, settings: BackendConfig, world: World, step: Step | None) -> Speed:
    """A model that is not tuned gets only its length chosen, which the first steps can correct."""
    rate = guess_rate(world.device, settings.precision) * world.size
    if not (step and tuned.follows_rules(inputs.config)) or inputs.users_model:
        return Speed(rate, None, "a guess, which the first steps will correct")
    trial = partial(time_a_step, inputs, partial(assemble, settings=settings, world=world), step)
    return Speed(rate, trial, sizing.MEASURED)


def _check_ranks_share_a_recipe(config: Config, world: World) -> None:
    train = config.train
    recipes = world.gather((config.model, config.optim, train.seed, train.steps, train.train_for))
    if any(recipe != recipes[0] for recipe in recipes):
        raise ConfigError(
            "The ranks were given different settings, and they train one run. To make each task "
            "of srun or mpirun a run of its own, set WORLD_SIZE=1."
        )


def _standard_callbacks(
    inputs: Inputs, deadline: float | None, signal_handlers: ExitStack
) -> list[Callback]:
    """The order matters: the ranks agree whether to stop, and then log, save and evaluate."""
    config, train, has_rollouts = inputs.config, inputs.config.train, inputs.objective.rollouts
    logger = Logger(config.tracking, also_every=(train.eval_every, config.checkpoint.every))
    checkpointer = Checkpointer(config.checkpoint)
    unhurried(checkpointer)
    shows_text = config.tracking.tracker != "none" and not has_rollouts
    return [
        GracefulStop(deadline, signal_handlers),
        logger,
        *([RolloutWatch(logger.log_sample, config.tracking.log_every)] if has_rollouts else []),
        DivergenceGuard(config.usual_lr(inputs.users_objective)),
        checkpointer,
        *([Patience(train.patience)] if train.patience else []),
        unhurried(Milestones(config.checkpoint, checkpointer)),
        Evaluator(train.eval_every, train.eval_rows),
        *([Sampler(logger.log_sample, config.data.max_seq_len)] if shows_text else []),
    ]


def _plan_state_copy(inputs: Inputs, run: Run) -> StateCopy:
    world, steps = run.world, range(run.start.step + 1, run.stop_at_step)
    free = min(world.gather(free_host_memory() // world.node_size))
    return world.on_first_rank(lambda: plans.state_copy(inputs, run.plan, steps, free))


def _restore_callbacks(callbacks: list[Callback], checkpoint: Checkpoint) -> None:
    named = CallbackList(callbacks).by_name()
    saved = {name.rpartition(".")[0] for name in checkpoint.manifest.files}
    for name in sorted(name for name in saved if name.startswith("callback-")):
        if name in named:
            named[name].load_state_dict(checkpoint.state_of(name))
        else:
            say(f"Warning: this run leaves out {name.replace('-', ' ')}, whose state was saved.")


def _find_start_evaluation(run: Run, every: int) -> None:
    step = run.start.step
    if step > 0 and (step == run.total_steps or is_due(step, every)):
        records = (r for r in read_metrics(run.history) if r["step"] == step and is_evaluation(r))
        run.start_evaluation = run.world.on_first_rank(lambda: next(records, None))
        run.owes_evaluation = run.start_evaluation is None


def assemble(inputs: Inputs, settings: BackendConfig, world: World) -> Run:
    """Checks every setting and prepares the data, but allocates no model."""
    resumed = inputs.resumed
    asked, config, plan = _checked_plan(inputs, settings, world)
    if little_data.may_need_it(inputs) and world.first_rank_first(
        lambda: little_data.suit_to_data(inputs, world.size)
    ):
        with quietly():
            settings = little_data.without_compiling(settings, inputs.config.backend)
            asked, config, plan = _checked_plan(inputs, settings, world)
    components = _component_names(inputs, plan)
    if resumed:
        resume.check_resume(config, components, resumed)
    if config.model.quantize_base != "none" and not (resumed and not inputs.extra_models):
        require_extra("torchao", "--quantize-base", extra="qlora")
    world = _with_working_kernels(plan, world)
    if plan.task.rollouts:
        plan = plans.for_prompts_of(world.first_rank_first(lambda: inputs.data), plan)
    elif plan.task.is_packed and world.hardware.is_cuda:
        plan = plans.for_documents_of(world.first_rank_first(lambda: inputs.data), plan)
    plan = _apply_budget(asked, replace(plan, world=replace(world, hosts=None)), world)
    if plans.leaves_batch_size_open(asked):  # a resume chooses again, for its own devices
        config = config.changed("train", batch_size=None)

    if plan.settings.grad_checkpointing not in ("none", plan.backend.config.grad_checkpointing):
        say("With these switches, every block is recomputed whole: --grad-checkpointing block.")

    exams = world.first_rank_first(lambda: _read_exams(config))
    data = world.first_rank_first(lambda: inputs.data)
    if data.curriculum:
        easy = config.data.curriculum_steps * plan.global_batch
        data = replace(data, train=CurriculumRows(data.curriculum, easy, data.train))
    if len(set(world.gather((data.train.fingerprint, data.val.fingerprint)))) > 1:
        raise DataError("The ranks have read different data. Give every node the same files.")
    start = choose_start(config, data.train, resumed, world)

    def describe(schedule: Schedule) -> tuple[dict[str, dict[str, Any]], str]:
        saved = with_schedule(start.config, schedule)
        notes = resume.python_parts_note(saved, components) + start.notes
        return saved.saved_settings(), saved.to_yaml() + notes

    return Run(
        backend=make_backend(plan.settings, world, plan.job),
        plan=plan,
        loss=Loss(inputs.objective, plan.model),
        tokenizer=vocabulary.as_trained(inputs.tokenizer, data),
        data=data,
        exams=exams,
        extra_models=inputs.extra_models,
        source=start.checkpoint or inputs.source,
        resumed=start.checkpoint,
        seed=config.train.seed,
        start=start.position,
        schedule=start.schedule,
        stop_after=config.train.stop_after,
        describe=describe,
        components=components,
        init_args=config.saved_init_args(),
        reinforcement=_reinforcement(config, inputs, data),
    )


def _checked_plan(
    inputs: Inputs, settings: BackendConfig, world: World
) -> tuple[Config, Config, Plan]:
    """Returns the config as it was asked for, that with its global batch, and the plan."""
    resumed = inputs.resumed
    asked = world.first_rank_first(inputs.completed_config)
    config = plans.with_global_batch(asked, world.size, resumed.manifest if resumed else None)
    if not resumed:
        plans.check_start(config, inputs)
    plan = world.first_rank_first(lambda: plans.make_plan(config, inputs, settings, world))
    make_backend(plan.settings, world, plan.job).validate()
    return asked, config, plan


def _reinforcement(config: Config, inputs: Inputs, data: PreparedData) -> Reinforcement | None:
    if not inputs.objective.rollouts:
        return None
    first, seed = config.checkpoint.init_from, config.train.seed
    parts = Reinforcement(inputs.rewards, inputs.toolbox, config.model.lora, first, seed)
    parts.check(data)
    return parts


def _component_names(inputs: Inputs, plan: Plan) -> dict[str, str]:
    names = {
        "model": inputs.users_model and plan.model.name,
        "objective": inputs.users_objective and type(inputs.objective).__name__,
        "optimizer": inputs.users_optimizer and plan.optimizer.name,
    }
    return {part: name for part, name in names.items() if name}


def _with_working_kernels(plan: Plan, world: World) -> World:
    own = plan.backend.workload
    extras = [plan.task.workload(spec, own.dtype, own.tf32) for _, spec in plan.task.extra_models]
    if plan.task.rollouts:
        extras.append(plan.task.workload(plan.model, own.dtype, own.tf32, decodes=True))
    return without_broken_kernels(world, [own, *extras])


def _apply_budget(asked: Config, plan: Plan, world: World) -> Plan:
    reuse_freed_memory(world.device, sparingly=plan.is_lean)
    if asked.memory.budget is None:
        refuse_if_beyond_the_machine(plan)
        return plan
    free = min(world.gather(free_memory(world)))

    def choose() -> tuple[dict[str, Any], tuple[int, int, int]]:
        chosen, budget = plans.fit_to_budget(asked, plan, free)
        sizes = budget or 0, chosen.peak_bytes, chosen.runtime_bytes
        return {k: getattr(chosen, k) for k in ("settings", "micro_batch", "rollout_batch")}, sizes

    choices, sizes = world.on_first_rank(choose)
    hold_memory_under(world.device, *sizes)
    return replace(plan, **choices)


def _read_exams(config: Config) -> dict[str, list[Question]]:
    exams: dict[str, list[Question]] = {}
    for task, path in map(parse_task, config.train.tasks):
        files = replace(config.data, paths=(path,), weights=())
        exams[task] = exams.get(task, []) + read_exam(task, files, limit=config.train.task_limit)
        say(f"{task}: {len(exams[task]):,} questions at each evaluation.")
    return exams


@contextmanager
def open_trial_run(inputs: Inputs) -> Iterator[Run]:
    """For `verify`: a run with no folder and no dropout, whose model is not yet allocated."""
    inputs.check_data()
    inputs.check_rewards()
    if inputs.config.model.dropout:
        say("Dropout is off here: its masks depend on how a batch is divided.")
    inputs.config = inputs.config.fixing("model", dropout=0.0)
    if spec := inputs.users_model:
        inputs.users_model = spec.configured(0, _without_dropout)
    with expandable_segments(), _open_world(inputs) as (settings, world):
        sizing.settle(inputs, world, partial(_speed, inputs, settings, world, None))
        run = assemble(inputs, settings, world)
        _report_unused(inputs, "verify", run)
        yield run


def _without_dropout(model: nn.Module, spec: ModelSpec) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
