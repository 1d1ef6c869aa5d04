"""The command that scores a saved model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

from mindtrain.cli.command import WithTemplate
from mindtrain.cli.inference import RunningModel
from mindtrain.config.parser import Settings
from mindtrain.config.resolve import section, with_absolute_paths
from mindtrain.console import say
from mindtrain.data.config import DataConfig
from mindtrain.errors import ConfigError
from mindtrain.evaluation.config import TASKS
from mindtrain.fields import setting
from mindtrain.generation.config import EngineConfig, SamplingConfig

_SPARE_TOKENS = 16
_READING = (
    "paths text_field token_dtype encoding skip_bad_records parse_control_tokens max_seq_len "
    "add_bos cache_dir columns raw_prompts"
)
_OF_DATA = ("objective.name", "objective.rewards", "objective.tools")
_FOR_GSM8K = ("samples", "chat")
_FOR_ANSWERS = ("temperature", "max_new_tokens", "seed")


@dataclass(frozen=True)
class Eval(WithTemplate, RunningModel):
    summary = "Score a model on any data that fit takes, on a multiple-choice exam, or on GSM8K."
    keys = (*(f"data.{name}" for name in _READING.split()), *_OF_DATA)
    own_help: ClassVar[dict[str, str]] = {
        "data.paths": "text, conversations, preferences or prompts, as fit takes them; or an exam",
        "data.max_seq_len": "tokens per row; default: the trained length, up to 8,192",
        "objective.name": "whose loss or reward to give; default: by the data and the run",
    }
    task: Literal[("text", *TASKS, "gsm8k")] = setting(  # type: ignore[valid-type]
        "text", "a multiple-choice exam or GSM8K, in place of the score on the data"
    )
    shots: int = setting(0, "solved questions to show before each one", at_least=0)
    batch_size: int = setting(8, "rows at a time", at_least=1)
    limit: int | None = setting(
        None, "score the first N rows of a text, examples or questions; default: all", at_least=1
    )
    samples: int = setting(1, "gsm8k: answers to each question, for pass@k", at_least=1)
    temperature: float | None = setting(
        None, "gsm8k and --reward: default: 0, or with several samples, 0.8", at_least=0
    )
    max_new_tokens: int = setting(
        256, "gsm8k and --reward: the most tokens in an answer", at_least=1
    )
    seed: int = setting(0, "gsm8k and --reward: for the samples")
    chat: bool = setting(False, "gsm8k: ask in the model's chat template, as grpo and ppo do")
    reference: str | None = setting(
        None, "dpo, kto: the model that is compared with; default: the run's first", path=True
    )

    def unused_flags(self) -> Iterator[tuple[str, object, str]]:
        is_greedy = not self.temperature and self.samples == 1
        yield "seed", self.task == "gsm8k" and is_greedy, "the likeliest token is always taken"
        is_plain = self.task != "text" and not self.chat
        yield "chat_template", is_plain, "the questions are asked as plain text"

    def run(self, settings: Settings) -> dict[str, Any]:
        settings = {key: with_absolute_paths(key, value) for key, value in settings.items()}
        if not (given := section(settings, "data")).get("paths"):
            raise ConfigError("Name the data or the exam to score: --data FILE.")
        if self.task == "text" and self.shots:
            raise ConfigError("--shots is for an exam. Add --task.")
        if self.task != "text" and (self.reference or settings.keys() & _OF_DATA):
            raise ConfigError(
                "An exam has its own scoring. Leave out --task, or else --objective, --reward, "
                "--tools and --reference."
            )
        if self.task == "gsm8k":
            return self._score_gsm8k(given)
        others = _FOR_GSM8K if self.task == "text" else (*_FOR_GSM8K, *_FOR_ANSWERS)
        if name := next(iter(self._changed(others)), None):
            raise ConfigError(f"--{name.replace('_', '-')} is for --task gsm8k. Leave it out.")
        return self._score_data(settings) if self.task == "text" else self._score_task(given)

    def _changed(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(Eval, n)}

    def _score_data(self, settings: Settings) -> dict[str, Any]:
        source, tokenizer = self.open()
        from mindtrain.cli.data_scores import score_data
        from mindtrain.training.scoring import Scorer

        sizes = {"device": self.device, "batch_size": self.batch_size, "limit": self.limit}
        scorer = partial(Scorer, source, tokenizer, **sizes)  # type: ignore[arg-type]
        return score_data(source, settings, scorer, self.reference, self._changed(_FOR_ANSWERS))

    def _score_task(self, given: dict[str, Any]) -> dict[str, Any]:
        from mindtrain.evaluation.exams import read_exam

        questions = read_exam(self.task, DataConfig(**given), self.shots, self.limit)
        source, tokenizer = self.open()
        from mindtrain.evaluation.grading import describe, grade
        from mindtrain.evaluation.multiple_choice import log_likelihoods_on
        from mindtrain.generation.engine import Engine
        from mindtrain.generation.loading import Loader

        positions, reach = source.model_config.max_positions, source.model_config.reach
        limit = min(given.get("max_seq_len", positions), positions)
        lengths = list(map(len, tokenizer.encode_batch(question.prompt for question in questions)))
        if limit > reach and (count := sum(length > reach for length in lengths)):
            say(
                f"{count:,} prompt(s) are past the {reach:,} tokens that the model is made for, "
                f"which lowers its score. --max-seq-len {reach} cuts their start."
            )
        # No choice has more tokens than bytes. A space and the start tokens come with it.
        choice = max(len(text.encode()) for question in questions for text in question.choices)
        context = min(limit, max(lengths) + choice + len(tokenizer.start_ids) + _SPARE_TOKENS) + 1
        config = EngineConfig(4 * self.batch_size, context, pass_tokens=512 * self.batch_size)
        engine = Engine(Loader(self.device, "fp32").load(source), tokenizer, config)
        scores = log_likelihoods_on(engine, questions, limit)
        result = {"task": self.task, "shots": self.shots} | grade(questions, scores)
        print(describe(result))
        return result

    def _score_gsm8k(self, given: dict[str, Any]) -> dict[str, Any]:
        from mindtrain.evaluation import gsm8k

        temperature = (
            (0.8 if self.samples > 1 else 0) if self.temperature is None else self.temperature
        )
        if self.samples > 1 and not temperature:
            raise ConfigError(
                "Greedy answers are all alike. Raise --temperature, or give --samples 1."
            )
        problems = gsm8k.read_problems(DataConfig(**given), self.shots, self.limit)
        source, tokenizer = self.open()
        from mindtrain.data.chat.template import ChatTemplate
        from mindtrain.generation.engine import Engine
        from mindtrain.generation.loading import Loader

        if self.chat and source.usual_template and not tokenizer.chat_template:
            tokenizer = tokenizer.with_chat_template(source.usual_template)
        template, positions = ChatTemplate(tokenizer), source.model_config.max_positions
        if self.chat:
            prompts = [template.prompt(problem.messages) for problem in problems]
        else:
            prompts = [tokenizer.start_ids + tokenizer.encode(one.prompt) for one in problems]
            if template.is_in_use:
                say("The questions are asked as plain text. --chat asks in this model's template.")
        if (room := min(given.get("max_seq_len", positions), positions) - self.max_new_tokens) < 1:
            raise ConfigError("No room is left for the question. Lower --max-new-tokens.")
        if count := sum(len(ids) > room for ids in prompts):
            say(f"{count:,} prompt(s) lose their start, as only {room:,} tokens are left for each.")
        prompts = [ids[-room:] for ids in prompts]
        config = EngineConfig(4 * self.batch_size, max(map(len, prompts)) + self.max_new_tokens)
        engine = Engine(Loader(self.device, "fp32").load(source), tokenizer, config)
        sampling = SamplingConfig(
            self.max_new_tokens, temperature, top_p=1, stop=gsm8k.STOPS, seed=self.seed
        )
        ends = template.stop_ids if self.chat else ()
        answers = gsm8k.write_answers(engine, prompts, sampling, self.samples, ends)
        result = {"task": self.task, "shots": self.shots} | gsm8k.grade_answers(problems, answers)
        print(gsm8k.describe(result))
        return result
