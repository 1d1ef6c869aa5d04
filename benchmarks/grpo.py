"""GRPO's time for a step and peak memory, beside TRL's: python -m benchmarks.grpo GSM8K_FILE

It needs `pip install trl`. Both train fp32 weights with AdamW, on the same questions, with the DAPO
loss and the same micro-batches. On a card they compute in bf16, and the first step only warms up.
The reward differs within every group, so mindtrain can skip none. Further arguments are settings,
as in `rounds=1 kl=0.04 recompute=1 model=FOLDER`.
"""

import json
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch

from benchmarks.harness import (
    alternating,
    changed,
    in_fresh_process,
    machine,
    median_and_spread,
    ratio_and_spread,
)
from benchmarks.peers import DEVICE, memory

ON_A_CARD = DEVICE == "cuda"
WARM_UP = int(ON_A_CARD)
SETTINGS = {"rounds": 3, "steps": 3, "prompts": 2, "group": 8, "tokens": 128}
SETTINGS |= {"kl": 0.0, "recompute": 0, "lora": 0, "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def reward(completions, **_):
    return [zlib.crc32(turns[0]["content"].encode()) / 2**32 for turns in completions]


def now():
    if ON_A_CARD:
        torch.cuda.synchronize()
    return time.perf_counter()


def records(case):
    count = (WARM_UP + case["steps"]) * case["prompts"]
    lines = Path(case["file"]).read_text().splitlines()[:count]
    return [{"prompt": [{"role": "user", "content": json.loads(x)["question"]}]} for x in lines]


def ours(case, folder):
    import mindtrain

    class Clock(mindtrain.Callback):
        def on_evaluate(self, trainer, record):
            times[:] = times or [now()]  # The first comes just before step 1.

        def on_step(self, trainer, record):
            times.append(now())
            lengths.append(record["completion_length"])
            assert record["flat_share"] == 0

    times, lengths = [], []
    held_out = [{"prompt": [{"role": "user", "content": "Say yes."}]}]
    for name, some in (("train", records(case)), ("val", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in some))
    config = {"objective": "grpo", "init_from": case["model"], "reward": f"{__file__}:reward"}
    config |= {"data": folder / "train.jsonl", "val_data": folder / "val.jsonl"}
    config |= {"batch_size": 1, "grad_accum": case["prompts"], "group_size": case["group"]}
    config |= {"max_new_tokens": case["tokens"], "kl_coef": case["kl"], "lora_rank": case["lora"]}
    config |= {"grad_checkpointing": bool(case["recompute"]), "lr": 1e-6, "weight_decay": 0}
    config |= {"out_dir": folder / "run", "tracker": "none", "tracking.picture": False}
    # TRL saves nothing within the timed steps, so we must not either.
    config |= {"precision": "bf16" if ON_A_CARD else "fp32", "keep_before_decay": False}
    mindtrain.fit(config | {"device": DEVICE, "seed": case["seed"]}, callbacks=[Clock()])
    return times, lengths


def trl(case, folder):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(now())

        on_train_begin = on_step_end

    config = GRPOConfig(
        str(folder),
        per_device_train_batch_size=case["group"],
        gradient_accumulation_steps=case["prompts"],
        num_generations=case["group"],
        max_completion_length=case["tokens"],
        beta=case["kl"],
        epsilon_high=0.28,
        gradient_checkpointing=bool(case["recompute"]),
        max_steps=WARM_UP + case["steps"],
        model_init_kwargs={"dtype": torch.float32},
        seed=case["seed"],
        bf16=ON_A_CARD,
        use_cpu=not ON_A_CARD,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    rank, times = case["lora"], []
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    data = Dataset.from_list(records(case))
    trainer = GRPOTrainer(
        case["model"], reward, config, data, callbacks=[Clock()], peft_config=lora
    )
    trainer.train()
    return times, [log["completions/mean_length"] for log in trainer.state.log_history[:-1]]


def measure(case):
    with tempfile.TemporaryDirectory() as folder:
        times, lengths = {"mindtrain": ours, "TRL": trl}[case["who"]](case, Path(folder))
    peak, seconds = memory("VmHWM") / 2**20, (times[-1] - times[WARM_UP]) / case["steps"]
    return {"seconds": seconds, "MiB": peak, "length": sum(lengths) / len(lengths)}


def main(file, *words):
    settings = changed(SETTINGS, words)
    case, results = settings | {"file": file}, {"mindtrain": [], "TRL": []}
    for who in alternating(results, case["rounds"]):
        own = case | {"who": who, "seed": len(results[who])}
        results[who].append(in_fresh_process("benchmarks.grpo", own))
    print(f"{machine()}; {settings}")
    for key in ("seconds", "MiB", "length"):
        own, theirs = ([result[key] for result in some] for some in results.values())
        both = (median_and_spread(values, ",.2f") for values in (own, theirs))
        print(
            "{}: mindtrain {}, TRL {}; ratio {}".format(key, *both, ratio_and_spread(own, theirs))
        )


if __name__ == "__main__":
    if sys.argv[1].startswith("{"):
        print(json.dumps(measure(json.loads(sys.argv[1]))))
    else:
        main(*sys.argv[1:])
