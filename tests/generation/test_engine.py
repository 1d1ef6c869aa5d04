"""The engine beside whole passes of a plain model, with no cache and no neighbours."""

import random
from dataclasses import replace

import pytest
import torch

import mindtrain
from mindtrain.errors import MindtrainError
from mindtrain.generation.config import EngineConfig, SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.loading import Loader
from mindtrain.generation.request import Request
from mindtrain.interop.sources import open_source
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.quantized import quantize
from mindtrain.model.presets import from_preset
from tests.interop.families import saved
from tests.interop.test_adapters import adapted
from tests.interop.test_families import load_theirs
from tests.support import SMALL, random_gpt, write_records

GREEDY = SamplingConfig(12, temperature=0, ignore_eos=True)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def tokenizer(trained):
    return mindtrain.load(trained)[1]


def model_of(preset="tiny", seed=0, **changes):
    config = from_preset(
        preset, vocab_size=320, hidden_size=32, num_layers=2, num_heads=4, **changes
    )
    return random_gpt(config, seed, 0.3, Kernels("blocked", paged_attention="bags")).eval()


def prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(320) for _ in range(length)] for length in lengths]


@torch.no_grad()
def plain_logprobs(model, ids):
    result = model(torch.tensor([ids]))
    return getattr(result, "logits", result)[0].log_softmax(-1)


def assert_greedy(model, made):
    logprobs = plain_logprobs(model, made.tokens)[made.prompt_length - 1 : -1]
    assert made.ids == logprobs.argmax(-1).tolist() != []


def assert_scored_as(model, made, tolerance=1e-4):
    scores = made.prompt_scores + made.scores
    assert [score.token for score in scores] == made.tokens[-len(scores) :]
    expected = plain_logprobs(model, made.tokens)[-len(scores) - 1 : -1]
    for score, row in zip(scores, expected, strict=True):
        wanted = {score.token: score.logprob} | score.others
        assert wanted == pytest.approx({t: row[t].item() for t in wanted}, abs=tolerance)


def finish(engine):
    while engine.scheduler.running or engine.scheduler.waiting:
        engine.step()


@pytest.mark.parametrize("as_graphs", [False, True], ids=["eager", "padded as for graphs"])
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("tiny", {}),
        ("tiny-moe", {}),
        ("gpt2-124m", {}),
        ("tiny", {"sliding_window": 9, "global_layers": (1,)}),
    ],
    ids=str,
)
def test_no_request_depends_on_its_neighbours(preset, changes, as_graphs, tokenizer):
    """They come at any time, share prefixes, leave early, and crowd each other out of the cache."""
    model, rng = model_of(preset, **changes), random.Random(0)
    engine = Engine(model, tokenizer, EngineConfig(6, 128, cache_tokens=208, pass_tokens=24))
    engine.runner.cache.store.fill_(torch.nan)
    engine.runner.uses_graphs, engine.runner._record = as_graphs, lambda run: run
    stems, made = prompts(0, 16, 37), []
    for number in range(30):
        prompt = rng.choice(stems) + prompts(rng.randint(1, 30), seed=number)[0]
        sampling = replace(GREEDY, max_new_tokens=rng.randint(1, 50), seed=number)
        sampling = replace(sampling, temperature=number % 2, top_p=rng.choice([0.8, 1]))
        score_from = rng.choice([None, 1, len(prompt)])
        made.append(engine.submit(Request(prompt, sampling, logprobs=2, score_from=score_from)))
        for _ in range(rng.randint(0, 4)):
            engine.step()
        if number % 5 == 4:
            engine.cancel(rng.choice(made[-4:]))
    finish(engine)
    assert engine.scheduler.preemptions > 0
    assert any(one.reused for one in made)
    assert engine.scheduler.pool.free == engine.scheduler.pool.size
    assert bool(engine.runner._graphs) == as_graphs
    finished = [one for one in made if one.finish == "length"]
    assert 24 <= len(finished) < 30
    for one in finished:
        assert len(one.ids) == one.request.sampling.max_new_tokens
        assert len(one.prompt_scores) == one.prompt_length - (
            one.request.score_from or one.prompt_length
        )
        assert_scored_as(model, one)
        if one.request.sampling.temperature:
            assert (
                one.ids
                == next(Engine(model, tokenizer, EngineConfig(1, 128)).run([one.request])).ids
            )
        else:
            assert_greedy(model, one)


def test_a_prefix_is_computed_once_and_held_once(tokenizer):
    model, (stem,), sizes = model_of(), prompts(64), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    engine = Engine(model, tokenizer, EngineConfig(8, 128, cache_tokens=256))
    made = list(engine.run(Request([*stem, last], GREEDY) for last in range(5)))
    assert sizes == [64 + 5] + [5] * 11  # Unshared, they would need 400 tokens of cache.
    assert next(engine.run([Request([*stem[:40], 7], GREEDY)])).reused == 32
    assert next(engine.run([Request([*stem[16:], 7], GREEDY)])).reused == 0
    assert next(engine.run([Request([*stem[:16], *stem[32:], 7], GREEDY)])).reused == 16
    for one in made:
        assert_greedy(model, one)


def test_a_long_prompt_does_not_hold_up_a_stream(tokenizer):
    engine = Engine(model_of(), tokenizer, EngineConfig(2, 256, pass_tokens=16))
    first, long = (engine.submit(Request(prompt, GREEDY)) for prompt in prompts(3, 200))
    for _ in range(12):
        assert [update.completion for update in engine.step()] == [first]
    assert (first.finish, long.ids) == ("length", [])


def test_penalties_and_bias_follow_openais_formula(tokenizer):
    model, (prompt,) = model_of(), prompts(5)
    sampling = replace(GREEDY, max_new_tokens=40, presence_penalty=-0.9, frequency_penalty=0.4)
    requests = [Request(prompt, sampling, logit_bias={7: 5.0}), Request(prompt, GREEDY)]
    made, plain = Engine(model, tokenizer, EngineConfig()).run(requests)
    counts = torch.zeros(320)
    for token, row in zip(made.ids, plain_logprobs(model, made.tokens)[4:], strict=False):
        row[7] += 5
        assert token == (row + 0.9 * (counts > 0) - 0.4 * counts).argmax()
        counts[token] += 1
    assert counts[7] > 1
    assert_greedy(model, plain)


def test_a_failed_pass_leaves_nothing_wrong_in_the_cache(tokenizer):
    model = model_of()
    engine = Engine(model, tokenizer, EngineConfig())
    engine.runner.cache.store.fill_(torch.nan)
    made = engine.submit(Request(prompts(40)[0], GREEDY))
    with (
        model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        engine.step()
    finish(engine)
    assert_greedy(model, made)


def test_logits_that_are_not_finite_fail_only_their_request(tokenizer):
    model = model_of(tie_head=False)
    model.embedding.data[5] = torch.nan
    engine = Engine(model, tokenizer, EngineConfig())
    bad, good = (
        engine.submit(Request(p, replace(GREEDY, temperature=t))) for p, t in (([5], 1), ([6], 0))
    )
    finish(engine)
    assert (bad.finish, good.finish) == ("error", "length")
    with pytest.raises(MindtrainError, match="not finite"):
        next(engine.run([Request([5])]))


def test_a_cache_that_does_not_fit_is_refused_at_the_start(tokenizer):
    with pytest.raises(MindtrainError, match=r"is free. Use --cache-tokens \d+"):
        Engine(model_of(), tokenizer, EngineConfig(cache_tokens=10**12))


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}, {"offload": "all"}], ids=str)
def test_it_takes_new_weights_from_a_running_trainer(settings, corpus, tokenizer, tmp_path):
    request, seen = Request(prompts(20)[0], GREEDY, logprobs=0), []

    class Rollouts(mindtrain.Callback):
        def on_start(self, trainer):
            spec = trainer.run.plan.model
            self.engine = Engine(
                spec.load(spec.initial_weights(9)).eval(), tokenizer, EngineConfig()
            )
            self.places = [p.data_ptr() for p in self.engine.model.parameters()]

        def on_step(self, trainer, record):
            state = trainer.run.backend.gather_state("model/")
            self.engine.load_weights((key.removeprefix("model/"), value) for key, value in state)
            assert self.places == [p.data_ptr() for p in self.engine.model.parameters()]
            seen.append(next(self.engine.run([request])))

    config = SMALL | {"data": corpus, "out_dir": tmp_path, "checkpoint_every": 1, "keep_last": 9}
    mindtrain.fit(config | settings, callbacks=[Rollouts()])
    assert len({made.scores[0].logprob for made in seen}) == 4
    for step, made in enumerate(seen, 1):
        assert_scored_as(mindtrain.load(tmp_path / f"checkpoints/step-{step:08d}")[0], made)


def scored(model, tokenizer, adapters=(None,)):
    requests = [
        Request(list(range(40)), GREEDY, adapter=name, logprobs=0, score_from=33)
        for name in adapters
    ]
    return list(Engine(model, tokenizer, EngineConfig(context=64)).run(requests))


@pytest.mark.parametrize("cpu", ["AMD", "Intel", "Apple"])
@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_each_cpus_layout_scores_alike_and_takes_new_weights(cpu, model, fit, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu})
    run = fit(model=model, checkpoint_every=2, keep_last=9, lr=0.02)
    first, last = (run / f"checkpoints/step-{step:08d}" for step in (2, 4))
    (plain, tokenizer), loader = mindtrain.load(first), Loader("cpu")
    engine = Engine(loader.load(open_source(str(first))), tokenizer, EngineConfig())
    request = Request(prompts(20)[0], GREEDY, logprobs=0, score_from=1)
    assert_scored_as(plain, next(engine.run([request])))
    engine.load_weights(loader.weights_for(engine.model, open_source(str(last))))
    assert_scored_as(mindtrain.load(last)[0], next(engine.run([request])))
    with pytest.raises(MindtrainError, match=r"has no \S+ of shape \[16, 3\]"):
        engine.load_weights([("blocks.0.attention.out.weight", torch.zeros(16, 3))])
    wider = fit("wider", model=model, hidden_size=64, train_steps=1)
    with pytest.raises(MindtrainError, match="another shape"):
        loader.weights_for(engine.model, open_source(str(wider)))


def test_bf16_weights_score_alike(trained, tokenizer):
    narrow = Loader("cpu", "bf16").load(open_source(str(trained)))
    assert {parameter.dtype for parameter in narrow.parameters()} == {torch.bfloat16}
    assert_scored_as(mindtrain.load(trained)[0], scored(narrow, tokenizer)[0], 0.1)


@pytest.mark.parametrize(("kind", "most_bytes"), [("int8", 1.2), ("nf4", 0.8)])
def test_quantized_weights_score_as_their_values_do(kind, most_bytes, trained, tokenizer):
    plain, narrow = (
        mindtrain.load(trained)[0],
        Loader("cpu", quantize=kind).load(open_source(str(trained))),
    )
    count = sum(parameter.numel() for parameter in plain.parameters())
    assert sum(parameter.nbytes for parameter in narrow.parameters()) <= most_bytes * count
    for name, weight in plain.named_parameters():
        if weight.dim() == 2:
            codes = quantize(weight.data, "int8" if name == "embedding" else kind, weight.device)
            weight.data = codes.to(torch.float32)
    assert_scored_as(plain, scored(narrow, tokenizer)[0])


def test_one_batch_mixes_adapters_as_peft_has_them(tokenizer, tmp_path):
    saved("llama3", base := tmp_path / "base")
    settings = {
        "all": {"use_rslora": True},
        "some": {"target_modules": ["k_proj"], "r": 2},
        "rows": {"trainable_token_indices": {"embed_tokens": [35, 2], "lm_head": [36]}},
    }
    theirs = {name: adapted(base, tmp_path / name, **own) for name, own in settings.items()}
    adapters = {name: open_source(str(tmp_path / name)) for name in settings}
    model = Loader("cpu", adapters=adapters).load(open_source(str(base)))
    theirs[None] = load_theirs(base)
    for made in scored(model, tokenizer, [*theirs, *theirs]):
        assert_scored_as(theirs[made.request.adapter], made)

    adapted(base, tmp_path / "dora", use_dora=True)
    with pytest.raises(MindtrainError, match="not a plain LoRA"):
        Loader("cpu", adapters={"a": open_source(str(tmp_path / "dora"))}).load(
            open_source(str(base))
        )
    load_theirs(base).apply(lambda m: getattr(m, "reset_parameters", int)()).save_pretrained(
        tmp_path / "other"
    )
    with pytest.raises(MindtrainError, match="another base"):
        Loader("cpu", adapters=adapters).load(open_source(str(tmp_path / "other")))


@pytest.mark.parametrize("stored", ["none", "nf4"])
def test_a_lora_run_beside_its_base_is_the_merged_run(stored, fit, trained, tokenizer, tmp_path):
    chats = write_records(tmp_path / "chats.jsonl", [{"prompt": "a", "response": "the cat"}] * 9)
    run = fit(
        data=chats, objective="sft", init_from=trained, lora_rank=4, quantize_base=stored, lr=0.02
    )
    source, merged = open_source(str(run)), mindtrain.load(run)[0]
    assert "embedding" in source.base_and_adapter()[1]
    model = Loader("cpu", quantize=stored, adapters={"a": source}).load(open_source(str(trained)))
    # A QLoRA run also rounds its norms to bf16, which the base that is served has in fp32.
    assert_scored_as(merged, scored(model, tokenizer, ["a"])[0], 1e-4 if stored == "none" else 0.03)
    # Quantizing must not round a QLoRA run's adapter away.
    assert_scored_as(merged, scored(Loader("cpu", quantize=stored).load(source), tokenizer)[0])
