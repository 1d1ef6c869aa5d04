"""The Python interface. All else in the package is private, and may change."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mindtrain.backends.launcher import (
    ALLOCATOR_VARIABLES,
    prefer_expandable_segments,
    restoring_variables,
)

if TYPE_CHECKING:
    from torch import nn

    from mindtrain.tokenizer.base import Tokenizer


def fit(config: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Trains, and returns `out_dir`, `finished` and the latest value of each metric.

    `config` is a YAML file, the name of a shipped one, or a mapping with the same keys. In a
    mapping, the key `config` names a file whose settings the others override.
    """
    with restoring_variables(*ALLOCATOR_VARIABLES):
        prefer_expandable_segments()
        from mindtrain.config.resolve import load_config
        from mindtrain.training import fit as training

        return training.fit(load_config(config))


def load(
    checkpoint: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None = None
) -> "tuple[nn.Module, Tokenizer]":
    """Whatever --checkpoint takes: the model (CPU, fp32, eval mode) and its tokenizer."""
    from mindtrain.interop.sources import open_source

    source = open_source(os.fspath(checkpoint))
    return source.model(), source.tokenizer(os.fspath(tokenizer) if tokenizer else None)
