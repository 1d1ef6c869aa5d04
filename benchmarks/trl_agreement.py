"""Our losses and gradients beside TRL's, on the same batch: python -m benchmarks.trl_agreement

It needs `pip install trl`. The model is a small Llama in fp32. For GRPO, TRL samples and computes
the advantages, the weights are then moved, and both take the loss. TRL has no PPO.
"""

import itertools
import random
import tempfile
import warnings
from importlib.metadata import version

import torch
import transformers
import trl
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from trl.experimental import cpo, orpo

from mindtrain.interop.layouts import join_parts
from mindtrain.interop.sources import open_source
from mindtrain.kernels.choice import Kernels
from mindtrain.objectives.config import ObjectiveConfig, objective_factory
from mindtrain.transforms.score_head import with_score_head
from tests.objectives.steps import episode, first_update, mean_loss, packed, preference_update

WORDS = ["<pad>", "</s>", *"abcdefghij"]
KERNELS = Kernels("blocked", loss_head="chunked", norm="lean")
SCRATCH = tempfile.TemporaryDirectory()
COMMON = {"output_dir": SCRATCH.name, "use_cpu": True, "bf16": False, "report_to": []}
COMMON |= {"gradient_checkpointing": False, "per_device_train_batch_size": 12}
PAIR = {"prompt": "a", "chosen": " b", "rejected": " c"}


def tokenizer():
    own = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    own.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, pad_token="<pad>", eos_token="</s>"
    )


def llama(kind=transformers.LlamaForCausalLM):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    ids = {"vocab_size": len(WORDS), "pad_token_id": None, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(**shape, **ids, num_attention_heads=4, initializer_range=0.15)
    config.num_labels = 1
    kind(config).save_pretrained(folder := tempfile.mkdtemp(dir=SCRATCH.name))
    return kind.from_pretrained(folder)


@torch.no_grad()
def move(model):
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)


def as_ours(model):
    """Returns our model with its weights, and a function that gives its gradients by our names."""
    llama().save_pretrained(folder := tempfile.mkdtemp(dir=SCRATCH.name))
    source, named = open_source(folder), dict(model.named_parameters())
    head = named.get("score.weight")
    named.setdefault("lm_head.weight", torch.zeros(len(WORDS), 32))

    def read(name, shape, get):
        if name == "score":
            return get(head)[0].clone()
        return join_parts(source.layout[name], lambda key: get(named[key]), shape)

    def gradient(name, shape):
        return read(name, shape, lambda p: torch.zeros_like(p) if p.grad is None else p.grad)

    spec = source.spec if head is None else with_score_head(source.spec)
    return spec.load(lambda *key: read(*key, torch.Tensor.detach), kernels=KERNELS), gradient


def compare(label, theirs, loss, objective, make_batches):
    loss.backward()
    model, gradient = as_ours(theirs)
    own, metrics = mean_loss(objective, model, make_batches(model))
    own.backward()
    pairs = [
        (p.grad, gradient(n, p.shape)) for n, p in model.named_parameters() if p.grad is not None
    ]
    ours, expected = (torch.cat([g.flatten() for g in side]) for side in zip(*pairs, strict=True))
    errors = abs(own - loss).item(), ((ours - expected).norm() / expected.norm()).item()
    clipped = f"; {metrics['clip_share']:.0%} clipped" if "clip_share" in metrics else ""
    gaps = "off by {:.1e}; gradient off by {:.1e}".format(*errors)
    print(f"{label:<36}loss {loss:+.5f}, {gaps}{clipped}")
    return max(errors)


def grpo(name, beta, epochs):
    ranges = {"dapo": (0.2, 0.28), "cispo": (0.2, 1.2), "gspo": (0.03, 0.04)}.get(name, (0.2, 0.2))
    config = trl.GRPOConfig(
        **COMMON,
        **dict(zip(("epsilon", "epsilon_high"), ranges, strict=True)),
        loss_type="grpo" if name == "gspo" else name,
        importance_sampling_level="sequence" if name == "gspo" else "token",
        scale_rewards="none" if name == "dr_grpo" else "group",
        num_generations=4,
        max_completion_length=12,
        temperature=0.8,
        beta=beta,
        num_iterations=epochs,
    )
    rewards = [1, 0, 0.3, 0, 0.5, 0.5, 0.5, 0.5, -1, 2, 0, 0.1]
    rows = [{"prompt": prompt} for prompt in ("a b c d", "e", "f g") for _ in range(4)]

    def reward(**_):
        return rewards

    model = llama()
    trainer = trl.GRPOTrainer(
        model, reward, config, Dataset.from_list(rows), processing_class=tokenizer()
    )
    trainer.current_gradient_accumulation_steps, reference = 1, as_ours(model)[0]
    move(model.train())
    inputs, old = trainer._generate_and_score_completions(rows), as_ours(model)[0]
    if epochs > 1:
        move(model)
    prompts, written = (
        [
            ids[mask.bool()].tolist()
            for ids, mask in zip(inputs[f"{part}_ids"], inputs[f"{part}_mask"], strict=True)
        ]
        for part in ("prompt", "completion")
    )
    episodes = list(map(episode, prompts, written, map(float, rewards)))
    settings = {"group_size": 4, "max_new_tokens": 12, "temperature": 0.8, "kl_coef": beta}
    settings |= {"clip": ranges[0], "clip_high": ranges[1], "rollout_epochs": epochs}
    objective = objective_factory(ObjectiveConfig("grpo", policy_loss=name, **settings))()
    label = f"{name}, KL {beta}, {'off' if epochs > 1 else 'on'} policy"
    batches = first_update(objective, episodes, old, reference, len(WORDS))
    return compare(label, model, trainer._compute_loss(model, inputs), objective, lambda _: batches)


def padded(rows, value=0):
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)


def columns(sides, prefix=""):
    """Returns these prompts and replies under all the names that TRL's trainers use."""
    found = {
        "input_ids": padded([p + r for p, r in sides]),
        "attention_mask": padded([[1] * len(p + r) for p, r in sides]),
        "labels": padded([[-100] * len(p) + r for p, r in sides], -100),
    }
    found["completion_mask"] = (found["labels"] >= 0).long()
    return {prefix + name: values for name, values in found.items()}


def preference(name):
    rng = random.Random(0)
    prompts = [p for size in (5, 1, 3, 2) for p in [rng.choices(range(2, 12), k=size)] * 2]
    sides = [(p, rng.choices(range(2, 12), k=rng.randint(2, 7))) for p in prompts]
    model = llama(transformers.LlamaForSequenceClassification) if name == "reward" else llama()
    data, labels = Dataset.from_list([PAIR] * 12), [True, False, False, True]
    parts = {"model": model, "train_dataset": data, "processing_class": tokenizer()}
    reference, inputs = (
        as_ours(model)[0],
        columns(sides[::2], "chosen_") | columns(sides[1::2], "rejected_"),
    )
    if name == "orpo":
        trainer = orpo.ORPOTrainer(args=orpo.ORPOConfig(**COMMON, beta=0.1), **parts)
    elif name == "simpo":
        config = cpo.CPOConfig(**COMMON, loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=0.5)
        trainer = cpo.CPOTrainer(args=config, **parts)
    elif name == "kto":
        trainer = trl.KTOTrainer(args=trl.KTOConfig(**COMMON, desirable_weight=1.5), **parts)
        inputs = columns(sides[::2]) | columns(sides[1::2], "KL_") | {"label": torch.tensor(labels)}
        del inputs["labels"], inputs["KL_labels"]
    else:
        trainer = trl.RewardTrainer(args=trl.RewardConfig(**COMMON), **parts)
        inputs = columns(sides[::2] + sides[1::2])
        sides = [(p, [*r, 0]) for p, r in sides]  # Our data ends each side with a placeholder.
        inputs = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    move(model.train())
    objective = objective_factory(ObjectiveConfig(name, desirable_weight=1.5))()
    batches = packed([sides[:4], sides[4:]], 64).split(1)

    def make_batches(own):
        return preference_update(objective, batches, own, reference, labels)

    return compare(name, model, trainer.compute_loss(model, inputs), objective, make_batches)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    cases = itertools.product(("dapo", "grpo", "dr_grpo", "cispo", "gspo"), (0.0, 0.1), (1, 2))
    errors = [*itertools.starmap(grpo, cases), *map(preference, ("orpo", "simpo", "kto", "reward"))]
    print(f"TRL {version('trl')}: the largest difference is {max(errors):.1e}")
