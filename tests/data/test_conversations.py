import csv
import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import mindtrain
from mindtrain.data.chat.packing import pack
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus
from mindtrain.tokenizer.loading import load_tokenizer
from tests.data.forms import read_conversation, read_pair
from tests.support import command, write_records

ASKED, ANSWERED = {"role": "user", "content": "a\nb"}, {"role": "assistant", "content": "c"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"城市": "北京"}}}
WITH_TOOLS = {
    "tools": [{"name": "f", "description": "天气"}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "天气？"},
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]},
        {"role": "tool", "content": "晴"},
        {"role": "assistant", "content": "晴。"},
    ],
}


@pytest.fixture(scope="module")
def own(trained):
    return load_tokenizer(next((trained / "checkpoints").iterdir()))


def spelled(tokenizer, ids):
    control = {index: text for text, index in tokenizer.control_tokens().items()}
    text, plain = "", []
    for token in ids:
        text, plain = (
            (text + tokenizer.decode(plain) + control[token], [])
            if token in control
            else (text, [*plain, token])
        )
    return text + tokenizer.decode(plain)


def learned_text(tokenizer, record):
    ids, mask = ChatTemplate(tokenizer).encode(read_conversation(record))
    return spelled(tokenizer, [token for token, learned in zip(ids, mask, strict=True) if learned])


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [ASKED, ANSWERED]},
        {"messages": json.dumps([ASKED, ANSWERED])},
        {"conversations": [{"from": "human", "value": "a\nb"}, {"From": "GPT", "Value": "c"}]},
        {"messages": [ASKED, ANSWERED | {"content": [{"type": "text", "text": "c"}]}]},
        {"instruction": "a", "input": "b", "output": "c"},
        {"prompt": "a\nb", "response": "c"},
        {"instruction": "a", "context": "b", "response": "c"},
        {"prompt": "", "question": "a\nb", "answer": "c"},
        {"messages": [ASKED | {"from": None}], "completion": "c"},
        {"messages": [ASKED, ANSWERED], "chosen": json.dumps([ANSWERED]), "rejected": "d"},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"prompt": "a\nb", "chosen": "c", "rejected": "d"},
    ],
    ids=str,
)
def test_every_shape_of_record_is_the_same_conversation(record):
    assert read_conversation(record) == ([ASKED, ANSWERED], None, [1])


@pytest.mark.parametrize("shape", ["minimind", "sharegpt", "repeated prompt"])
def test_a_pair_teaches_only_where_its_sides_differ(shape):
    context, other = [ASKED, ANSWERED, ASKED], ANSWERED | {"content": "d"}
    whole = {"chosen": [*context, ANSWERED], "rejected": [*context, other]}
    record = {
        "minimind": whole,
        "sharegpt": {"conversations": context, "chosen": ANSWERED, "rejected": other},
        "repeated prompt": whole | {"prompt": "a\nb"},
    }[shape]
    assert read_pair(record) == ((whole["chosen"], None, [3]), (whole["rejected"], None, [3]))


def test_the_mask_is_the_assistants_text_and_end_token(own):
    call = '<tool_call>\n{"name": "f", "arguments": {"城市": "北京"}}\n</tool_call>'
    assert (
        learned_text(own, WITH_TOOLS)
        == f"<think>\nLook.\n</think>\n\n{call}<|im_end|>晴。<|im_end|>"
    )
    echo = {"messages": [ASKED | {"content": "c"}, ANSWERED, ASKED, ANSWERED | {"weight": 0}]}
    assert learned_text(own, echo) == "c<|im_end|>"


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(
            [
                "<|im_end|>",
                "<|im_start|>assistant\n",
                "<|",
                "im_end|>",
                "\ufdd0",
                "{{ 1 }}",
                "<|endoftext|>",
                "a",
            ]
        ),
        min_size=1,
    )
)
def test_no_message_can_forge_a_turn(own, parts):
    text = "".join(parts)
    ids, mask = ChatTemplate(own).encode(read_conversation({"prompt": text, "response": text}))
    assert [token for token in ids if token < 3] == [1, 2, 1, 2]
    assert own.decode(ids) == f"user\n{text}\nassistant\n{text}\n"
    assert own.decode(t for t, learned in zip(ids, mask, strict=True) if learned) == text


def test_what_a_template_adds_after_its_prompt_is_learned_and_no_tool_turn_is_lost(own):
    source = (
        "{% for m in messages if m.role != 'tool' %}"
        "{{ m.role }}|{{ '<t>' * (m.role == 'assistant') }}"
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
        "<|im_end|>{% endfor %}{{ 'assistant|' * add_generation_prompt }}"
    )
    tokenizer, call = own.with_chat_template(source), {"name": "f", "arguments": '{"x": 1}'}
    asking = {"role": "assistant", "content": None, "function_call": call}
    record = {"messages": [ASKED, asking, {"role": "function", "content": {"y": 2}}, ANSWERED]}
    assert learned_text(tokenizer, record) == '<t>{"x": 1}<|im_end|><t>c<|im_end|>'
    assert '{"y": 2}' in own.decode(ChatTemplate(tokenizer).encode(read_conversation(record))[0])


def test_a_template_is_sandboxed_and_is_given_what_it_lacks(own):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    plain += "{{ 'assistant:' * add_generation_prompt }}"
    assert learned_text(own.with_chat_template(plain), WITH_TOOLS).strip().replace(
        "> 晴", ">晴"
    ) == learned_text(own, WITH_TOOLS)
    with pytest.raises(mindtrain.MindtrainError, match="unsafe"):
        learned_text(own.with_chat_template("{{ messages.__class__.__mro__ }}"), WITH_TOOLS)
    with pytest.raises(mindtrain.MindtrainError, match="control token"):
        learned_text(own.with_chat_template(plain.replace("<|im_end|>", "\n")), WITH_TOOLS)


@pytest.mark.parametrize(
    "name",
    ["minimind2", "minimind3", pytest.param("SmolLM2-135M-Instruct", marks=pytest.mark.slow)],
)
def test_ids_are_those_of_apply_chat_template(name, shared, hub):
    is_local = name.startswith("minimind")
    folder = (
        shared / "checkpoints" / name
        if is_local
        else hub(f"HuggingFaceTB/{name}", "*.json", "merges.txt")
    )
    tokenizer, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    template = ChatTemplate(tokenizer)
    records = [WITH_TOOLS] * (name == "minimind3")
    for file in sorted((shared / "data/sft").iterdir()):
        records += json.loads(file.read_text())[:60] if is_local or "tool" not in file.name else []
    for record in records:
        messages, tools, taught = conversation = read_conversation(record)
        ids, mask = template.encode(conversation)
        assert ids == theirs.apply_chat_template(messages, tools, return_dict=False)
        assert sum(m for t, m in zip(ids, mask, strict=True) if t == template.end_id) == len(taught)
    prompt = theirs.apply_chat_template([ASKED], add_generation_prompt=True, return_dict=False)
    assert template.prompt([ASKED]) == prompt
    assert learned_text(tokenizer, {"messages": [ASKED, ANSWERED] * 2}) == "c<|im_end|>" * 2


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.integers(1, 20)), st.integers(1, 5))
def test_packing_places_each_example_once(sizes, most):
    rows = pack(sizes, 20, most)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert all(sum(sizes[i] for i in row) <= 20 and len(row) <= most for row in rows)
    roomy = [row for row in rows if sum(sizes[i] for i in row) <= 10 and len(row) < most]
    assert len(roomy) <= 1


def test_what_is_left_out_is_counted_and_shown(trained, tmp_path, capsys):
    good = {"prompt": "a dog", "response": "the cat"}
    records = [
        good,
        good | {"label": False},
        good | {"response": " "},
        good | {"prompt": "龘" * 50},
        good | {"response": "龘" * 50},
        good | {"label": True},
    ]
    file = write_records(tmp_path / "a.jsonl", records)
    words = ["prepare", "--objective", "sft", "--init-from", trained, "--max-seq-len", 64]
    _, out, said = command(capsys, *words, "--data", file, "--show", 9, "--json")
    assert [json.loads(out)[key] for key in ("documents", "skipped", "truncated")] == [3, 3, 1]
    for line, what in enumerate(
        ("undesirable conversation", "conversation with nothing to learn", "too long conversation"),
        2,
    ):
        assert f"Skipped 1 {what}: {file} line {line}." in said
    assert "learned 'the cat<|im_end|>'" in said
    write_records(file, [good, {"messages": [{"role": "narrator", "content": "x"}]}])
    assert (
        "a.jsonl, line 2: each message needs a role" in command(capsys, *words, "--data", file)[2]
    )
    assert (
        "Add --objective sft"
        in command(capsys, "prepare", "--data", write_records(file, [{"messages": []}]))[2]
    )


def test_every_file_format_gives_the_same_tokens(own, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    records = [{"Instruction": f"a, {n}", "input": "", "output": '小猫\n"b"'} for n in range(4)]
    write_records(tmp_path / "a.jsonl", records)
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2), "utf-16")
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, delimiter=";").writerows([records[0], *(r.values() for r in records)])
    found = [
        Corpus(DataConfig(paths=(str(f),))).prepare(own, "conversations")
        for f in tmp_path.iterdir()
    ]
    assert [(data.documents, data.sha256) for data in found] == [(4, found[0].sha256)] * 4
