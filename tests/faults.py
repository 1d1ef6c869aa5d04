"""Kills a fit at random moments, resumes it, and compares the end with an unbroken run's.

usage: python -m tests.faults KILLS RANKS [SEED]
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch._dynamo

import mindtrain.training.trainer  # noqa: F401
from mindtrain.checkpoint.folders import newest_valid, saved_steps, step_folder
from mindtrain.cli.main import main
from tests.launching import free_port
from tests.support import SMALL, assert_identical_runs, flags, records, write_corpus

STEPS_PER_KILL = 8


def rank_main(words, environment, log):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    torch.set_num_threads(1)
    sys.exit(main(words))


def start(words, ranks, log):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    place["GLOO_SOCKET_IFNAME"] = "lo"
    environments = [place | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(ranks)]
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=rank_main, args=(words, e, log), daemon=True) for e in environments
    ]
    for process in processes:
        process.start()
    return processes


def finish(processes, log):
    for process in processes:
        process.join(600)
    assert [p.exitcode for p in processes] == [0] * len(processes), log.read_text()[-3000:]


def wait_for(text, log, offset, processes):
    deadline = time.monotonic() + 120
    while text not in log.read_bytes()[offset:]:
        assert time.monotonic() < deadline and processes[0].is_alive(), log.read_text()[-3000:]
        time.sleep(0.002)


def survive(folder, kills, ranks, seed):
    rng, log, run = random.Random(seed), folder / "log", folder / "killed"
    log.touch()
    os.environ["MINDTRAIN_CACHE"] = str(folder / "cache")
    recipe = SMALL | {"data": write_corpus(folder / "corpus.jsonl"), "dropout": 0.1}
    recipe |= {"train_steps": STEPS_PER_KILL * kills + 20, "checkpoint_every": 1, "keep_last": 1}
    recipe |= {"eval_every": 3, "batch_size": 2, "backend": "fsdp" if ranks > 1 else "single"}
    finish(start(["fit", *flags(**recipe, out_dir=folder / "unbroken")], ranks, log), log)
    times = sorted(64 * ranks / r["tokens_per_s"] for r in records(folder / "unbroken"))
    step_seconds, during_saves = times[len(times) // 2], 0

    for _ in range(kills):
        # Without this bound, a kill that is late on a busy machine could find the run finished.
        bound = max(saved_steps(run), default=0) + STEPS_PER_KILL
        offset, before = log.stat().st_size, set(run.glob("checkpoints/.*"))
        words = ["fit", "--resume", *flags(**recipe, out_dir=run, stop_after=bound)]
        processes = start(words, ranks, log)
        # Mostly among the steps and saves; now and then while the run is taking up its folder.
        wait_for(b"folder " if rng.random() < 0.15 else b"memory: ", log, offset, processes)
        time.sleep(rng.uniform(0, 4 * step_seconds))
        for process in rng.sample(processes, ranks):
            process.kill()
            process.join()
        during_saves += bool(set(run.glob("checkpoints/.*")) - before)
        for step in saved_steps(run):
            newest_valid([step_folder(run, step)], weights_only=False)

    finish(start(["fit", "--resume", *flags(**recipe, out_dir=run)], ranks, log), log)
    assert "damaged" not in log.read_text()
    assert_identical_runs(run, folder / "unbroken")
    evaluated = {(r["step"], r["val_loss"]) for r in records(run, "val_loss")}
    assert evaluated >= {
        (r["step"], r["val_loss"]) for r in records(folder / "unbroken", "val_loss")
    }
    return during_saves


if __name__ == "__main__":
    kills, ranks, seed = map(int, [*sys.argv[1:], 0][:3])
    with tempfile.TemporaryDirectory() as name:
        count = survive(Path(name), kills, ranks, seed)
    print(f"{kills} kills on {ranks} rank(s), {count} of them inside a save: bit-identical")
