"""Models as rewards: ours, train-llm-from-scratch's, and Hugging Face classifiers."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mindtrain.checkpoint.reading import Checkpoint, ModelSource
from mindtrain.data.chat.conversations import Conversation
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.errors import CheckpointError, ConfigError, did_you_mean, require_extra
from mindtrain.hub import download_snapshot, is_hub_name
from mindtrain.interop.reading.hugging_face import CONFIG, read_json
from mindtrain.interop.sources import open_source
from mindtrain.kernels import ao
from mindtrain.objectives.episodes import Episode
from mindtrain.objectives.policy_config import VERIFIERS
from mindtrain.paths import expand_home, suggest_path
from mindtrain.planning.sampling import SCORED_TOKENS, RewardSize
from mindtrain.rollouts.rewards import Group, KernelsFor, Reward, Scores
from mindtrain.tokenizer.base import DATA_TOKENS, Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer
from mindtrain.transforms.score_head import scores


def open_reward_model(name: str) -> Reward:
    path = expand_home(name)
    if not path.exists():
        if not ("/" in name and path.parts[0] != "runs" and is_hub_name(name)):
            hint = did_you_mean(name, VERIFIERS) or suggest_path(path)
            raise ConfigError(
                f"There is no reward {name}.{hint} Give {', '.join(VERIFIERS)}, FILE.py:FUNCTION, "
                "or a reward model."
            )
        path = download_snapshot(name, [CONFIG], CheckpointError)
    return Classifier(name, path) if (path / CONFIG).is_file() else ScoringGPT(open_source(name))


def _conversation_ids(template: ChatTemplate, note: dict[str, Any], episode: Episode) -> list[int]:
    return template.encode(Conversation([*note["messages"], *episode.turns], None, []))[0]


class ScoringGPT(Reward):
    label = "model"

    def __init__(self, source: ModelSource) -> None:
        self.name, self._source = source.name, source
        is_critic = isinstance(source, Checkpoint) and source.objective != "reward"
        if (weight := source.score_weight()) is None or is_critic:
            raise ConfigError(
                f"{source.name} is a language model, and no reward model. Train one from it with "
                "--objective reward."
            )
        self._weight, tokenizer = weight, source.tokenizer()
        if source.usual_template:
            tokenizer = tokenizer.with_chat_template(source.usual_template)
        self._template = ChatTemplate(tokenizer)
        self.size = RewardSize(source.spec.count_parameters(), len(weight))

    def load(self, device: torch.device, dtype: torch.dtype, kernels_for: KernelsFor) -> None:
        def weight(name: str, shape: torch.Size) -> Tensor:
            return self._source.weight(name, shape).to(dtype)

        spec, self._weight = self._source.spec, self._weight.to(device)
        self._model = spec.load(weight, device, kernels_for(spec)).eval().requires_grad_(False)

    @torch.no_grad()
    def score(self, group: Group) -> Scores:
        limit, device = self._source.model_config.max_positions, self._weight.device
        rows = [
            torch.tensor(_conversation_ids(self._template, group.note, e)[-limit:])
            for e in group.episodes
        ]
        size, found = max(1, SCORED_TOKENS // max(map(len, rows))), []
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            ids = pad_sequence(some, batch_first=True).to(device)
            hidden = self._model(ids, head=lambda inputs: {"hidden": inputs.hidden})["hidden"]
            last = hidden[range(len(some)), [len(row) - 1 for row in some]]
            found.append(scores(last, self._weight))
        return list(torch.cat(found).tolist())


class Classifier(Reward):
    """transformers runs it, since most are encoders. Of two labels, the second is the good one."""

    label = "model"

    def __init__(self, name: str, folder: Path) -> None:
        self.name = str(folder.absolute()) if expand_home(name).exists() else name
        kinds = read_json(folder / CONFIG).get("architectures") or ["of no named architecture"]
        if not str(kinds[0]).endswith("ForSequenceClassification"):
            raise ConfigError(
                f"{name} is {kinds[0]!s:.80}, and no sequence classifier. No code from a model's "
                "folder is ever run: if it scores by its own, call it in a function, and give "
                "--reward FILE.py:FUNCTION."
            )
        require_extra("transformers", f"--reward {name}", extra="classifier")
        ao.import_before_transformers()
        config = self._open("AutoConfig")
        if config.num_labels > 2:
            raise ConfigError(
                f"{name} has {config.num_labels} labels, and a reward is one number. Choose among "
                "them in a function, and give --reward FILE.py:FUNCTION."
            )
        from transformers import AutoModelForSequenceClassification

        with torch.device("meta"):
            empty = AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
        self.size = RewardSize(empty.num_parameters(), config.get_text_config().hidden_size)
        self._positions = getattr(config, "max_position_embeddings", None) or 2**31

    def _open(self, kind: str, **options: Any) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            with warnings.catch_warnings(action="ignore"):
                reader = getattr(transformers, kind)
                return reader.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # Its readers raise many kinds.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise CheckpointError(f"Cannot load the reward {self.name}: {cause:.300}.") from None

    def load(self, device: torch.device, dtype: torch.dtype, kernels_for: KernelsFor) -> None:
        self._tokenizer = self._open("AutoTokenizer", truncation_side="left")
        self._model = (
            self._open("AutoModelForSequenceClassification", dtype=dtype).to(device).eval()
        )
        self._limit = min(self._positions, self._tokenizer.model_max_length)
        self._template = None
        if self._tokenizer.chat_template:  # In ours, no text can spell a control token.
            own: Tokenizer = load_tokenizer(self.name).with_settings({DATA_TOKENS: []})
            self._template = ChatTemplate(own)

    @torch.no_grad()
    def score(self, group: Group) -> Scores:
        """One at a time, since many decoders cannot tell their padding from their last token."""
        device, found = self._model.device, []
        for episode in group.episodes:
            inputs = self._inputs(group.note, episode)
            tensors = {name: torch.tensor([ids], device=device) for name, ids in inputs.items()}
            logits = self._model(**tensors).logits[0].float()
            found.append(logits[0] if len(logits) == 1 else logits[1] - logits[0])
        return list(torch.stack(found).tolist())

    def _inputs(self, note: dict[str, Any], episode: Episode) -> dict[str, list[int]]:
        if self._template:
            return {"input_ids": _conversation_ids(self._template, note, episode)[-self._limit :]}
        prompt = "\n".join(message["content"] for message in note["messages"])
        texts = (prompt, episode.text) if self._tokenizer.sep_token else (prompt + episode.text,)
        options = {"truncation": True, "max_length": self._limit, "split_special_tokens": True}
        return dict(self._tokenizer(*texts, **options))
