"""As a program on two ranks: what a mesh does beside training, held against the whole model."""

import torch
import torch.nn.functional as F

from mindtrain.backends.config import BackendConfig
from mindtrain.generation.sampling import last_logits
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.loss import loss_head, token_losses
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.lora import with_lora
from tests.backends.conformance import SHAPE, built
from tests.support import packed_batch

LEARNED = gpt_spec(from_preset("gpt2-124m", **SHAPE, ffn_size=48, max_positions=13))
WINDOWED = from_preset("tiny-moe", **SHAPE, ffn_size=24, sliding_window=3, qk_norm=True)
# One of these tokens is on each tensor rank.
TOKEN_ROWS = with_lora(gpt_spec(WINDOWED), LoraConfig(2, lora_token_ids=(3, 58)))


def random_weights(name, shape):
    """Biases and adapters too, which start at zero."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode()))) / 4


def check_any_length(backend, whole):
    for length in (1, 7, 13):
        batch = packed_batch([[length], [1, length - 1][:length]], length, SHAPE["vocab_size"])
        ids = batch.input_ids.index_fill(1, torch.tensor([0]), 58)
        for documents in (None, Documents.from_positions(batch.positions)):
            expected = whole(ids, documents=documents).detach()
            losses = F.cross_entropy(expected.mT, batch.targets, reduction="none")

            def head(inputs, targets=batch.targets):
                return {"losses": token_losses(inputs, targets), **last_logits(inputs)}

            with backend.inference() as model:
                torch.testing.assert_close(model(ids, documents=documents), expected)
                results = model(ids, head=head, documents=documents)
            torch.testing.assert_close(results["logits"], expected[:, -1])
            torch.testing.assert_close(results["losses"], losses)


def check_gradients_of_an_odd_length(backend, whole):
    batch = packed_batch([[7], [7]], 7, SHAPE["vocab_size"])
    ids = batch.input_ids.index_fill(1, torch.tensor([2]), 3)

    def loss(model):
        sums = model(ids, head=loss_head(batch.targets))
        return sums["loss"] + sums.get("balance_loss", 0)

    loss(whole).backward()
    backend.accumulate(loss, last=True)
    expected = torch.nn.utils.get_total_norm(
        [p.grad for p in whole.parameters() if p.requires_grad]
    )
    torch.testing.assert_close(backend.step(0.0).grad_norm, expected, rtol=1e-5, atol=0)


def check_dropout(config):
    """A row's ranks draw alike outside the model, and drop other values of their tokens in it."""
    spec, masks = gpt_spec(from_preset("tiny", **SHAPE, dropout=0.5)), []
    with built(config, spec, random_weights, "adamw") as backend:
        backend.blocks[0].register_forward_pre_hook(lambda _, x: masks.append((x[0] == 0).tolist()))
        torch.manual_seed(0)
        ids = torch.zeros(1, 4, dtype=torch.long)
        for _ in range(2):
            backend.accumulate(lambda model: model(ids, head=loss_head(ids))["loss"], last=True)
        first, second = backend.world.gather(masks)
        assert first[0] != second[0] and first[0] != first[1]
        assert len(set(backend.world.gather(torch.rand(()).item()))) == 1


if __name__ == "__main__":
    for axis in ("context", "tensor"):
        config = BackendConfig(device="cpu", **{f"{axis}_parallel": 2})
        for spec in (LEARNED, TOKEN_ROWS):
            with built(config, spec, random_weights, "adamw") as backend:
                check_any_length(backend, spec.load(random_weights))
                check_gradients_of_an_odd_length(backend, spec.load(random_weights))
        check_dropout(config)
    print("checked")
