"""Answers for a file of prompts, and from Python."""

import json

import pytest
import torch

import mindtrain
from tests.assistant import CHINESE, user
from tests.support import command, write_records

ASKED = {"你好": CHINESE, "Count.": "one two three four five six"}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_each_prompt_of_a_file_gets_a_conversation_of_its_own(assistant, name, tmp_path, capsys):
    file = tmp_path / name
    file.write_text("\ufeff" + ("prompt\r\n" if name == "a.csv" else "") + "你好\r\n\r\nCount.\r\n")
    if name == "a.jsonl":
        write_records(file, [{"prompt": prompt, "response": "unseen"} for prompt in ASKED])
    words = ["chat", "--checkpoint", assistant, "--prompts-file", file, "--greedy"]
    results = json.loads(command(capsys, *words, "--json")[1])["results"]
    assert {result["prompt"]: result["reply"] for result in results} == ASKED
    assert f"> 你好\n{CHINESE}\n" in command(capsys, *words)[1]


def test_generate_points_a_chat_model_to_chat(assistant, trained, capsys):
    for run, points in ((assistant, True), (trained, False)):
        said = command(capsys, "generate", "--checkpoint", run, "--max-new-tokens", 1)[2]
        assert (f"mindtrain chat --checkpoint {run} --prompt" in said) == points


def test_a_loaded_model_chats(assistant):
    model, tokenizer = mindtrain.load(assistant)
    assert mindtrain.chat(model, tokenizer, "你好", temperature=0) == CHINESE
    reply = mindtrain.chat(model, tokenizer, [user("Count.")], temperature=0, stop=" four")
    assert reply == "one two three"
    with pytest.raises(mindtrain.MindtrainError, match="Did you mean temperature"):
        mindtrain.chat(model, tokenizer, "你好", temprature=0)


def test_a_loaded_model_and_a_users_own_generate_what_a_plain_loop_does(trained):
    model, tokenizer = mindtrain.load(trained)
    ids = tokenizer.encode("the cat")
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids]))[0, -1, : tokenizer.vocab_size].argmax()))
    expected = tokenizer.decode(ids).removeprefix("the cat")
    for each in (model, torch.nn.Sequential(model)):
        sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        assert mindtrain.generate(each, tokenizer, "the cat", **sampling) == expected
        assert mindtrain.generate(each, tokenizer, ["a", "the cat"], **sampling)[1] == expected
