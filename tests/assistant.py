"""A tiny chat model that has learned by heart to speak Chinese, to reason and to call tools."""

import mindtrain
from tests.support import SMALL, write_records

CHINESE = "你好！龘🙂是个难写的字。"  # Some of its characters take several tokens.
MARKUP = "<b>bold</b> <img src=x onerror=alert(1)> **stars**"
THOUGHT, SUM = "Two and three make five.", "It is 5."
TOOL = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}},
}


def user(text):
    return {"role": "user", "content": text}


def said(text="", **more):
    return {"role": "assistant", "content": text, **more}


def call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def train_assistant(folder):
    asked = [user("Rain?"), said(tool_calls=[call("北京")])]
    chats = [
        {"messages": [user("你好"), said(CHINESE)]},
        {"messages": [user("Count."), said("one two three four five six")]},
        {"messages": [user("Markup."), said(MARKUP)]},
        {"messages": [user("2+3?"), said(SUM, reasoning_content=THOUGHT)]},
        {"messages": [*asked, {"role": "tool", "content": "sunny"}, said("No.")], "tools": [TOOL]},
        {
            "messages": [user("Both?"), said(tool_calls=[call("北京"), call("Oslo")])],
            "tools": [TOOL],
        },
    ]
    data, words = write_records(folder / "chats.jsonl", chats * 10), folder / "words.txt"
    words.write_text(data.read_text() + "你好！是个难写的字。北京\n" * 20)
    small = SMALL | {"vocab_size": 420, "hidden_size": 64, "max_seq_len": 256, "log_every": 20}
    mindtrain.fit(small | {"data": words, "train_steps": 1, "out_dir": folder / "start"})
    recipe = {"objective": "sft", "train_steps": 120, "lr": 5e-3, "batch_size": 3}
    files = {"data": data, "val_data": data, "init_from": folder / "start"}
    mindtrain.fit(small | recipe | files | {"out_dir": folder / "assistant"})
    return folder / "assistant"
