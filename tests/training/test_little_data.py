"""Fine-tuning on a few examples, with a before and an after."""

import json
import re

import pytest
import yaml

import mindtrain
from tests.facts import write_facts
from tests.support import (
    ROOT,
    assert_identical_runs,
    command,
    flags,
    records,
    series,
    write_records,
)
from tests.test_docs import commands

QUIET = flags(tracker="none", device="cpu", **{"tracking.picture": False})


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    subjects = ["the cat", "a dog", "my friend", "小猫", "老师"]
    found = [
        {"prompt": f"{a} sees {b}{end}", "response": f"{b} follows {a}."}
        for a in subjects
        for b in subjects
        for end in ".?"
    ]
    return write_records(tmp_path_factory.mktemp("chats") / "chats.jsonl", found)


@pytest.fixture
def lora(trained, chats, tmp_path, capsys):
    def run(name, *more, program="fit"):
        start = ["--config", "rtx3090-lora.yaml", "--init-from", trained, "--data", chats]
        status, out, said = command(
            capsys, program, *start, "--out-dir", tmp_path / name, *QUIET, *more
        )
        assert status == 0, said
        return out if program == "plan" else said

    return run


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_the_shipped_config_suits_itself_to_fifty_pairs(lora, trained, chats, tmp_path, capsys):
    said, run = lora("run"), tmp_path / "run"
    steps = records(run)[-1]["step"]
    assert 50 <= steps <= 150 and "Warning" not in said and "Cut" not in said
    before, after = series(run, "val_loss")
    assert [r["step"] for r in records(run, "val_loss")] == [0, steps] and after < before
    assert f"Held-out loss: {before:.4f} before, {after:.4f} after" in said and "Done." in said
    assert json.loads(lora("plan", "--json", program="plan"))["train_steps"] == steps

    # The first evaluation is that of the base, on the one conversation that is held out.
    held_out = tmp_path / "last.jsonl"
    held_out.write_text(chats.read_text().splitlines()[-1])
    scores = command(
        capsys, "eval", "--checkpoint", trained, "--data", held_out, "--max-seq-len", 256, "--json"
    )
    assert json.loads(scores[1])["loss"] == pytest.approx(before, rel=1e-4)


def test_examples_that_fill_their_rows_badly_get_as_many_passes(trained, tmp_path, capsys):
    def passes(words):
        chats = [{"prompt": f"{n:02}", "response": "the cat " * words} for n in range(50)]
        data = write_records(tmp_path / "chats.jsonl", chats)
        start = ["--config", "rtx3090-lora.yaml", "--init-from", trained, "--data", data]
        return int(re.search(r"--epochs (\d+)", command(capsys, "plan", *start)[2])[1])

    assert {passes(words) for words in (3, 10, 17, 30)} <= {9, 10}


def test_it_resumes_by_its_own_command_and_repeats_from_its_config(lora, tmp_path, capsys):
    lora("unbroken", "--stop-after", 4, "--log-every", 1)
    lora("run", "--stop-after", 2, "--log-every", 1)
    assert "recipe changes" not in lora("run", "--resume", "--stop-after", 4, "--log-every", 1)
    assert_identical_runs(tmp_path / "run", tmp_path / "unbroken")
    again = ["--config", tmp_path / "run/config.yaml", "--out-dir", tmp_path / "again"]
    assert command(capsys, "fit", *again, "--stop-after", 4)[0] == 0
    assert_identical_runs(tmp_path / "again", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"epochs": 2}, {"epochs": 2}),
        ({"batch_size": 3}, {"batch_size": 3, "global_batch": 3}),
        ({"grad_accum": 2}, {"batch_size": 1, "global_batch": 2}),
        ({"max_seq_len": 512}, {"max_seq_len": 512}),
    ],
)
def test_what_the_user_sets_stays(lora, tmp_path, given, kept):
    assert "There is little data" in lora("run", *flags(**given), "--stop-after", 1)
    config = saved(tmp_path / "run")
    assert (config["train"] | config["data"]).items() >= kept.items()


def test_a_run_too_short_to_learn_says_so_and_is_not_done(lora, tmp_path):
    said = lora("run", *flags(batch_size=16, epochs=3, max_seq_len=1024, compile=False))
    assert records(tmp_path / "run")[-1]["step"] == 1
    assert said.count("1 step is too few to learn much") == 2 and "Done" not in said


def test_a_users_own_config_counts_as_set(trained, chats, tmp_path, capsys):
    (own := tmp_path / "own.yaml").write_text((ROOT / "configs/rtx3090-lora.yaml").read_text())
    plan = command(capsys, "plan", "--config", own, "--init-from", trained, "--data", chats)[1]
    assert "Warning: 1 step is too few" in plan


def test_enough_data_trains_as_the_config_says_even_from_a_small_runs(
    lora, chats, tmp_path, capsys
):
    many = [{"prompt": f"{n} " * 8, "response": "the cat sees a dog. " * 100} for n in range(600)]
    more = write_records(tmp_path / "many.jsonl", many)
    lora("small", "--stop-after", 1)
    start = [
        "--config",
        "rtx3090-lora.yaml",
        "--init-from",
        saved(tmp_path / "small")["checkpoint"]["init_from"],
    ]
    for words in (start, ["--config", tmp_path / "small/config.yaml"]):
        _, out, said = command(capsys, "plan", *words, "--data", more, "--json")
        plan = json.loads(out)
        assert (plan["global_batch"], plan["max_seq_len"]) == (16, 1024) and "little" not in said


def test_a_run_that_makes_the_model_worse_says_so(fit, trained, capsys):
    fit(init_from=trained, train_steps=20, lr=0.3, warmup_steps=10)
    said = capsys.readouterr().err
    assert "the model has got worse" in said and "Done" not in said


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_batch_does_not_pass_for_learning(seed, fit, trained, capsys):
    fit(
        init_from=trained,
        train_steps=20,
        lr=1e-12,
        batch_size=1,
        max_seq_len=8,
        seed=seed,
        log_every=10,
    )
    assert "the loss has hardly fallen" in capsys.readouterr().err


def test_a_batch_size_over_its_saved_config_is_as_over_its_command(
    trained, chats, tmp_path, capsys
):
    start = ["--objective", "sft", "--init-from", trained, "--data", chats]
    command(capsys, "fit", *start, *QUIET, "--stop-after", 1, "--out-dir", tmp_path / "run")
    direct, repeated = (
        json.loads(command(capsys, "plan", *words, "--batch-size", 2, "--json")[1])
        for words in (start, ["--config", tmp_path / "run"])
    )
    assert (
        repeated == direct | {"limit_bytes": repeated["limit_bytes"]}
        and direct["global_batch"] == 2
    )


def test_sft_from_random_weights_warns_and_a_run_gives_its_tokenizer(fit, trained, chats, capsys):
    run = fit(objective="sft", data=chats, tokenizer=trained, max_seq_len=64, train_steps=1)
    assert "fine-tunes random weights" in capsys.readouterr().err
    assert mindtrain.load(run)[1].sha256 == mindtrain.load(trained)[1].sha256


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_the_manuals_command_teaches_smollm_fifty_facts(
    hub, tmp_path, capsys, monkeypatch, two_threads
):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub(model, "*.json")
    words = next(w for w in commands(ROOT / "docs/fine-tuning.md") if "rtx3090-lora.yaml" in w)
    paths = {"--init-from": model, "--data": "facts.jsonl", "--out-dir": "run"}
    words = [paths.get(flag, word) for flag, word in zip(["", *words], words, strict=False)]
    monkeypatch.chdir(tmp_path)
    facts = write_facts(tmp_path / "facts.jsonl")
    status, _, said = command(capsys, *words)
    assert status == 0 and re.search(r"Held-out loss: [\d.]+ before, [\d.]+ after", said)

    def known(checkpoint):
        asking = ["--prompts-file", "facts.jsonl", "--max-new-tokens", 32, "--greedy", "--json"]
        results = json.loads(command(capsys, "chat", "--checkpoint", checkpoint, *asking)[1])
        return sum(facts[one["prompt"]] in one["reply"] for one in results["results"])

    assert known(model) == 0 and known("run") >= 40
