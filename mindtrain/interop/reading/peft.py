"""A PEFT folder's LoRA adapter, merged into its base model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.checkpoint.reading import ModelSource
from mindtrain.data.sources.files import format_examples
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.interop.families import FAMILIES, family_of
from mindtrain.interop.families.family import ConfigReader
from mindtrain.interop.layouts import Part, pieces_of
from mindtrain.interop.reading.foreign import Tensors, tokenizer_for, tokenizer_in
from mindtrain.interop.reading.hugging_face import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from mindtrain.model.config import pad_to_tile
from mindtrain.model.weights import WeightSource
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.transforms.lora import Factors

_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(?:"
    r"(?:base_layer\.|token_adapter\.base_layer\.)?(?P<whole>weight|bias)"
    r"|lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?"
    r"|token_adapter\.trainable_tokens_(?P<rows>delta))"
)
# These change what the tensors mean, and leave no trace in their names.
_NOT_IMPLEMENTED = (
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "use_bdlora",
    "use_qalora",
)
# The other initialisations, such as PiSSA's, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class AdaptedModel(ModelSource):
    def __init__(
        self, folder: Path, name: str, open_base: Callable[[str | None], ModelSource]
    ) -> None:
        """`open_base` is given the name that the adapter has for its base."""
        self.name, self._own_tokenizer = name, tokenizer_in(folder)
        reader = ConfigReader(read_json(folder / ADAPTER_CONFIG))
        try:
            self._read_config(reader)
            base_name = reader.take("base_model_name_or_path", str, None)
        except (ConfigError, re.error) as error:
            raise CheckpointError(f"{name}, {ADAPTER_CONFIG}: {error}") from None
        files = [folder / file for file in ADAPTER_WEIGHTS if (folder / file).exists()]
        if not files:
            raise CheckpointError(f"{name} has no {ADAPTER_WEIGHTS[0]}. Copy the whole adapter.")
        self._tensors, self.base = Tensors(files[:1]), open_base(base_name)
        self.base.require_spec()
        config = replace(self.base.model_config, is_base=False)
        family = FAMILIES.get(config.model_type or "") or family_of(config)[1]
        self._layout = family.layout(replace(config, tie_head=False, head_bias=False))
        self._tensors.keep_text_model(family.text_name, name)
        self._changes = self._sort_tensors()
        embedding, head = (self._layout[table][0].name for table in ("embedding", "head"))
        if config.tie_head and "delta" in self._changes[embedding]:  # PEFT ties these rows too.
            self._changes[head].setdefault("delta", self._changes[embedding]["delta"])
        if self._changes[embedding] or self._changes[head]:
            tables = self._merged("embedding"), self._merged("head")
            is_tied = config.tie_head and tables[0].equal(tables[1])
            if tables[0].shape != tables[1].shape:
                raise CheckpointError(f"{name} resizes only one of the embedding and the head.")
            config = replace(config, vocab_size=len(tables[0]), tie_head=is_tied)
        self.model_config = config

    def _read_config(self, reader: ConfigReader) -> None:
        reader.require("peft_type", "LORA")
        reader.require("task_type", "CAUSAL_LM")
        reader.require("revision", "main")
        reader.require("init_lora_weights", *_PLAIN_STARTS)
        for key in _NOT_IMPLEMENTED:
            reader.require(key, False, [], {})
        self._alpha = reader.take("lora_alpha", float, 8)
        self._is_rank_stabilised = reader.take("use_rslora", bool, False)
        patterns = reader.take("alpha_pattern", dict, {})
        alphas = ConfigReader(patterns, "alpha_pattern.")
        self._alphas = {re.compile(rf"(.*\.)?({key})"): alphas.take(key, float) for key in patterns}
        self._token_ids = reader.take_as_given("trainable_token_indices")

    def _sort_tensors(self) -> dict[str, dict[str, str]]:
        """Returns the adapter's tensors by the base's tensor that they change, and by role."""
        known = {part.name for parts in self._layout.values() for part in parts}
        changes: dict[str, dict[str, str]] = defaultdict(dict)
        unknown = []
        for key in self._tensors:
            match = _TENSOR.fullmatch(key)
            if match and (target := f"{match['module']}.{match['whole'] or 'weight'}") in known:
                changes[target][match["part"] or match["rows"] or "whole"] = key
            else:
                unknown.append(key)
        if unknown or not changes:
            raise CheckpointError(
                f"{self.name} has tensors that mindtrain cannot merge into {self.base.name}: "
                f"{format_examples(unknown) or 'it is empty'}. Check that this is its base, or "
                "merge it with PEFT's merge_and_unload."
            )
        return changes

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        return (
            self._merged(name).view(shape)
            if name in self._layout
            else self.base.weight(name, shape)
        )

    def base_and_adapter(self) -> tuple[WeightSource, Factors] | None:
        roles = {role for change in self._changes.values() for role in change}
        is_resized = self.model_config.vocab_size != self.base.model_config.vocab_size
        # A tied head that has a LoRA of its own comes apart from the embedding.
        is_untied = self.model_config.tie_head != self.base.model_config.tie_head
        if roles - {"A", "B", "delta"} or is_resized or is_untied:
            return None
        factors = Factors()
        for name, parts in self._layout.items():
            if not any(self._changes[part.name] for part in parts):
                continue
            if name in ("embedding", "head"):
                factors[name] = self._table_factors(name)
            elif name.endswith(".weight"):
                self._merged(name)  # It refuses an adapter that does not fit.
                a, b = zip(*map(self._factors, parts), strict=True)
                factors[name] = torch.cat(a), torch.block_diag(*b)
            else:  # The experts' matrices are stacked, and have no layer to add to.
                return None
        return self.base.weight, factors

    def _factors(self, part: Part) -> tuple[Tensor, Tensor]:
        if not (keys := self._changes[part.name]):
            return torch.zeros(0, part.shape[1]), torch.zeros(part.shape[0], 0)
        a, b = (self._tensors[keys[role]].float() for role in "AB")
        return a, b * self._scale(part, len(a))

    def _table_factors(self, name: str) -> tuple[Tensor, Tensor]:
        (part,) = self._layout[name]
        if "delta" not in self._changes[part.name]:
            return self._factors(part)
        changes = self._merged(name) - self._base_weight(name)
        ids = changes.any(dim=1).nonzero()[:, 0]
        return changes[ids], F.one_hot(ids, len(changes)).T.float()

    def _scale(self, part: Part, rank: int) -> float:
        module = part.name.rpartition(".")[0]
        alpha = next((v for k, v in self._alphas.items() if k.fullmatch(module)), self._alpha)
        return part.scale * (alpha / (math.sqrt(rank) if self._is_rank_stabilised else rank))

    def _base_weight(self, name: str) -> Tensor:
        stored = "embedding" if name == "head" and self.base.model_config.tie_head else name
        return self.base.weight(stored, self.base.spec.parameters[stored].shape)

    def _merged(self, name: str) -> Tensor:
        pieces = []
        for part, piece in pieces_of(self._base_weight(name), self._layout[name]):
            try:
                pieces.append(self._changed(part, piece, name in ("embedding", "head")))
            except (RuntimeError, LookupError, TypeError, ZeroDivisionError):
                raise CheckpointError(
                    f"{self.name} does not fit {part.name} of {self.base.name}. Check that this "
                    "is its base, and that the adapter is whole."
                ) from None
        return torch.cat(pieces).contiguous()

    def _changed(self, part: Part, weight: Tensor, may_grow: bool) -> Tensor:
        given = {role: self._tensors[key].float() for role, key in self._changes[part.name].items()}
        module = part.name.rpartition(".")[0]
        if "whole" in given:  # PEFT saves modules_to_save, trained biases and resized tables so.
            rows = -1 if may_grow else len(weight)
            weight = part.to_ours(given["whole"]).expand(rows, *weight.shape[1:])
        if "delta" in given:  # Despite their name, these rows replace the base's.
            ids = self._token_ids
            if isinstance(ids, dict):  # A tied head has the embedding's.
                ids = ids.get(module.rpartition(".")[2]) or next(iter(ids.values()))
            if may_grow and len(weight) <= max(ids) < 2 * len(weight):  # Tokens were added.
                more = pad_to_tile(max(ids) + 1) - len(weight)
                weight = torch.cat((weight, weight.mean(dim=0).expand(more, -1)))
            weight = weight.index_copy(0, torch.tensor(ids), given["delta"])
        if given.keys() <= {"whole", "delta"}:
            return weight
        is_table = "embedding_A" in given
        a, b = (given[f"embedding_{x}" if is_table else x] for x in "AB")
        weight = torch.addmm(
            weight.T if is_table else weight, b, a, alpha=self._scale(part, len(a))
        )
        if "magnitude_vector" in given:  # DoRA learns the length of each output's weights.
            lengths = given["magnitude_vector"][:, None] * part.scale
            weight = weight * (lengths / weight.norm(dim=1, keepdim=True))
        return weight.T if is_table else weight

    def tokenizer(self, given: str | None = None) -> Tokenizer:
        chosen = given or self._own_tokenizer
        if not chosen:
            return self.base.tokenizer()
        tokenizer = tokenizer_for(self, chosen)
        with suppress(CheckpointError):  # The base may come without one.
            return tokenizer.with_ids_of(self.base.tokenizer())
        return tokenizer
