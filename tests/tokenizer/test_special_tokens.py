"""--special-tokens and --chat-template, and LoRA on tokens that its base has not learned."""

import peft
import pytest
import torch
import transformers

import mindtrain
from mindtrain.tokenizer.loading import load_tokenizer
from mindtrain.training.assembly.vocabulary import customised
from tests.support import assert_identical_runs, command, flags, tensors, write_records

THINK = ["<think>", "</think>"]
TUNE = {"max_seq_len": 96, "batch_size": 2, "train_steps": 4, "log_every": 1, "tracker": "none"}
TUNE |= {"tracking.picture": False, "device": "cpu", "objective": "sft", "lr": 1e-2}
ZEPHYR = (
    "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)
load = transformers.AutoModelForCausalLM.from_pretrained


def export(capsys, run, form, out):
    status, printed, said = command(
        capsys, "export", "--checkpoint", run, "--format", form, "--out", out
    )
    assert status == 0, said
    assert "same logits" in printed
    return out


@pytest.fixture(params=["sentencepiece", "json"])
def base(request, trained, base_model):
    return trained if request.param == "sentencepiece" else base_model()


def test_declared_tokens_are_read_and_shown_and_all_others_stay_text(base):
    plain = mindtrain.load(base)[1]
    tokenizer = customised(plain, (*THINK, "<|im_start|>", "cat"))
    size, start = plain.vocab_size, plain.token_id("<|im_start|>")
    text = "<think>a dog</think><|im_start|><|im_end|> x"
    rest = plain.encode("<|im_end|> x")
    assert tokenizer.encode(text) == [size, *plain.encode("a dog"), size + 1, start, *rest]
    assert len(tokenizer.encode("cat")) == 1
    assert tokenizer.decode(tokenizer.encode(text + "scatter")) == text + "scatter"
    assert tokenizer.token_bytes()[tokenizer.encode(text)].sum() == len(text)


def test_new_tokens_resize_the_model_and_survive_a_resume_and_an_export(
    base, chats, tmp_path, capsys
):
    settings = TUNE | {"init_from": base, "data": chats, "special_tokens": THINK}
    mindtrain.fit(settings | {"out_dir": tmp_path / "whole"})
    mindtrain.fit(settings | {"out_dir": tmp_path / "run", "stop_after": 2})
    mindtrain.fit(settings | {"out_dir": tmp_path / "run", "resume": True})
    assert_identical_runs(tmp_path / "whole", tmp_path / "run")
    model, tokenizer = mindtrain.load(tmp_path / "run")
    ids = tokenizer.encode(text := "a dog<think>小猫</think> sees")
    assert ids.count(size := mindtrain.load(base)[1].vocab_size) == ids.count(size + 1) == 1
    folder = export(capsys, tmp_path / "run", "hf", tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert (
        theirs.encode(text, add_special_tokens=False) == ids == load_tokenizer(folder).encode(text)
    )
    inputs = torch.tensor([ids])
    torch.testing.assert_close(load(folder)(inputs).logits, model(inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tied", "spare_rows"), [(True, 0), (False, 16)])
def test_a_new_row_is_the_mean_and_the_old_ones_stay(base_model, chats, tied, spare_rows, tmp_path):
    folder = base_model(tied, spare_rows)
    settings = {"init_from": folder, "data": chats, "special_tokens": THINK, "lr": 1e-12}
    mindtrain.fit(TUNE | settings | {"train_steps": 1, "out_dir": tmp_path / "run"})
    ids = torch.arange(9)[None]
    before, after = load(folder)(ids).logits[..., :304], mindtrain.load(tmp_path / "run")[0](ids)
    assert after.shape[-1] == 320
    torch.testing.assert_close(after[..., :304], before, atol=1e-4, rtol=0)
    torch.testing.assert_close(after[..., 304], before.mean(dim=-1), atol=1e-4, rtol=0)


def test_a_trained_tokenizer_leaves_room_for_them(fit, tmp_path):
    file = write_records(
        tmp_path / "a.jsonl", [{"text": f"<think>{n} cats</think>"} for n in range(99)]
    )
    model, tokenizer = mindtrain.load(fit(data=file, vocab_size=288, special_tokens=THINK))
    assert tokenizer.vocab_size <= model.config.vocab_size == 288
    assert tokenizer.encode("<think>") == [tokenizer.vocab_size - 2]


def test_an_undeclared_token_in_a_chat_is_counted(base_model, chats, capsys):
    words = [
        "prepare",
        "--objective",
        "sft",
        "--data",
        chats,
        "--tokenizer",
        base_model(),
        "--show",
        1,
    ]
    for _ in range(2):  # The second reads the cache.
        _, shown, said = command(capsys, *words)
        assert "<|mine|> (8)" in said and "<|im_start|> (4)" in said and "--special-tokens" in said
        assert "'<|mine|>'" not in shown
    _, shown, said = command(capsys, *words, "--special-tokens", "<|mine|>")
    assert "<|mine|>" not in said and "<|im_start|> (4)" in said
    assert "'<|mine|>'" in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_brings_its_tokens(trained, chats, encoding, tmp_path, capsys):
    (file := tmp_path / "chat.jinja").write_text(ZEPHYR, encoding)
    settings = TUNE | {"init_from": trained, "data": chats, "chat_template": file}
    mindtrain.fit(settings | {"out_dir": tmp_path / "run", "stop_after": 2})
    file.unlink()
    mindtrain.fit({"resume": tmp_path / "run"})
    folder = export(capsys, tmp_path / "run", "hf", tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = theirs.apply_chat_template([{"role": "user", "content": "a"}])["input_ids"]
    assert theirs.convert_ids_to_tokens(ids) == ["<|user|>", "a", "<|end|>"]
    assert ids[-1] in transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    ours = load_tokenizer(folder)
    assert ids[-1] not in ours.encode("<|end|>")


def test_a_template_can_be_another_models(base_model, trained, chats, capsys):
    other = base_model(template=ZEPHYR.replace("<|end|>", "<|mine|>"))
    words = flags(objective="sft", data=chats, init_from=trained, chat_template=other, show=1)
    _, shown, said = command(capsys, "prepare", *words)
    assert "Added 1 special token(s) to the tokenizer: <|mine|>" in said
    assert "<|user|>my friend" in shown and "'<|mine|>']" in shown


@pytest.mark.parametrize(
    ("content", "message"),
    [("{% for m in messages %}\n{{ m", "line 2"), ("notes", "no chat template"), (None, "no chat")],
)
def test_a_bad_template_is_named(trained, chats, content, message, tmp_path, capsys):
    (file := tmp_path / "bad.jinja").write_text(content or "")
    name = file if content else trained
    words = flags(objective="sft", data=chats, init_from=trained, chat_template=name)
    status, _, said = command(capsys, "prepare", *words)
    assert status and message in said and str(name) in said


@pytest.mark.parametrize(("tied", "added"), [(True, []), (False, []), (True, THINK)])
def test_lora_trains_the_rows_of_new_tokens_and_peft_agrees(
    base_model, chats, tied, added, tmp_path, capsys
):
    folder = base_model(tied)
    settings = TUNE | {"init_from": folder, "data": chats, "lora_rank": 2, "special_tokens": added}
    mindtrain.fit(settings | {"out_dir": tmp_path / "run"})
    model, theirs = mindtrain.load(tmp_path / "run")[0], load(folder)
    for ours, before in zip(
        (model.embedding, model.head),
        (theirs.model.embed_tokens, theirs.lm_head)[: 2 - tied],
        strict=False,
    ):
        assert (ours[:304] != before.weight).any(dim=1).nonzero().flatten().tolist() == [2, 3]
    if added:
        theirs.resize_token_embeddings(320)
    adapted = peft.PeftModel.from_pretrained(
        theirs, export(capsys, tmp_path / "run", "peft", tmp_path / "p")
    )
    known, read_back = 304 + len(added), mindtrain.load(tmp_path / "p")[0]
    ids = torch.tensor([[1, 2, 77, 3, known - 1, 2]])
    for logits in (adapted(ids).logits, read_back(ids)):
        torch.testing.assert_close(logits[..., :known], model(ids)[..., :known], atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_the_rows_get_the_gradient_that_the_whole_tables_would(base_model, tied):
    from mindtrain.interop.sources import open_source
    from mindtrain.kernels.loss import loss_head
    from mindtrain.transforms.config import LoraConfig
    from mindtrain.transforms.lora import with_lora, with_new_adapters

    source, theirs = open_source(str(folder := base_model(tied))), load(folder)
    spec = with_lora(source.spec, LoraConfig(2, lora_token_ids=(3, 2)))
    model, ids = spec.load(with_new_adapters(source.weight, spec, 0)), torch.randint(6, (2, 9))
    (model(ids[:, :-1], head=loss_head(ids[:, 1:]))["loss"] / 16).backward()
    theirs(ids, labels=ids).loss.backward()
    torch.testing.assert_close(
        model.embedding_rows.grad, theirs.model.embed_tokens.weight.grad[[3, 2]]
    )
    if not tied:
        torch.testing.assert_close(model.head_rows.grad, theirs.lm_head.weight.grad[[3, 2]])
    assert model.embedding.grad is None


@pytest.mark.parametrize(
    ("ends", "switch", "has_rows"), [([0], True, True), ([0, 3], True, False), ([0], False, False)]
)
def test_a_model_that_chats_already_keeps_its_embeddings(
    base_model, chats, ends, switch, has_rows, tmp_path
):
    folder = base_model(ends=ends, template=ZEPHYR.replace("<|end|>", "<|im_end|>"))
    settings = {
        "init_from": folder,
        "data": chats,
        "lora_rank": 2,
        "model.lora_train_tokens": switch,
    }
    mindtrain.fit(TUNE | settings | {"train_steps": 1, "out_dir": tmp_path / "run"})
    assert any("embedding_rows" in key for key in tensors(tmp_path / "run")) == has_rows


def printed_plan(capsys, *words):
    status, out, said = command(capsys, "plan", "--objective", "sft", "--max-seq-len", 32, *words)
    assert status == 0, said
    return out + said


def test_a_tokenizer_that_the_user_has_extended_resizes_the_model(base_model, tmp_path, capsys):
    theirs = transformers.AutoTokenizer.from_pretrained(folder := base_model())
    theirs.add_tokens(THINK)
    theirs.save_pretrained(tmp_path / "longer")
    said = printed_plan(
        capsys, *flags(init_from=folder, tokenizer=tmp_path / "longer", lora_rank=2)
    )
    assert "vocabulary 320" in said
    assert "embeddings of <|im_start|>, <|im_end|>, <think>" in said


def test_the_models_own_tokenizer_says_what_it_has_learned(base_model, capsys):
    chatting = base_model(ends=[0, 3], template=ZEPHYR.replace("<|end|>", "<|im_end|>"))
    words = flags(
        init_from=base_model(), tokenizer=chatting, lora_rank=2, special_tokens="<|mine|>"
    )
    assert "embeddings of <|im_end|>, <|mine|>," in printed_plan(capsys, *words)


def test_a_trained_tokenizer_leaves_room_for_a_templates_tokens(fit, chats, tmp_path):
    (file := tmp_path / "chat.jinja").write_text(ZEPHYR)
    settings = {"objective": "sft", "data": chats, "chat_template": file, "vocab_size": 288}
    fit(**settings, stop_after=2)
    model, tokenizer = mindtrain.load(fit(**settings, resume=True))
    assert tokenizer.vocab_size <= model.config.vocab_size == 288


def test_a_finished_model_takes_a_template_but_no_new_token(trained, tmp_path, capsys):
    (file := tmp_path / "chat.jinja").write_text(ZEPHYR)
    words = ["export", "--checkpoint", trained, "--out", tmp_path / "hf", "--chat-template", file]
    status, _, said = command(capsys, *words)
    assert status and "<|user|>, <|bot|>, <|end|>, which this model lacks" in said
    file.write_text(source := "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    assert command(capsys, *words)[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == source


def test_an_adapter_cannot_hold_a_stretched_context(base_model, chats, tmp_path, capsys):
    settings = {"init_from": base_model(), "data": chats, "lora_rank": 2, "rope_scaling": 4}
    mindtrain.fit(TUNE | settings | {"train_steps": 1, "out_dir": tmp_path / "run"})
    words = flags(checkpoint=tmp_path / "run", format="peft", out=tmp_path / "peft")
    status, _, said = command(capsys, "export", *words)
    assert status and "stretched its base's context" in said
