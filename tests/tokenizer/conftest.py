import json

import pytest
import tokenizers
import transformers


@pytest.fixture(scope="session")
def base_model(corpus, tmp_path_factory):
    """Writes a Llama with transformers. Like Llama 3's, its tokenizer starts a text with <s>."""

    def write(tied=True, spare_rows=0, ends=None, template=None):
        folder, trained = tmp_path_factory.mktemp("base"), tokenizers.ByteLevelBPETokenizer()
        special = ["</s>", "<s>", "<|im_start|>", "<|im_end|>", "<|mine|>"]
        trained.train([str(corpus)], 304, show_progress=False, special_tokens=special)
        trained.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
        trained.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        settings |= {"bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        config = transformers.LlamaConfig(
            vocab_size=304 + spare_rows,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            tie_word_embeddings=tied,
            initializer_range=0.2,
            bos_token_id=1,
            eos_token_id=ends or 0,
        )
        transformers.set_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        return folder

    return write


@pytest.fixture
def chats(tmp_path):
    answers = ["<|mine|>a dog<think>小猫</think>", "the cat<|im_start|> sees<|mine|>"]
    records = [{"prompt": f"my friend {n}", "response": answers[n % 2]} for n in range(8)]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path
