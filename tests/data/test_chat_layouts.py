"""The same conversations, written as each tool writes them, give the same rows and masks."""

import json
import random
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mindtrain
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus
from mindtrain.data.sources.iterables import spool
from mindtrain.tokenizer.loading import load_tokenizer
from tests.support import command, write_records

WORDS = ["cat", "小猫", "it's", '"so"', "a,b;c", "x\ny", "\\n", "nan", "None", "[1]", "{k}", "] ["]
ARGUMENTS = {
    "timer": {"minutes": 2.5},
    "weather": {"city": "北京", "days": ["mon", "tue"]},
    "now": {},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": dict.fromkeys(keys, "any")}}
    for name, keys in list(ARGUMENTS.items())[:2]
]


@pytest.fixture(scope="module")
def byte_tokenizer(tmp_path_factory):
    """A folder with a tokenizer of single bytes and our ChatML, which transformers can load too."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    folder = tmp_path_factory.mktemp("bytes")
    backend.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": ChatTemplate(load_tokenizer(folder)).source}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def random_chat(rng, kind):
    """Returns the messages, and for a pair the rejected reply."""

    def text():
        return " ".join(["Say", *rng.choices(WORDS, k=rng.randint(1, 4))])

    messages = [turn("system", text())] * (rng.random() < 0.5)
    rounds = rng.randint(1, 3)
    for number in range(rounds):
        messages.append(turn("user", text()))
        if kind == "tools":
            names = rng.sample(sorted(ARGUMENTS), rng.randint(1, 2))
            functions = [{"name": name, "arguments": ARGUMENTS[name]} for name in names]
            calls = [{"type": "function", "function": function} for function in functions]
            messages.append(turn("assistant", rng.choice(["", text()]), tool_calls=calls))
            messages += [turn("tool", text()) for _ in names]
        is_last = number == rounds - 1
        more = {"reasoning_content": text()} if kind == "reasoning" and is_last else {}
        more |= {"weight": 0} if kind == "marks" and not is_last and rng.random() < 0.7 else {}
        messages.append(turn("assistant", text(), **more))
    return messages, text() + " not"


def split(messages):
    """Returns the system column, the earlier rounds, the last question and its answer."""
    system = {"system": messages[0]["content"]} if messages[0]["role"] == "system" else {}
    texts = [message["content"] for message in messages[len(system) :]]
    *history, (asked, answer) = map(list, zip(texts[::2], texts[1::2], strict=True))
    return system, history, asked, answer


def columns(prompt, response, reasoning=None):
    def write(messages, _):
        system, history, asked, answer = split(messages)
        thought = {reasoning: messages[-1]["reasoning_content"]} if reasoning else {}
        return system | {"history": history, prompt: asked, response: answer} | thought

    return write


def rounds(asked, answered):
    def write(messages, _):
        system, history, *last = split(messages)
        return system | {"conversation": [{asked: a, answered: b} for a, b in [*history, last]]}

    return write


def transcript(messages, separator="\n\n"):
    names = {"system": "System", "user": "Human", "assistant": "Assistant"}
    return "".join(f"{separator}{names[m['role']]}: {m['content']}" for m in messages)


def sharegpt(messages):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[m["role"]], "value": m["content"]} for m in messages]


def marked(key, learned, unlearned):
    def write(messages, _):
        marks = [{key: unlearned if "weight" in m else learned} for m in messages]
        plain = [turn(m["role"], m["content"]) for m in messages]
        return {"messages": [a | b for a, b in zip(plain, marks, strict=True)]}

    return write


def functions(message):
    return [call["function"] for call in message.get("tool_calls", [])]


def typed_parts(messages, _):
    def parts(message):
        values = [("reasoning", message.get("reasoning_content")), ("text", message["content"])]
        values += [("tool_call", json.dumps(function)) for function in functions(message)]
        return [{"type": kind, "value": value} for kind, value in values if value]

    return {"messages": [turn(m["role"], parts(m)) for m in messages]}


def string_arguments(messages, _):
    def calls(message):
        return [
            {"function": f | {"arguments": json.dumps(f["arguments"], separators=(",", ":"))}}
            for f in functions(message)
        ]

    return {"messages": [m | {"tool_calls": calls(m)} for m in messages]}


def tool_roles(messages, _):
    turns = []
    for message in messages:
        role = "tool_response" if message["role"] == "tool" else message["role"]
        turns += [turn(role, message["content"])] * bool(message["content"])
        turns += [turn("tool_call", json.dumps(function)) for function in functions(message)]
    return {"messages": turns, "tools": [json.dumps(tool) for tool in TOOLS]}


def observations(messages, _):
    turns = []
    for message in messages:
        role = "observation" if message["role"] == "tool" else message["role"]
        turns += [{"from": role, "value": message["content"]}] * bool(message["content"])
        if calls := functions(message):
            turns.append({"from": "function_call", "value": json.dumps(calls)})
    return {"conversations": turns, "tools": json.dumps(TOOLS)}


def tool_use_parts(messages, _):
    def convert(message):
        if message["role"] == "tool":
            return turn("user", [{"type": "tool_result", "content": message["content"]}])
        uses = [
            {"type": "tool_use", "name": f["name"], "input": f["arguments"]}
            for f in functions(message)
        ]
        return turn(message["role"], [{"type": "text", "text": message["content"]}, *uses])

    return {"messages": list(map(convert, messages))}


def pair_columns(write):
    def layout(messages, worse):
        system, history, asked, answer = split(messages)
        return system | {"history": history, "instruction": asked} | write(answer, worse)

    return layout


def rejected(messages, worse):
    return [*messages[:-1], turn("assistant", worse)]


def standard(messages, _):
    return {"messages": messages}


LAYOUTS = {
    "plain": [
        standard,
        lambda m, _: {"conversations": sharegpt(m)},
        lambda m, _: {"messages": {key: [t[key] for t in m] for key in ("role", "content")}},
        lambda m, _: {"messages": [json.dumps(t) for t in m]},
        lambda m, _: {"text": transcript(m)},
        lambda m, _: {"text": transcript(m, "### ")},
        lambda m, _: {"completion": m, "label": True},
        columns("instruction", "output"),
        columns("query", "response"),
        columns("q", "a"),
        columns("message_1", "message_2"),
        rounds("human", "assistant"),
        rounds("input", "output"),
        typed_parts,
    ],
    "reasoning": [
        standard,
        columns("instruction", "output", "reasoning"),
        columns("input", "content", "reasoning_content"),
        columns("Question", "Response", "Complex_CoT"),
        typed_parts,
    ],
    "marks": [
        standard,
        marked("loss", True, False),
        marked("train", None, False),
        marked("loss_weight", 1.0, 0.0),
        marked("loss_scale", "1", "0"),
        marked("masked", False, True),
        lambda m, _: marked("", None, None)(m, _) | {"loss_mask": [t.get("weight", 1) for t in m]},
    ],
    "tools": [standard, string_arguments, tool_roles, observations, typed_parts, tool_use_parts],
    "pairs": [
        lambda m, w: {"chosen": m, "rejected": rejected(m, w)},
        lambda m, w: {"prompt": m[:-1], "chosen": m[-1:], "rejected": rejected(m, w)[-1:]},
        lambda m, w: {"chosen_messages": m, "rejected_messages": rejected(m, w)},
        lambda m, w: {"messages": m, "rejected_messages": rejected(m, w)},
        lambda m, w: {"messages": m, "rejected_response": w},
        lambda m, w: {"messages": m, "rejected_response": [turn("assistant", w)]},
        lambda m, w: {"chosen": transcript(m), "rejected": transcript(rejected(m, w))},
        lambda m, w: {
            "prompt": transcript(m[:-1]) + "\n\nAssistant:",
            "chosen": " " + m[-1]["content"],
            "rejected": " " + w,
        },
        lambda m, w: {
            "conversations": sharegpt(m[:-1]),
            "chosen": sharegpt(m)[-1],
            "rejected": sharegpt(rejected(m, w))[-1],
        },
        pair_columns(lambda a, b: {"chosen_response": a, "rejected_response": b}),
        pair_columns(lambda a, b: {"response": a, "rejected_response": b}),
        pair_columns(lambda a, b: {"output": [a, b]}),
        pair_columns(
            lambda a, b: {"answers": [{"answer": b, "rank": 2}, {"answer": a, "rank": 1}]}
        ),
    ],
}


class ArrowDataset(list):
    features = "as a Hugging Face dataset has"


def containers(records, folder):
    """Yields the records as each of these libraries saves them."""
    folder.mkdir()
    frame, table = pd.DataFrame(records), pa.Table.from_struct_array(pa.array(records))
    yield write_records(folder / "plain.jsonl", records)
    (folder / "nan.json").write_text(json.dumps(frame.to_dict("records"), indent=1))
    frame.to_json(folder / "null.jsonl", orient="records", lines=True)
    frame.to_csv(folder / "python.csv")
    pq.write_table(table, folder / "padded.parquet")
    yield from (
        folder / name for name in ("nan.json", "null.jsonl", "python.csv", "padded.parquet")
    )
    table.to_pandas().to_csv(folder / "numpy.tsv", sep="\t", index=False)
    yield folder / "numpy.tsv"
    with pa.ipc.new_stream(folder / "padded.arrow", table.schema) as stream:
        stream.write_table(table)
    yield folder / "padded.arrow"
    with zipfile.ZipFile(folder / "packed.zip", "w") as archive:
        archive.write(folder / "plain.jsonl", "chats/plain.jsonl")
    yield folder / "packed.zip"
    yield spool(ArrowDataset(table.to_pylist()), str(folder))


def prepare(file, tokenizer, kind="conversations"):
    config = DataConfig((str(file),), max_seq_len=4096, cache_dir=str(file.parent / "cache"))
    return Corpus(config).prepare(tokenizer, kind)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_layout_in_every_container_gives_the_same_rows(kind, byte_tokenizer, tmp_path):
    rng, tokenizer = random.Random(kind), load_tokenizer(byte_tokenizer)
    chats, expected = [random_chat(rng, kind) for _ in range(6)], None
    for number, layout in enumerate(LAYOUTS[kind]):
        tools = {"tools": TOOLS} if kind == "tools" else {}
        records = [tools | layout(*chat) for chat in chats]
        for file in containers(records, tmp_path / str(number)):
            data = prepare(file, tokenizer, "pairs" if kind == "pairs" else "conversations")
            expected = expected or data.sha256  # It hashes the mask with the tokens.
            lost = data.details["unused_chars"] + data.details["dropped_chars"]
            assert (data.sha256, data.documents, lost) == (expected, 6, 0), file


def stored(data):
    """Returns each conversation's ids and mask, in the file's order."""
    rows = [rows.sequences(i) for rows in (data.train, data.val) for i in range(len(rows))]
    found = {number: tokens for row in rows for number, tokens in row.items()}
    return [((found[n] % 2**31).tolist(), (found[n] >= 2**31).tolist()) for n in sorted(found)]


@pytest.mark.parametrize("kind", ["plain", "reasoning", "marks", "tools"])
def test_our_rows_are_those_of_apply_chat_template(kind, byte_tokenizer, tmp_path):
    rng, tools = random.Random(kind), TOOLS if kind == "tools" else None
    chats = [random_chat(rng, kind)[0] for _ in range(6)]
    file = write_records(tmp_path / "a.jsonl", [{"messages": m, "tools": tools} for m in chats])
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(byte_tokenizer)

    def encode(messages, **options):
        return theirs.apply_chat_template(messages, tools, return_dict=False, **options)

    rows = stored(prepare(file, load_tokenizer(byte_tokenizer)))
    for messages, (ids, mask) in zip(chats, rows, strict=True):
        assert ids == encode(messages)
        learned = [
            place
            for n, message in enumerate(messages)
            if message["role"] == "assistant" and "weight" not in message
            for place in range(
                len(encode(messages[:n], add_generation_prompt=True)),
                len(encode(messages[: n + 1])) - 1,  # A newline follows the end token.
            )
        ]
        assert [place for place, is_learned in enumerate(mask) if is_learned] == learned


BARE = "{% for m in messages %}<|im_start|>{{ m.role }}\\n{{ m.content }}<|im_end|>{% endfor %}"
KNOWS_CALLS = BARE.replace("<|im_end|>", "{{ m.tool_calls | default('') }}<|im_end|>")
NO_TOOL_ROLE = BARE.replace("messages", "messages if m.role != 'tool'")


@pytest.mark.parametrize(
    "template",
    [NO_TOOL_ROLE, KNOWS_CALLS, pytest.param("SmolLM2-135M-Instruct", marks=pytest.mark.slow)],
    ids=["no tool role", "knows calls", "SmolLM2"],
)
def test_a_template_without_tools_is_saved_as_one_that_gives_the_rows(
    template, byte_tokenizer, hub, fit, tmp_path, capsys
):
    rng, folder = random.Random(0), tmp_path / "tokenizer"
    if "{%" in template:
        folder.mkdir()
        load_tokenizer(byte_tokenizer).with_chat_template(template).save(folder)
    else:
        folder = hub(f"HuggingFaceTB/{template}", "*.json", "merges.txt")
    kinds = ("plain", "marks", "reasoning", "tools") * 4
    chats = [(random_chat(rng, kind)[0], TOOLS if kind == "tools" else None) for kind in kinds]
    file = write_records(tmp_path / "a.jsonl", [{"messages": m, "tools": t} for m, t in chats])
    rows = [ids for ids, _ in stored(prepare(file, load_tokenizer(folder)))]
    assert "no place for tools: written as text in 4 conversations" in capsys.readouterr().err

    def in_transformers(source):
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(source)
        if template.startswith("Smol"):
            theirs = transformers.AutoTokenizer.from_pretrained(source)
        return [theirs.apply_chat_template(m, t, return_dict=False) for m, t in chats]

    original = in_transformers(folder)
    assert (rows[::4], rows[1::4]) == (original[::4], original[1::4])
    settings = {"objective": "sft", "data": file, "tokenizer": folder, "max_seq_len": 2048}
    run = fit(**settings, batch_size=1, train_steps=2, stop_after=1)
    mindtrain.fit({"resume": run})
    assert command(capsys, "export", "--checkpoint", run, "--out", tmp_path / "hf")[0] == 0
    assert in_transformers(tmp_path / "hf") == rows
