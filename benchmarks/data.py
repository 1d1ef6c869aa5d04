"""Preparing data beside the bare tokenizer: python -m benchmarks.data JSONL_FILES..."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import (
    alternating,
    in_fresh_process,
    machine,
    median_and_spread,
    ratio_and_spread,
)

ROUNDS = 3
CASES = [
    ("jsonl", 100),
    ("jsonl", 1000),
    ("txt", 100),
    ("txt", 1000),
    ("json", 100),
    ("json", 1000),
]


def write_corpus(path: Path, texts: list[str], megabytes: int) -> None:
    """The given documents, over and over."""
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    start, items, between, end = {
        ".jsonl": ("", lines, "\n", "\n"),
        ".json": ("[", lines, ",", "]"),
        ".txt": ("", texts, "\n\n", "\n"),
    }[path.suffix]
    with path.open("wb") as file:
        file.write((start + items[0]).encode())
        for item in itertools.cycle([(between + item).encode() for item in items]):
            if file.write(item) and file.tell() >= megabytes * 10**6:
                break
        file.write(end.encode())


def bare_speed(texts: list[str], model: Path) -> float:
    """Text already in memory, in one batch on all cores, the ids thrown away."""
    import sentencepiece

    processor, began = sentencepiece.SentencePieceProcessor(str(model)), time.perf_counter()
    processor.encode(texts)
    return sum(len(text.encode()) for text in texts) / (time.perf_counter() - began) / 1e6


def compare(texts: list[str], path: Path, model: Path) -> str:
    bare, ours, peaks = [], [], []
    for side in alternating(["bare", "mindtrain"], ROUNDS):
        if side == "bare":
            bare.append(max(bare_speed(texts * 2, model) for _ in range(2)))
        else:
            case = {"path": str(path), "tokenizer": str(model)}
            result = in_fresh_process("benchmarks.preparer", case)
            ours.append(result["speed"])
            peaks.append(result["peak"])
    return (
        f"{median_and_spread(ours, '.1f')} MB/s, bare {median_and_spread(bare, '.1f')}, "
        f"ratio {ratio_and_spread(ours, bare)}, peak {max(peaks) / 2**20:.0f} MiB"
    )


def waiting_share(sources: list[str], folder: str) -> float:
    """With the smallest model, whose steps leave the loader the least time."""
    import mindtrain
    from mindtrain.training.run import Run

    open_loader, waits = Run.loader, []

    def timed(*args):
        loader = open_loader(*args)
        while True:
            asked, step = time.perf_counter(), next(loader)
            waits.append((asked, time.perf_counter()))
            yield step

    settings = {"config": "quickstart", "data": sources, "train_steps": 100, "tracker": "none"}
    with patch.object(Run, "loader", timed):
        mindtrain.fit(settings | {"out_dir": f"{folder}/run", "tokenizer": folder})
    return sum(got - asked for asked, got in waits[5:]) / (waits[-1][1] - waits[5][0])


def main(sources: list[str]) -> None:
    from mindtrain.tokenizer.training import train_tokenizer

    texts = [
        json.loads(line)["text"] for s in sources for line in Path(s).read_bytes().splitlines()
    ]
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        model = train_tokenizer(texts, 6400).save(folder)[0]
        for ending, megabytes in CASES:
            write_corpus(path := Path(folder) / f"corpus.{ending}", texts, megabytes)
            print(f"{ending:<6}{megabytes:>5} MB  {compare(texts, path, model)}", flush=True)
            path.unlink()
        print(f"waiting for data: {waiting_share(sources, folder):.2%} of a step")


if __name__ == "__main__":
    main(sys.argv[1:])
