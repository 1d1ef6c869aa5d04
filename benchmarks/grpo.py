"""GRPO's time for a step and peak memory, beside TRL's: python -m benchmarks.grpo GSM8K_FILE

It needs `pip install trl`. Both train SmolLM2-135M-Instruct in fp32 with AdamW, on the same
questions, with the DAPO loss and the same micro-batches. The reward differs within every group, so
mindtrain can skip none. Further arguments are settings, as in `rounds=1 kl=0.04 recompute=1`.
"""

import json
import sys
import tempfile
import time
import zlib
from pathlib import Path

from benchmarks.harness import (
    alternating,
    in_fresh_process,
    machine,
    median_and_spread,
    ratio_and_spread,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"rounds": 3, "steps": 3, "prompts": 2, "group": 8, "tokens": 128}
SETTINGS |= {"kl": 0.0, "recompute": 0, "lora": 0}


def reward(completions, **_):
    return [zlib.crc32(turns[0]["content"].encode()) / 2**32 for turns in completions]


def records(case):
    lines = Path(case["file"]).read_text().splitlines()[: case["steps"] * case["prompts"]]
    return [{"prompt": [{"role": "user", "content": json.loads(x)["question"]}]} for x in lines]


def ours(case, folder):
    import mindtrain

    class Clock(mindtrain.Callback):
        def on_evaluate(self, trainer, record):
            times[:] = times or [time.perf_counter()]  # The first comes just before step 1.

        def on_step(self, trainer, record):
            times.append(time.perf_counter())
            lengths.append(record["completion_length"])
            assert record["flat_share"] == 0

    times, lengths = [], []
    held_out = [{"prompt": [{"role": "user", "content": "Say yes."}]}]
    for name, some in (("train", records(case)), ("val", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in some))
    config = {"objective": "grpo", "init_from": MODEL, "reward": f"{__file__}:reward"}
    config |= {"data": folder / "train.jsonl", "val_data": folder / "val.jsonl"}
    config |= {"batch_size": 1, "grad_accum": case["prompts"], "group_size": case["group"]}
    config |= {"max_new_tokens": case["tokens"], "kl_coef": case["kl"], "lora_rank": case["lora"]}
    config |= {"grad_checkpointing": bool(case["recompute"]), "lr": 1e-6, "weight_decay": 0}
    config |= {"out_dir": folder / "run", "tracker": "none", "tracking.picture": False}
    mindtrain.fit(config | {"device": "cpu", "seed": case["seed"]}, callbacks=[Clock()])
    return times, lengths


def trl(case, folder):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.perf_counter())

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
        max_steps=case["steps"],
        model_init_kwargs={"dtype": torch.float32},
        seed=case["seed"],
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    rank, times = case["lora"], []
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    data = Dataset.from_list(records(case))
    trainer = GRPOTrainer(MODEL, reward, config, data, callbacks=[Clock()], peft_config=lora)
    trainer.train()
    return times, [log["completions/mean_length"] for log in trainer.state.log_history[:-1]]


def measure(case):
    with tempfile.TemporaryDirectory() as folder:
        times, lengths = {"mindtrain": ours, "TRL": trl}[case["who"]](case, Path(folder))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    seconds = (times[-1] - times[0]) / case["steps"]
    return {"seconds": seconds, "MiB": peak, "length": sum(lengths) / len(lengths)}


def main(file, *words):
    given = {key: json.loads(value) for key, value in (word.split("=") for word in words)}
    case, results = SETTINGS | given | {"file": file}, {"mindtrain": [], "TRL": []}
    for who in alternating(results, case["rounds"]):
        own = case | {"who": who, "seed": len(results[who])}
        results[who].append(in_fresh_process("benchmarks.grpo", own))
    print(f"{machine('cpu')}; {SETTINGS | given}")
    for key in ("seconds", "MiB", "length"):
        own, theirs = ([result[key] for result in some] for some in results.values())
        both = (median_and_spread(values, ",.1f") for values in (own, theirs))
        print(
            "{}: mindtrain {}, TRL {}; ratio {}".format(key, *both, ratio_and_spread(own, theirs))
        )


if __name__ == "__main__":
    if sys.argv[1].startswith("{"):
        print(json.dumps(measure(json.loads(sys.argv[1]))))
    else:
        main(*sys.argv[1:])
