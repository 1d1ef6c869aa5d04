import json
import threading

import pytest
import torch
import transformers

import mindtrain
from mindtrain.data.chat.untemplated import PACKED_TEMPLATE
from mindtrain.errors import ConfigError, DataError, RewardError
from mindtrain.kernels.choice import REFERENCES
from mindtrain.objectives.episodes import Episode
from mindtrain.rollouts.reward_models import open_reward_model
from mindtrain.rollouts.rewards import Group, Verifier
from mindtrain.rollouts.verifiers import CHECKS
from tests.sorting import QUIET
from tests.support import (
    assert_identical_runs,
    command,
    last_checkpoint,
    series,
    tensors,
    write_records,
)

SOLUTION = "She has 3 + 4 = <<3+4=7>>7 and then\n#### 1,250"


@pytest.mark.parametrize(
    ("name", "reply", "answer", "expected"),
    [
        ("exact", " 0123\n", "0123", 1),
        ("exact", "123", "0123", 0),
        ("exact", "18", 18.0, 1),
        ("exact", "<think>北京?</think>上海", ["沪", "上海"], 1),
        ("exact", "So: <answer> 12 </answer>.", 12, 1),
        ("exact", "It is 12", 12, 0),
        ("gsm8k", "That is $1,250.00.", SOLUTION, 1),
        ("gsm8k", "#### 1250\nBut 7 is left", SOLUTION, 1),
        ("gsm8k", "<answer>1250</answer> 9", SOLUTION, 1),
        ("gsm8k", r"\boxed{1250} in 3 days", SOLUTION, 1),
        ("gsm8k", "1250, or else 7", SOLUTION, 0),
        ("gsm8k", "<think>1250", SOLUTION, 0),
        ("gsm8k", "答案是１２，５个。", 5, 1),
        ("gsm8k", "10-3", 3, 1),
        ("gsm8k", r"\boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}", 0),
        ("gsm8k", r"\boxed{-\dfrac{2}{4}}", -0.5, 1),
        ("gsm8k", "It is 3/4.", "0.75", 1),
        ("gsm8k", "It is .5", 5, 0),
        ("gsm8k", "It is .5", 0.5, 1),
        ("gsm8k", "That is all.5", 5, 1),
        ("gsm8k", r"\boxed{1{,}250}", SOLUTION, 1),
        ("gsm8k", "#### Step 1: add\nThe answer is 7", 7, 1),
        ("gsm8k", "it is -3", 3, 0),
        ("gsm8k", "no number", "none either", 0),
        ("gsm8k", "9" * 100_000, 9, 0),
        ("gsm8k", "__import__('os').abort()", 0, 0),
        ("contains", "北京 is 28°C, and 1,000 km off", ["28°c", "1000", "上海", 8], 0.5),
        ("format", "<think>a</think><answer>1</answer>", None, 1),
        ("format", "<answer></answer>", None, 0),
        ("format", "<answer>1</answer><answer>2</answer>", None, 0),
        ("format", "</answer>1<answer>", None, 0),
        ("format", "<think><answer>1</answer>", None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_verifiers(name, reply, answer, expected):
    assert CHECKS[name](reply, answer) == expected


RECORDING = """
import json
async def record(prompts, completions, completion_ids, trainer_state, Level, **columns):
    seen = [prompts, completions, completion_ids, trainer_state.global_step, Level, columns]
    with open(__file__ + ".log", "a") as file:
        print(json.dumps(seen), file=file)
    Level[0] = "changed"
    return [None if level == "skip" else 1 for level in Level]
"""


def test_a_function_gets_what_trl_gives_it(reinforce, tmp_path):
    (file := tmp_path / "r.py").write_text(RECORDING)
    chat = [{"role": "user", "content": "21="}]
    rows = [{"prompt": "43=", "Level": "skip", "hint": [1]}, {"prompt": chat, "Level": 2}]
    data = write_records(tmp_path / "p.jsonl", rows)
    run = reinforce(
        reward=f"{file}:record:3", data=data, val_data=data, batch_size=2, train_steps=1
    )
    calls = list(map(json.loads, (tmp_path / "r.py.log").read_text().splitlines()))
    text, messages = sorted(
        (call for call in calls if len(call[0]) == 3), key=lambda c: c[0][0] == chat
    )
    assert (text[0], text[3:]) == (["43="] * 3, [0, ["skip"] * 3, {"hint": [[1]] * 3}])
    assert (messages[0], messages[3:]) == ([chat] * 3, [0, [2] * 3, {"hint": [None] * 3}])
    tokenizer = mindtrain.load(run)[1]
    assert text[1] == list(map(tokenizer.decode, text[2]))
    assert messages[1] == [
        [{"role": "assistant", "content": tokenizer.decode(i)}] for i in messages[2]
    ]
    # Four of the six have a score, and the others count as nothing.
    assert (series(run, "reward/record"), series(run, "reward")) == ([1], [2])


SHARING = """
import asyncio
limit = asyncio.Semaphore(1)
async def one():
    async with limit:
        await asyncio.sleep(0.001)
    return 1
async def f(prompts): return await asyncio.gather(*(one() for _ in prompts))
async def hangs(prompts): await asyncio.sleep(99)
async def ends(prompts): exit(3)
"""


def test_async_rewards_share_one_event_loop(reinforce, tmp_path):
    (file := tmp_path / "r.py").write_text(SHARING)
    for name, message in (("hangs", "no result within"), ("ends", "SystemExit")):
        with pytest.raises(RewardError, match=message):
            reinforce(name, reward=f"{file}:{name}", call_timeout=0.3)
    assert series(reinforce(reward=f"{file}:f", train_steps=2), "reward") == [1, 1]


def test_reasoning_that_the_template_opened_is_no_answer():
    texts = "maybe 7", "maybe 3</think>7"
    turns = ([{"role": "assistant", "content": text}] for text in texts)
    episodes = [Episode(0, [], 0, turns=own, began_in_reasoning=True) for own in turns]
    assert Verifier("gsm8k").score(Group({"answer": 7}, episodes, None, 0)) == [0, 1]


FAILING = """
import random, time, torch
def f(prompts, trainer_state):
    if trainer_state.global_step == 2:
        {}
    return torch.rand(len(prompts)) + random.random()
"""
SWALLOWING = "try: time.sleep(99)\n        except: time.sleep(99)"
RETRYING = "while True:\n            try: time.sleep(99)\n            except: pass"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError in line 5: division by zero."),
        ("exit(3)", "raised SystemExit in line 5: 3."),
        ("while True: pass", "gave no result within 0.5 s"),
        (SWALLOWING, "gave no result within 0.5 s"),
        (RETRYING, "gave no result within 0.5 s"),
        ("return [0, float('nan'), 0]", "returned nan for the completion '"),
        ("return [1, 2]", "returned 2 number(s) for 3 completion(s)."),
        ("return 1.0", "returned 1.0, and no list"),
        ("return ['a'] * 3", "not all numbers"),
    ],
)
def test_a_failing_reward_is_named_and_the_run_is_saved(fault, message, reinforce, tmp_path):
    (file := tmp_path / "r.py").write_text(FAILING.format(fault))
    with pytest.raises(RewardError) as failure:
        reinforce(reward=file, call_timeout=0.5)
    said, run = str(failure.value), tmp_path / "run"
    assert said.startswith(f"The reward {file} ") and message in said
    data, line = said.partition(", from ")[2].partition(".\n")[0].split(", line ")
    with open(data) as lines:  # noqa: PTH123
        assert f"'{json.loads(list(lines)[int(line) - 1])['prompt']}'" in said
    assert last_checkpoint(run).name == "step-00000002" and f"--resume {run}" in said
    assert json.loads((run / "status.json").read_text())["state"] == "failed"
    if fault == "1 / 0":
        file.write_text(FAILING.format("pass"))
        mindtrain.fit({"resume": run})
        assert_identical_runs(reinforce("whole", reward=file), run)


def test_a_hang_is_noticed_outside_the_main_thread_too(reinforce, tmp_path):
    (file := tmp_path / "r.py").write_text(FAILING.format("time.sleep(3)"))
    failures = []

    def run():
        with pytest.raises(RewardError, match="no result") as failure:
            reinforce(reward=file, call_timeout=0.3)
        failures.append(failure)

    (thread := threading.Thread(target=run)).start()
    thread.join(60)
    assert len(failures) == 1


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def f(:", "r.py:f", "Cannot load .*r.py: SyntaxError in line 1"),
        ("\nimport absent", "r.py:f", "ModuleNotFoundError in line 2"),
        ("def length(): ...", "r.py:lenght", "no function lenght. Did you mean length"),
        ("def f(): ...\ndef g(): ...", "r.py", "Say which function"),
        ("def f(solution): ...", "r.py:f", "takes `solution`, which is no column of .*line 1"),
        ("", "absent.py:f", "does not exist"),
    ],
)
def test_a_function_that_cannot_work_is_refused_at_once(source, name, message, reinforce, tmp_path):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        reinforce(reward=f"{tmp_path}/{name}")
    assert not (tmp_path / "run").exists()


def test_a_prompt_without_an_answer_is_named_before_the_first_step(reinforce, tmp_path):
    rows = [{"prompt": f"{n}=", "answer": None if n == 7 else "1"} for n in range(9)]
    with pytest.raises(DataError, match=r"p\.jsonl, line 8: --reward exact needs an answer"):
        reinforce(reward="exact", data=write_records(tmp_path / "p.jsonl", rows))


def scores_of(name, prompt, replies):
    reward = open_reward_model(str(name))
    reward.load(torch.device("cpu"), torch.float32, lambda _: REFERENCES)
    episodes = [Episode(0, [], 0, turns=[{"role": "assistant", "content": r}]) for r in replies]
    note = {"messages": [{"role": "user", "content": prompt}]}
    return reward.score(Group(note, episodes, None, 0))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_our_reward_model_scores_as_it_was_trained(lora_rank, sorter, tmp_path, reinforce, capsys):
    settings, pairs = sorter
    pair = {"prompt": "3142=", "chosen": "1234", "rejected": "99"}
    recipe = {"objective": "reward", "data": pairs, "init_from": settings["init_from"], "lr": 0.01}
    recipe |= {"val_data": write_records(tmp_path / "v.jsonl", [pair]), "max_seq_len": 32}
    judge = tmp_path / "judge"
    mindtrain.fit(QUIET | recipe | {"train_steps": 4, "lora_rank": lora_rank, "out_dir": judge})
    good, bad = scores_of(judge, "3142=", ["1234", "99"])
    assert good != bad and good - bad == pytest.approx(series(judge, "val_margin")[-1], abs=1e-5)
    run = reinforce(objective="ppo", reward=[judge, "exact"], train_steps=1)
    assert f"{last_checkpoint(judge)}" in (run / "config.yaml").read_text()
    plan = mindtrain.plan(settings | {"reward": judge})
    size = sum(p.numel() for p in mindtrain.load(judge)[0].parameters())
    assert [phase["reward_model"] for phase in plan["phases"].values()] == [4 * size] * 2
    assert tensors(run)["model/score"].any()
    for other in (run, settings["init_from"]):
        with pytest.raises(ConfigError, match="no reward model"):
            open_reward_model(str(other))
    assert command(capsys, "chat", "--checkpoint", run, "--prompt", "3142=")[0] == 0


def test_train_llm_from_scratchs_reward_model(shared, hub, tmp_path):
    hub("openai-community/gpt2", "tokenizer*")
    base = shared / "checkpoints/train-llm-from-scratch/base_pretrained.pt"
    with torch.serialization.safe_globals([torch.torch_version.TorchVersion]):
        state = torch.load(base, weights_only=True)["model_state_dict"]
    head = torch.randn(1, state["token_embed.weight"].shape[1])
    state = {f"transformer.{k}": v for k, v in state.items()} | {"reward_head.weight": head}
    torch.save({"model_state_dict": state}, tmp_path / "reward.pt")
    model, tokenizer = mindtrain.load(base)
    ids = [*tokenizer.encode("<|user|>\nHi"), 50256, *tokenizer.encode("<|assistant|>\nNo"), 50256]
    hidden = model(torch.tensor([ids]), head=lambda inputs: {"h": inputs.hidden})["h"]
    found = scores_of(tmp_path / "reward.pt", "Hi", ["No", "A longer reply"])
    assert found[0] == pytest.approx((hidden[0, -1] @ head[0]).item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["chat", "plain", "encoder"])
def test_a_hugging_face_classifier(kind, hub, tmp_path, reinforce):
    name = "google-bert/bert-base-uncased" if kind == "encoder" else "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub(name, "tokenizer*", "config.json"))
    tokenizer.chat_template = PACKED_TEMPLATE if kind == "chat" else None
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"intermediate_size": 16, "vocab_size": len(tokenizer), "initializer_range": 0.5}
    config = (
        transformers.BertConfig(**shape)
        if kind == "encoder"
        else transformers.LlamaConfig(**shape, num_labels=1)
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    texts = {"plain": ["Why?So."], "encoder": ["Why?", "So."]}.get(kind)
    texts = texts or [tokenizer.apply_chat_template(chat, tokenize=False)]
    logits = model(**tokenizer(*texts, return_tensors="pt")).logits[0]
    expected = logits[1] - logits[0] if kind == "encoder" else logits[0]
    found = scores_of(tmp_path / "judge", "Why?", ["So.", "so " * 3000])
    assert found[0] == pytest.approx(expected.item(), abs=1e-5)
    if kind == "encoder":
        assert series(reinforce(reward=tmp_path / "judge", train_steps=1), "reward_std")[0] > 0


def test_a_model_that_scores_by_its_own_code_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["InternLM2ForRewardModel"]}')
    with pytest.raises(ConfigError, match=r"InternLM2ForRewardModel.*FILE\.py:FUNCTION"):
        open_reward_model(str(tmp_path))
