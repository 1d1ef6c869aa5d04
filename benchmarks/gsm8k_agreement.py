"""Our GSM8K answers beside lm-eval's: python -m benchmarks.gsm8k_agreement MODEL FILE N SHOTS

It needs `pip install lm-eval`. The harness runs its own task on transformers, in fp32. The first N
questions of FILE are the test split, and the others the train split that examples are drawn from.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import lm_eval
import yaml


def main(model: str, file: str, limit: str, shots: str) -> None:
    lines = Path(file).read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        files = {split: f"{folder}/{split}.jsonl" for split in ("test", "train")}
        Path(files["test"]).write_text("".join(lines[: int(limit)]))
        Path(files["train"]).write_text("".join(lines[int(limit) :]))
        words = ["eval", "--task", "gsm8k", "--checkpoint", model, "--data", files["test"]]
        words = [sys.executable, "-m", "mindtrain", *words, "--shots", shots, "--json"]
        ours = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
        task = yaml.safe_load(
            (Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text()
        )
        task |= {
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": files},
        }
        theirs = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": model, "dtype": "float32"},
            [task],
            num_fewshot=int(shots),
            batch_size=10,
            device="cpu",
        )
    texts = {sample["doc_id"]: sample["resps"][0] for sample in theirs["samples"]["gsm8k"]}
    equal = sum(texts[number] == answers for number, answers in enumerate(ours["answers"]))
    print(f"{equal} of {ours['n']} answers are equal, character for character")
    for key, name in (("acc", "flexible-extract"), ("acc_strict", "strict-match")):
        print(
            f"{name}: ours {ours[key]}, lm-eval {theirs['results']['gsm8k'][f'exact_match,{name}']}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
