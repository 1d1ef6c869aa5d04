"""Run assembly: the one place where the parts meet."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mindtrain.backends.contract import Backend, Blueprint
from mindtrain.backends.world import World
from mindtrain.checkpoint.manifest import Position
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.console import say
from mindtrain.data.batch import Batch
from mindtrain.data.loader import training_steps
from mindtrain.data.prepare import PreparedData, obtain_tokenizer, prepare
from mindtrain.data.tokenizer import Tokenizer
from mindtrain.errors import DataError
from mindtrain.model.config import pad_to_tile
from mindtrain.model.weights import initial_weight
from mindtrain.objectives.contract import Objective
from mindtrain.objectives.language import LanguageModelling
from mindtrain.planning.plan import Plan
from mindtrain.training import batching, memory, recipe
from mindtrain.training.config import Config


@dataclass(frozen=True)
class Run:
    config: Config
    backend: Backend
    blueprint: Blueprint
    plan: Plan
    objective: Objective
    tokenizer: Tokenizer
    data: PreparedData
    resumed: Checkpoint | None
    start: Position
    total_steps: int

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.config.train.stop_after or self.total_steps)

    def allocate(self) -> None:
        self.backend.setup(self.blueprint)
        if self.resumed:
            self.backend.import_state(self.resumed.state)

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
    world, init_from = backend.world, config.checkpoint.init_from
    resumed = Checkpoint(resume_from) if resume_from else None
    source = resumed or (Checkpoint.find(init_from) if init_from else None)

    def choose_tokenizer() -> Tokenizer:
        return world.first_rank_first(lambda: _choose_tokenizer(config, source))

    # One that must be trained can wait until the settings are known to be sound, and to fit.
    tokenizer = choose_tokenizer() if source or config.data.tokenizer else None
    if tokenizer:
        config = fit_vocabulary(config, tokenizer, source)
    asked = config
    config = batching.settle_global_batch(config, world.size, resumed.manifest if resumed else None)
    if resumed:
        recipe.check_resume(config, resumed)
    elif source:
        recipe.check_initialisation(config, source)
        config = config.changed("checkpoint", init_from=str(source.folder))  # its run may go on
    plan = memory.plan_of(config, backend.config, world)
    backend.native_options(plan.blueprint)  # may refuse
    plan, backend = memory.apply_budget(asked, plan, backend)
    if memory.leaves_batch_size_open(asked):
        config = config.changed("train", batch_size=None)

    tokenizer = tokenizer or choose_tokenizer()
    data = world.first_rank_first(lambda: prepare(config.data, tokenizer))
    if len(set(world.gather((data.train.fingerprint, data.val.fingerprint)))) > 1:
        raise DataError("The ranks have read different data. Give every node the same files.")
    if resumed:
        recipe.check_resumed_data(config, data.train.fingerprint, resumed)

    start = resumed.manifest.position if resumed else Position()
    fresh = partial(initial_weight, config.train.seed, std=config.model.initial_std)
    blueprint = replace(plan.blueprint, weights=source.weight if source else fresh)
    objective = LanguageModelling(config.model)
    steps = batching.total_steps(config.train, len(data.train), start)
    return Run(config, backend, blueprint, plan, objective, tokenizer, data, resumed, start, steps)


def _choose_tokenizer(config: Config, source: Checkpoint | None) -> Tokenizer:
    if source:
        given = config.data.tokenizer
        # The checkpoint has its own copy of a file that has since gone, or of a hub's.
        is_own = given == source.manifest.settings["data"]["tokenizer"]
        return source.tokenizer(None if is_own and not Path(given or "").exists() else given)
    return obtain_tokenizer(config.data, config.model.vocab_size)


def fit_vocabulary(config: Config, tokenizer: Tokenizer, source: Checkpoint | None) -> Config:
    """A tokenizer that the user brings decides the model's vocabulary."""
    size, needed = config.model.vocab_size, tokenizer.vocab_size
    if not config.data.tokenizer or needed <= size <= pad_to_tile(needed):
        return config
    if source:
        return config.changed("model", vocab_size=source.model_config.vocab_size)
    say(f"The tokenizer has {needed:,} tokens: the model's vocabulary is {pad_to_tile(needed):,}.")
    return config.changed("model", vocab_size=pad_to_tile(needed))
