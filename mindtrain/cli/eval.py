"""mindtrain eval"""

from dataclasses import dataclass
from typing import Any, Literal

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import RunningModel
from mindtrain.config.resolve import section
from mindtrain.config.schema import Config, ModelSection
from mindtrain.console import say
from mindtrain.data.config import DataConfig
from mindtrain.errors import ConfigError
from mindtrain.evaluation.config import TASKS
from mindtrain.fields import setting

SETTINGS = (
    "data.paths",
    "data.text_field",
    "data.encoding",
    "data.skip_bad_records",
    "data.parse_control_tokens",
    "data.max_seq_len",
    "data.cache_dir",
)
_LONGEST_DEFAULT_ROW = 8192


@dataclass(frozen=True)
class Options(RunningModel):
    task: Literal[("text", *TASKS)] = setting(  # type: ignore[valid-type]
        "text", "a multiple-choice exam, in place of the loss on a text"
    )
    shots: int = setting(0, "solved questions to show before each one", at_least=0)
    batch_size: int = setting(8, "rows at a time", at_least=1)
    limit: int | None = setting(
        None, "score the first N rows or questions; default: all", at_least=1
    )


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    given = section(arguments.settings, "data")
    if not given.get("paths"):
        raise ConfigError("Name the text or the exam to score: --data FILE.")
    if options.task == "text" and options.shots:
        raise ConfigError("--shots is for an exam. Add --task.")
    return _score_text(options, given) if options.task == "text" else _sit_exam(options, given)


def _score_text(options: Options, given: dict[str, Any]) -> dict[str, Any]:
    model, tokenizer = options.load()
    import torch

    from mindtrain.backends.world import World
    from mindtrain.data.prepare import Corpus
    from mindtrain.evaluation.held_out import held_out_scores
    from mindtrain.model.gpt_spec import gpt_spec
    from mindtrain.objectives.base import Pretraining
    from mindtrain.objectives.loss import Loss

    length = model.config.trained_length or model.config.max_positions
    given.setdefault("max_seq_len", min(length, _LONGEST_DEFAULT_ROW))
    config = Config(ModelSection(**vars(model.config)), DataConfig(**given))
    rows = Corpus(config.data).prepare(tokenizer, hold_out=False).train
    world, loss = World(model.embedding.device), Loss(Pretraining(), gpt_spec(model.config))
    with torch.no_grad():
        scores = held_out_scores(
            model, loss, rows, tokenizer, world, options.batch_size, options.limit
        )
    print(
        f"loss {scores['loss']:.4f}  perplexity {scores['perplexity']:,.1f}  "
        f"{scores['bpb']:.3f} bits per byte  on {scores['tokens']:,} tokens, "
        f"in rows of {rows.length:,}"
    )
    return scores


def _sit_exam(options: Options, given: dict[str, Any]) -> dict[str, Any]:
    from mindtrain.evaluation.exams import read_exam

    questions = read_exam(options.task, DataConfig(**given), options.shots, options.limit)
    model, tokenizer = options.load()
    import torch

    from mindtrain.backends.world import World
    from mindtrain.evaluation.grading import describe, grade
    from mindtrain.evaluation.multiple_choice import log_likelihoods

    world, positions = World(model.embedding.device), model.config.max_positions
    limit, reach = min(given.get("max_seq_len", positions), positions), model.config.reach
    lengths = map(len, tokenizer.encode_batch(question.prompt for question in questions))
    if limit > reach and (count := sum(length > reach for length in lengths)):
        say(
            f"{count:,} prompt(s) are past the {reach:,} tokens that the model is made for, which "
            f"lowers its score. --max-seq-len {reach} cuts their start."
        )
    with torch.no_grad():
        scores = log_likelihoods(
            model, tokenizer, questions, world, limit, 512 * options.batch_size
        )
    result = {"task": options.task, "shots": options.shots} | grade(questions, scores)
    print(describe(result))
    return result
