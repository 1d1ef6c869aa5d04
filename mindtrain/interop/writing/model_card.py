"""The README of an export. It is meant to be published, so it has no path of this machine."""

from contextlib import suppress
from pathlib import Path

from mindtrain.checkpoint.folders import run_of
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.errors import CheckpointError
from mindtrain.interop.families import family_of
from mindtrain.interop.writing.job import ExportJob
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt_spec import gpt_spec

_MOST_STAGES = 20
_ASK = """messages = [{"role": "user", "content": "Hello!"}]
print(generator(messages)[0]["generated_text"][-1]["content"])"""
_CONTINUE = 'print(generator("Once upon a time")[0]["generated_text"])'


def model_card(job: ExportJob, config: ModelConfig, is_adapter: bool = False) -> str:
    stages, base = _lineage(job, 1 if is_adapter else _MOST_STAGES)
    is_on_the_hub = base and not Path(base).is_absolute()
    metadata = f"base_model: {base}\n" if is_on_the_hub else ""
    shown = base if is_on_the_hub or not base else (run_of(Path(base)) or Path(base)).name
    origin = f"It is {shown}" if shown else "It was trained from scratch"
    if stages:
        origin += f"{', trained further' if shown else ''} by {', then '.join(stages)}"
    kind = f"{type(family_of(config)[1]).__name__} model"
    use = "It is a chat model, and comes with its template."
    if not job.is_chat_model:
        use = "It continues text. A chat template is included, but it was not trained with one."
    return f"""---
library_name: {"peft" if is_adapter else "transformers"}
pipeline_tag: text-generation
{metadata}tags: [mindtrain]
---

# {job.title}

A {"LoRA adapter for a " if is_adapter else ""}{kind}, exported by mindtrain: \
{gpt_spec(config).count_parameters():,} parameters, {config.num_layers} layers of width \
{config.hidden_size}, and a vocabulary of {config.vocab_size:,}. {origin}. It has been trained on \
up to {config.trained_length or config.max_positions:,} tokens at a time. {use}

```python
from transformers import pipeline

generator = pipeline("text-generation", model="PATH_OF_THIS_FOLDER")
{_ASK if job.is_chat_model else _CONTINUE}
```

Before you publish it, add its training data, licence and limits here.\
{" The licence of its base applies too." if shown else ""}
"""


def _lineage(job: ExportJob, most: int) -> tuple[list[str], str | None]:
    """Returns the stages of training, oldest first, and the model that the first began with."""
    if not isinstance(job.source, Checkpoint):
        return [], job.source.name
    stages: list[str] = []
    base: str | None = job.source.name
    with suppress(CheckpointError, OSError):  # It is not ours, or its run has removed it.
        while base and len(stages) < most:
            settings = Manifest.read(Path(base)).settings
            name, has_lora = settings["objective"]["name"], settings["model"].get("lora_rank")
            stages.insert(0, f"`{name}`{' with LoRA' if has_lora else ''}")
            base = settings["checkpoint"]["init_from"]
    return stages, base
