"""A few words from the model in training, for the tracker."""

import numpy as np
import torch

from mindtrain.constants import IGNORED
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.sampling import choose_token, last_logits
from mindtrain.objectives.contract import Forward
from mindtrain.training.run import Run

_TOKENS, _SHORTEST_PROMPT = 32, 8


def sample_text(run: Run, model: Forward) -> str:
    """Continues the start of a held-out row. Collective: every rank takes as many passes."""
    row, tokenizer = run.data.val[0], run.tokenizer
    asked = max(_SHORTEST_PROMPT, 1 + int(np.argmax(row.targets != IGNORED)))
    prompt = row.input_ids[:asked].tolist()
    ids, generator = list(prompt), torch.Generator().manual_seed(0)
    for _ in range(_TOKENS):
        window = torch.tensor(
            [ids[-run.config.data.max_seq_len :]], device=run.backend.world.device
        )
        logits = model(window, head=last_logits)["logits"][0, : tokenizer.vocab_size]
        ids.append(choose_token(logits.float().cpu().nan_to_num(), SamplingConfig(), generator))
    return f"prompt: {tokenizer.decode(prompt)}\nmodel: {tokenizer.decode(ids[len(prompt) :])}\n"
