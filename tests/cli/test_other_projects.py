"""MiniMind's and train-llm-from-scratch's command lines, with our command for the script."""

import io
import json
import shlex
import shutil
from pathlib import Path

import pytest

from mindtrain.config.resolve import load_config
from mindtrain.config.schema import flatten
from tests.config.parsing import config_from_flags
from tests.support import command, records, write_records

QUIET = "--tracker none --tracking.picture 0"
PAIRS = [{"prompt": f"a dog {n}", "chosen": "the cat", "rejected": "a dog"} for n in range(6)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line):
        status, out, said = command(capsys, *shlex.split(line), "--json")
        assert status == 0, said
        return json.loads(out), said

    return run


def settings(line):
    return flatten(config_from_flags(*line.split()).saved_settings(omit=()))


def saved(folder):
    return flatten(load_config(Path(folder, "config.yaml")).saved_settings())


def write_json(path, **content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, indent="\t"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--save_interval 7 --wandb_project P", "--save-every 7 --tracking.experiment P"),
        (
            "--save_dir o --save_weight p --hidden_size 64 --use_moe 1",
            "--out-dir o/p_64_moe --hidden-size 64 --use-moe",
        ),
        ("--save_weight p --out-dir o --from_weight none", "--out-dir o"),
        ("--lora_name med", "--out-dir runs/med --objective sft --lora-rank 16"),
        ("--lora_name m --lora-rank 2", "--out-dir runs/m --objective sft --lora-rank 2"),
        ("--beta 0.3", "--objective dpo --dpo-beta 0.3"),
        (
            "--teacher t --alpha 0.25 --temperature 3",
            "--teacher t --objective distill --teacher-weight 0.75 --distill-temperature 3",
        ),
        (
            "--n_embed 48 --n_head 3 --n_blocks 2 --context_length 2048",
            "--model gpt-406m --hidden-size 48 --model.num_heads 3 --num-layers 2 "
            "--model.max_positions 2048 --max-seq-len 2048",
        ),
        (
            "--model tiny --n_embed 48 --context_length 64",
            "--model tiny --hidden-size 48 --max-seq-len 64",
        ),
        ("--max_len 32 --context_length 64", "--max-seq-len 32"),
        ("--context_length 32 --max_len 64", "--max-seq-len 32"),
        ("--max_steps 5 --epochs 3", "--train-steps 5"),
        ("--max_steps -1 --epochs 3", "--epochs 3"),
        ("--eval_iters 5 --batch_size 3", "--train.eval_rows 15 --batch-size 3"),
        ("--train_path a --dev_path b --ckpt_dir c", "--data a --val-data b --out-dir c"),
        (
            "--pref_path a --out_ckpt m/x.pt --ckpt_dir c",
            "--data a --objective dpo --out-dir m/x.pt",
        ),
        ("--loss_type dpo --amp_dtype none", "--objective dpo"),
        (
            "--pref_path a --out_ckpt m/reward.pt",
            "--data a --objective reward --out-dir m/reward.pt",
        ),
        ("--loss_type orpo --orpo_lambda 1", "--objective orpo --objective.orpo_lambda 1"),
        ("--loss_type kto --beta 0.2", "--objective kto --kto-beta 0.2"),
        (
            "--loss_type simpo --beta 3 --simpo_gamma 1",
            "--objective simpo --simpo-beta 3 --objective.simpo_gamma 1",
        ),
        (
            "--num_generations 4 --beta 0 --max_gen_len 9 --epsilon 0.3 --epsilon_high 4 "
            "--reward_model_path a/b --thinking_ratio 0.9 --debug_mode --rollout_engine torch",
            "--objective grpo --group-size 4 --kl-coef 0 --max-new-tokens 9 --clip 0.3 "
            "--clip-high 4 --policy-loss cispo --reward a/b --data.thinking_share 0.9 "
            "--temperature 0.8",
        ),
        (
            "--objective grpo --num_generations 4 --epsilon 0.2 --epsilon_high 0.28",
            "--objective grpo --group-size 4 --clip 0.2 --clip-high 0.28",
        ),
        (
            "--reasoning 1 --reward exact --reward a/b=2 --reward_model_path a/b",
            "--objective grpo --reward exact --reward a/b=2 --reward format --policy-loss cispo "
            "--group-size 6 --kl-coef 0.1 --temperature 0.8",
        ),
        (
            "--save_weight agent --loss_type grpo --epsilon_high 5.0 --max_total_len 2500",
            "--objective grpo --out-dir runs/agent --policy-loss grpo --reward contains "
            "--group-size 6 --kl-coef 0.1 --temperature 0.8",
        ),
        (
            "--clip_epsilon 0.1 --vf_coef 0.4 --kl_coef 0.03 --gamma 0.9 --lam 0.8 "
            "--cliprange_value 0.3 --ppo_update_iters 3 --early_stop_kl 0.5 --mini_batch_size 2 "
            "--critic_learning_rate 5e-7 --reward_model_path a/b",
            "--objective ppo --clip 0.1 --objective.value_coef 0.4 --kl-coef 0.03 --gamma 0.9 "
            "--gae-lambda 0.8 --objective.value_clip 0.3 --rollout-epochs 3 --minibatch-size 2 "
            "--objective.target_kl 0.5 --reward a/b --group-size 1 --temperature 0.8",
        ),
        (
            "--prompt_path a --eval_prompt_path b --curriculum_path c --curriculum_iters 5 "
            "--iterations 9 --prompts_per_iter 3 --group_size 4 --rollout_len 7 --temperature 0.9 "
            "--top_p 0.9 --grpo_epochs 2 --clip 0.1 --adv_norm none --filter_groups true "
            "--loss_agg seq-mean-token-sum-norm --ratio_level token",
            "--objective grpo --data a --val-data b --data.curriculum_paths c "
            "--data.curriculum_steps 5 --train-steps 9 --batch-size 1 --grad-accum 3 "
            "--group-size 4 --max-new-tokens 7 --objective.temperature 0.9 --top-p 0.9 "
            "--rollout-epochs 2 --clip 0.1 --clip-high 0.1 --objective.scale_advantages 0 "
            "--objective.skip_flat_groups --policy-loss dr_grpo --kl-coef 0.04 "
            "--reward gsm8k --reward format=0.2",
        ),
        (
            "--reward_source rm --reward_ckpt a/b --ppo_epochs 3 --vf_clip 0.1 --ent_coef 0.01 "
            "--prompts_per_iter 4 --gae_lambda 0.9",
            "--objective ppo --reward a/b --rollout-epochs 3 --objective.value_clip 0.1 "
            "--objective.entropy_coef 0.01 --batch-size 4 --grad-accum 1 --gae-lambda 0.9 "
            "--group-size 1 --kl-coef 0.05 --objective.value_coef 0.5 --minibatch-size 16 "
            "--clip 0.2 --clip-high 0.2",
        ),
        (
            "--n_blocks 2 --train_path a.h5",
            "--model gpt-406m --num-layers 2 --data a.h5 --tokenizer openai-community/gpt2",
        ),
    ],
)
def test_their_flags_mean_what_ours_do(theirs, ours):
    assert settings(theirs) == settings(ours)


@pytest.mark.parametrize(
    "line",
    ["--num_workers 8", "--log_dir logs", "--orpo_lambda 1", "--teacher_num_layers 8", "--alpha 1"],
)
def test_a_flag_without_effect_says_so(line, run):
    printed, said = run(f"fit {line} --print-config")
    assert said.startswith(f"{line[2:].split()[0]} is not needed: ")
    assert printed["train"] == run("fit --print-config")[0]["train"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--loss_type ipo", "does not support loss_type ipo. Use --loss_type dpo, or one of orpo"),
        ("--group_size 8", "for PPO or GRPO"),
        ("--reward_model_path x --data_path c/a.json", "There is no reward x"),
        ("--reward_source rm", "needs the model: --reward_ckpt"),
        ("--label_smoothing 0.1", "does not support label_smoothing 0.1"),
        ("--alpha 2", "--alpha must be at most 1"),
        ("--from_weight pretrain", "out/pretrain_512.pth or out/pretrain_768.pth. Add"),
        ("--from_weight pretrain --hidden_size 640", "named pretrain_640 in runs, out, ../out"),
        ("--from_weight pretrain --hidden_size 512 --use_moe 1", "named pretrain_512_moe"),
        ("--out_ckpt out/pretrain_512.pth", "is a file"),
    ],
)
def test_refusals(line, message, capsys):
    write_json("c/a.json", prompt="a")
    for width in (512, 768):
        write_json(f"out/pretrain_{width}.pth")
    status, _, said = command(capsys, "fit", *line.split())
    assert (status, said.count("\n") - said.count("The settings given imply")) == (2, 1)
    assert message in said


def test_miniminds_stages_find_each_other_by_name(run, corpus, monkeypatch):
    Path("trainer").mkdir()
    monkeypatch.chdir("trainer")
    pairs = write_records(Path("pairs.jsonl"), PAIRS)
    common = (
        f"{QUIET} --save_dir ../out --epochs 1 --batch_size 32 --learning_rate 5e-4 --device cpu "
        "--dtype bfloat16 --num_workers 8 --accumulation_steps 2 --grad_clip 1.0 --log_interval 1 "
        "--save_interval 100 --max_seq_len 48 --use_compile 0 --wandb_project MiniMind"
    )
    fit = f"fit {common} --hidden_size 32 --num_hidden_layers 1 --use_moe 0 --data_path"
    pretrain = f"{fit} {corpus} --save_weight pretrain --from_weight none --vocab-size 320"
    assert not run(f"{pretrain} --from_resume 0 --stop-after 1")[0]["finished"]
    assert run(f"{pretrain} --from_resume 1")[0]["finished"]
    run(f"{fit} {pairs} --save_weight full_sft --from_weight pretrain")
    run(f"{fit} {pairs} --save_weight dpo --from_weight full_sft --beta 0.15")
    run(f"{fit} {pairs} --lora_name lora_medical --from_weight full_sft")
    run(
        f"fit {common} --data_path {pairs} --save_weight full_dist --student_hidden_size 32 "
        "--student_num_layers 1 --teacher_hidden_size 32 --teacher_num_layers 1 "
        "--teacher_use_moe 0 --from_student_weight full_sft --from_teacher_weight dpo --alpha 0.5"
    )
    monkeypatch.chdir("..")
    for stage, objective, start in [
        ("full_sft", "sft", "pretrain"),
        ("dpo", "dpo", "full_sft"),
        ("lora_medical", "sft", "full_sft"),
        ("full_dist", "distill", "full_sft"),
    ]:
        config = saved(f"out/{stage}_32")
        assert config["objective.name"] == objective
        assert f"out/{start}_32" in config["checkpoint.init_from"]
    assert "out/dpo_32" in config["objective.teacher"]

    def replies(words, typed="a dog\nthe cat\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return run(f"chat {words} --seed 1 --max_new_tokens 6")[0]["replies"]

    assert replies("--weight full_sft --show_speed 1") == replies("--checkpoint out/full_sft_32")
    assert replies("--weight full_sft --lora_weight lora_medical") == replies(
        "--load_from out/lora_medical_32"
    )
    alone = replies("--load_from model", "a dog\n/clear\nthe cat\n")
    assert replies("--weight full_sft --historys 0") == alone
    plain = run("generate --ckpt out/pretrain_32 --prompt 'a dog' --seed 1 --max_new_tokens 6")
    assert replies("--weight pretrain")[0] == plain[0]["text"]


def test_miniminds_own_files_are_found_in_its_checkout(run, shared, monkeypatch):
    shutil.copytree(shared / "checkpoints/minimind3", "out", ignore=shutil.ignore_patterns("tok*"))
    shutil.copytree(shared / "checkpoints/minimind3", "model")
    run("chat --weight pretrain --hidden_size 64 --use_moe 1 --prompt 你好 --max_new_tokens 2")
    Path("trainer").mkdir()
    monkeypatch.chdir("trainer")
    config = settings("--from_weight pretrain --hidden_size 64 --use_moe 1")
    assert Path(config["checkpoint.init_from"]) == Path("../out/pretrain_64_moe.pth")
    assert Path(config["data.tokenizer"]) == Path("../model").resolve()


def test_the_json_configs_of_train_llm_from_scratch(run, corpus):
    write_json(
        "configs/base.json", vocab_size=320, context_length=48, n_embed=24, n_head=3, n_blocks=1,
        device="cuda", amp_dtype=None, seed=1337, compile=False, ckpt_dir="ckpts", log_dir="logs",
        use_wandb=False, wandb_project="mine",
    )  # fmt: skip
    write_json(
        "configs/pretrain.json", _comment="a note", train_path=str(corpus), dev_path=str(corpus),
        batch_size=8, grad_accum=12, train_steps=50000, eval_steps=1000, eval_iters=2, lr=3e-4,
        min_lr=3e-5, out_ckpt="ckpts/base_pretrained.pt", save_every=1000,
    )  # fmt: skip
    write_json(
        "configs/sft.json", pretrained_ckpt="ckpts/base_pretrained.pt", data_path="pairs.jsonl",
        out_ckpt="ckpts/sft.pt", epochs=3, max_steps=-1, lora_rank=0, lora_alpha=16.0,
    )  # fmt: skip
    write_json(
        "configs/dpo.json", sft_ckpt="ckpts/sft.pt", pref_path="pairs.jsonl", loss_type="dpo",
        out_ckpt="ckpts/dpo.pt", beta=0.2, orpo_lambda=1.0, epochs=1, max_len=768,
    )  # fmt: skip
    write_records(Path("pairs.jsonl"), PAIRS)
    fit = f"fit {QUIET} --config configs"
    run(f"{fit}/pretrain.json --batch_size 2 --grad_accum 1 --train_steps 2")
    run(f"{fit}/sft.json --max_steps 2")
    run(f"{fit}/dpo.json --loss_type dpo --beta 0.1")
    expected = {"model.hidden_size": 24, "model.num_heads": 3, "model.max_positions": 48}
    expected |= {"model.activation": "relu", "train.seed": 1337, "optim.schedule": "cosine"}
    for stage, objective in [("base_pretrained", "pretrain"), ("sft", "sft"), ("dpo", "dpo")]:
        assert (
            saved(f"ckpts/{stage}.pt").items() >= (expected | {"objective.name": objective}).items()
        )
    assert records("ckpts/sft.pt")[-1]["step"] == 2
    assert saved("ckpts/dpo.pt")["objective.dpo_beta"] == 0.1

    text = run("generate --model_path ckpts/sft.pt --input_text 'the cat' --temperature 0")[0][
        "text"
    ]
    assert run("chat --ckpt ckpts/sft.pt --raw --prompt 'the cat' --greedy --max_new_tokens 200")[
        0
    ]["replies"] == [text]
    assert len(run('chat --ckpt ckpts/dpo.pt --prompt "a dog?"')[0]["replies"]) == 1


def test_a_json_config_of_ours_ignores_an_unrelated_base():
    write_json("base.json", seed=5)
    write_json("sft.json", device="cuda", train={"steps": 3})
    assert settings("--config sft.json") == settings(
        "--device cuda --steps 3 --checkpoint.run_name sft"
    )
