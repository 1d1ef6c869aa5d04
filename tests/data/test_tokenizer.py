import io
import json
import random

import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import tokenizers
from huggingface_hub.errors import LocalEntryNotFoundError
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus
from mindtrain.errors import DataError
from mindtrain.tokenizer.loading import load_tokenizer
from mindtrain.tokenizer.sentencepiece import SentencePieceTokenizer
from mindtrain.tokenizer.training import draw_sample, train_tokenizer

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>"]
AWKWARD = [*"\u2581\u2585\0\r\n\t \ufeff\ufffd\u3000😀一ﬁa", "   ", "<0x41>", *CONTROL]


@pytest.fixture(scope="module")
def json_folder(tmp_path_factory, documents):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(documents, 500, special_tokens=CONTROL, show_progress=False)
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    return folder


@pytest.fixture(scope="module", params=["sentencepiece", "json"])
def either(request, tokenizer, json_folder):
    return tokenizer if request.param == "sentencepiece" else load_tokenizer(json_folder)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5)).map("".join))
@example("".join(AWKWARD))
def test_any_text_round_trips_without_control_tokens(either, text):
    ids = either.encode(text)
    assert either.decode(ids) == either.decode(np.array(ids)) == text
    assert not {either.token_id(spelling) for spelling in CONTROL} & set(ids)
    assert either.token_bytes()[ids].sum() == len(text.encode())


def test_control_and_spare_ids_give_no_text(either):
    ids = [either.token_id(spelling) for spelling in CONTROL]
    assert either.decode([*ids, *either.encode("a"), either.vocab_size + 3]) == "a"
    assert not either.token_bytes()[ids].any()


def test_a_lone_surrogate_is_refused(either):
    with pytest.raises(DataError, match="character 2"):
        either.encode("a\udc80")


def test_saving_keeps_the_identity(either, tmp_path):
    files = either.save(tmp_path / "new")
    assert sorted(files) == sorted((tmp_path / "new").iterdir())
    for source in (tmp_path / "new", files[0]):
        loaded = load_tokenizer(source)
        assert (loaded.sha256, loaded.eos_id) == (either.sha256, either.eos_id)


def test_saving_beside_a_tokenizer_that_would_win_is_refused(tokenizer, json_folder):
    with pytest.raises(DataError, match="another tokenizer"):
        tokenizer.save(json_folder)


def test_truncation_padding_and_dropout_are_switched_off(json_folder, tmp_path, documents):
    backend = tokenizers.Tokenizer.from_file(str(json_folder / "tokenizer.json"))
    expected = [backend.encode(text).ids for text in documents]
    backend.enable_truncation(5)
    backend.enable_padding(length=999)
    backend.model.dropout = 0.5
    backend.save(str(tmp_path / "mine.json"))
    loaded = load_tokenizer(tmp_path / "mine.json")
    assert loaded.encode_batch(documents) == expected
    assert (loaded.eos_id, load_tokenizer(json_folder).eos_id) == (0, 2)


def test_a_control_token_in_a_unigram_vocabulary_stays_text(tmp_path):
    vocabulary = [("<unk>", 0.0), ("</s>", 0.0), *((char, -5.0) for char in "</s>a")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, unk_id=0))
    backend.add_special_tokens(["</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("a</s>") == [6, 2, 3, 4, 5]


def test_a_file_saved_by_a_newer_library_says_to_upgrade(json_folder, tmp_path):
    description = json.loads((json_folder / "tokenizer.json").read_bytes()) | {"version": "2.0"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(DataError, match="pip install --upgrade tokenizers"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["minimind2", "minimind3"])
def test_minimind_tokenizers_match_the_library(shared, name, documents):
    folder = shared / "checkpoints" / name
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = load_tokenizer(folder)
    assert (loaded.vocab_size, loaded.eos_id) == (6400, 2)
    assert loaded.encode_batch(documents) == [reference.encode(text).ids for text in documents]
    assert loaded.decode(loaded.encode("".join(AWKWARD))) == "".join(AWKWARD)


def test_long_documents_gain_no_spaces_from_a_dummy_prefix(documents, jsonl, capsys):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(text.split("\n")[0] for text in documents),
        model_writer=model,
        model_type="bpe",
        vocab_size=100,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    text = " ".join(text.split("\n")[0] for text in documents) * 3 + "😀"
    config = DataConfig(paths=(jsonl("long.jsonl", [text]),), max_seq_len=10**6)
    data = Corpus(config).prepare(SentencePieceTokenizer(model.getvalue()), hold_out=False)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert data.train[0].targets.tolist() == [*reference.Encode(text), reference.eos_id()]
    assert "cannot spell all of this text: 1 of" in capsys.readouterr().err


def test_local_mistakes_never_reach_the_hub(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("downloaded")
    )
    tokenizer.save("out/mine")
    for name, content in {"bad.json": "{}", "bad.model": "junk", "empty.model": ""}.items():
        (tmp_path / name).write_text(content)
    for source, message in {
        "out/mien": "Did you mean out/mine",
        "out/mine/tokeniser.model": "Did you mean out/mine/tokenizer.model",
        "tokenizer.json": "does not exist",
        "out": "holds no tokenizer.json",
        "bad.json": "not a valid tokenizer.json",
        "bad.model": "neither a SentencePiece model",
        "empty.model": "neither a SentencePiece model",
    }.items():
        with pytest.raises(DataError, match=message):
            load_tokenizer(source)


def test_hub_names(tokenizer, tmp_path, monkeypatch):
    def download(name, allow_patterns, tqdm_class):
        if name != "owner/model":
            raise LocalEntryNotFoundError("no connection")
        return str(tmp_path)

    tokenizer.save(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert load_tokenizer("owner/model").sha256 == tokenizer.sha256
    with pytest.raises(DataError, match=r"no local file or folder.*no connection"):
        load_tokenizer("owner/other")


def test_training_is_quiet_and_depends_on_the_text_alone(documents, tokenizer, capfd):
    assert train_tokenizer(reversed(documents), 600).sha256 == tokenizer.sha256
    assert tokenizer.vocab_size == 600
    assert capfd.readouterr() == ("", "")


def test_indentation_compresses(tokenizer):
    assert len(tokenizer.encode(" " * 8)) == len(tokenizer.encode("\t" * 4)) == 1


@pytest.mark.parametrize(
    "text", ["x", "\0", "一二三", "".join(map(chr, range(0x4E00, 0x6000)))[::3]], ids=len
)
def test_any_corpus_gives_a_complete_tokenizer(text):
    trained = train_tokenizer([text], 280)
    assert trained.vocab_size <= 280
    assert trained.decode(trained.encode(text + "".join(AWKWARD))) == text + "".join(AWKWARD)


def test_too_small_a_vocabulary_is_refused():
    with pytest.raises(DataError, match="280 or more"):
        train_tokenizer(["text"], 256)


def test_the_sample_is_bounded_even_and_independent_of_order():
    texts = [json.dumps([file, "x" * (i % 50), i]) for file in range(4) for i in range(1000)]
    sample = draw_sample(texts, 20_000)
    assert 19_900 < sum(map(len, sample)) <= 20_000
    shares = np.bincount([json.loads(text)[0] for text in sample]) / len(sample)
    assert shares.min() > 0.18
    assert draw_sample(random.Random(0).sample(texts, len(texts)), 20_000) == sample
