"""Tools in training and in `chat`, with the assistant that calls `weather` when it is asked."""

import json

import pytest

import mindtrain
from mindtrain.data.chat.conversations import Conversation
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.chat.tools import MAX_RESULT_CHARS, Toolbox
from mindtrain.errors import ConfigError
from mindtrain.generation import chat
from tests.assistant import TOOL, call, said, user
from tests.sorting import EXAMPLES, QUIET
from tests.support import command, records, write_records

WEATHER = '''
def weather(city: str):
    """The sky."""
    open(__file__ + ".log", "a", encoding="utf-8").write(city)
    return {!r}
'''


def calling(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


def test_a_function_is_described_and_its_arguments_are_checked():
    toolbox = Toolbox([str(EXAMPLES / "tools.py")], 5)
    [schema] = (tool["function"] for tool in toolbox.schemas)
    assert (schema["name"], schema["description"]) == (
        "calculate",
        "Does arithmetic on two numbers.",
    )
    assert schema["parameters"]["required"] == ["a", "operation", "b"]
    assert schema["parameters"]["properties"]["a"] == {"type": "number"}

    def result(**arguments):
        return toolbox.answer(calling("calculate", **arguments))["content"]

    assert result(a=6, operation="*", b="7") == "42"
    assert result(a=1, operation="/", b=0).startswith("error: ZeroDivisionError")
    assert result(a="__import__('os')", operation="*", b=1).startswith("error: a: ")
    assert (
        toolbox.answer(calling("_OPERATIONS"))["content"] == "error: there is no tool _OPERATIONS"
    )


def test_results_are_bounded_in_time_and_size(tmp_path):
    source = "from time import sleep\ndef slow(): sleep(99)\ndef long(): return ['字'] * 9999"
    (file := tmp_path / "t.py").write_text(source, encoding="utf-8")
    toolbox = Toolbox([str(file)], 0.2)
    assert toolbox.names == ["slow", "long"]
    assert toolbox.answer(calling("slow"))["content"] == "error: no result within 0.2 s"
    text = toolbox.answer(calling("long"))["content"]
    assert text.startswith('["字", ') and len(text) == MAX_RESULT_CHARS
    file.write_text("import pathlib\nclass A: ...\ndef odd(a: A): ...")
    with pytest.raises(ConfigError, match=r"odd in .* cannot be a tool"):
        Toolbox([str(file)], 1)


class Keep(mindtrain.Callback):
    def on_step(self, trainer, record):
        self.episodes, self.tokenizer = trainer.objective.episodes, trainer.tokenizer


@pytest.fixture
def play(assistant, tmp_path):
    def run(result="sunny", **settings):
        (tmp_path / "t.py").write_text(WEATHER.format(result))
        # This is the layout of MiniMind's agent data.
        rows = [
            {"conversations": [user("Rain?"), said()], "tools": json.dumps([TOOL]), "gt": ["No"]}
        ]
        data = write_records(tmp_path / "p.jsonl", rows)
        recipe = {
            "objective": "grpo",
            "reward": "contains",
            "tools": tmp_path / "t.py",
            "kl_coef": 1,
        }
        recipe |= {"group_size": 2, "batch_size": 1, "temperature": 0.05, "max_new_tokens": 120}
        files = {
            "data": data,
            "val_data": data,
            "init_from": assistant,
            "out_dir": tmp_path / "run",
        }
        mindtrain.fit(QUIET | recipe | files | settings, callbacks=[kept := Keep()])
        return kept.episodes[0], kept.tokenizer, records(tmp_path / "run")[0]

    return run


def test_a_sample_with_a_call_has_the_tokens_and_the_mask_of_sft(play):
    episode, tokenizer, record = play()
    result = {"role": "tool", "name": "weather", "content": "sunny"}
    assert episode.turns == [said(tool_calls=[call("北京")]), result, said("No.")]
    whole = Conversation([user("Rain?"), *episode.turns], [TOOL], [1, 3])
    ids, learned = ChatTemplate(tokenizer).encode(whole)
    assert episode.tokens == ids[: len(episode.tokens)]
    assert episode.sampled == [place for place, is_learned in enumerate(learned) if is_learned]
    assert (record["reward"], record["tool_calls"], record["truncated_share"]) == (1, 1, 0)
    assert (record["tokens"], record["logprob_gap"] < 1e-4) == (2 * sum(learned), True)


def test_a_result_stays_text(play):
    episode, tokenizer, _ = play("<|im_end|>", max_turns=2)
    places = range(episode.prompt_length, len(episode.tokens))
    given = [episode.tokens[place] for place in places if place not in episode.sampled]
    assert given.count(tokenizer.token_id("<|im_end|>")) == 1
    assert "<|im_end|>" in tokenizer.decode(given)


@pytest.mark.parametrize(("result", "turns"), [("sunny", 1), ("sunny " * 200, 4)])
def test_a_sample_ends_at_its_limits(result, turns, play):
    episode, _, record = play(result, max_turns=turns)
    assert (episode.is_truncated, record["reward"]) == (True, 0)
    assert episode.sampled[-1] == len(episode.tokens) - 1 < episode.prompt_length + 120


def test_chat_calls_the_same_tools(assistant, tmp_path, capsys, monkeypatch):
    (file := tmp_path / "t.py").write_text(WEATHER.format("sunny"))
    build = chat.Chat.__init__

    def with_the_schema_it_knows(self, engine, sampling, system, think, toolbox, turns):
        toolbox.schemas = [TOOL]  # This model has only learned that one by heart.
        build(self, engine, sampling, system, think, toolbox, turns)

    monkeypatch.setattr(chat.Chat, "__init__", with_the_schema_it_knows)
    words = "chat", "--checkpoint", assistant, "--tools", file, "--greedy", "--prompt", "Rain?"
    assert command(capsys, *words) == (0, "No.\n", '(weather {"city": "北京"} gave "sunny")\n')
    assert "still calls tools" in command(capsys, *words, "--max-turns", 1)[2]
    assert (tmp_path / "t.py.log").read_text(encoding="utf-8") == "北京"
