"""Kills a fit at random moments, resumes it, and compares the end with an unbroken run's.

Half of the kills come during a save. On several ranks, half of each kind take one rank, and the
others must then exit by themselves. No committed step may be lost.

usage: python -m tests.faults KILLS RANKS [SEED]
"""

import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch._dynamo

import mindtrain.training.trainer  # noqa: F401
from mindtrain.checkpoint.folders import newest_valid, saved_steps, step_folder
from mindtrain.cli.main import main
from tests.launching import free_port
from tests.support import SMALL, assert_identical_runs, flags, records, write_corpus

STEPS_PER_KILL = 6
SECONDS_TO_EXIT = 60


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
    """Returns false if the run has ended without saying it."""
    deadline = time.monotonic() + 120
    while text not in log.read_bytes()[offset:]:
        assert time.monotonic() < deadline, log.read_text()[-3000:]
        if not processes[0].is_alive():
            return False
        time.sleep(0.002)
    return True


def freeze(processes):
    """Holds all ranks still, so that what the folder shows is true of the moment of the kill."""
    for process in processes:
        if not process.is_alive():
            return False
        os.kill(process.pid, signal.SIGSTOP)
        event = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if event.si_code != os.CLD_STOPPED:
            return False
    return True


def thaw(processes):
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, signal.SIGCONT)


def unfinished_saves(run):
    return {path for path in run.glob("checkpoints/.step-*") if ".old." not in path.name}


def survive(folder, kills, ranks, seed):
    rng, log, run = random.Random(seed), folder / "log", folder / "killed"
    log.touch()
    os.environ["MINDTRAIN_CACHE"] = str(folder / "cache")
    recipe = SMALL | {"data": write_corpus(folder / "corpus.jsonl"), "dropout": 0.1}
    recipe |= {"train_steps": STEPS_PER_KILL * kills + 10, "checkpoint_every": 2, "keep_last": 1}
    recipe |= {"eval_every": 3, "batch_size": 2, "backend": "fsdp" if ranks > 1 else "single"}
    finish(start(["fit", *flags(**recipe, out_dir=folder / "unbroken")], ranks, log), log)
    times = sorted(64 * ranks / r["tokens_per_s"] for r in records(folder / "unbroken"))
    step_seconds, words = times[len(times) // 2], ["fit", "--resume", *flags(**recipe, out_dir=run)]

    def resume_and_kill(in_a_save, victims):
        """Returns false if the run has reached its end first."""
        newest, leftovers = max(saved_steps(run), default=0), unfinished_saves(run)
        offset = log.stat().st_size
        processes = start(words, ranks, log)
        # Mostly among the steps; now and then while the run is taking up its folder.
        is_early = not in_a_save and rng.random() < 0.15
        is_running = wait_for(b"folder " if is_early else b"memory: ", log, offset, processes)
        time.sleep(rng.uniform(0, 4 * step_seconds))
        while is_running and (is_running := freeze(processes)):
            if bool(unfinished_saves(run) - leftovers) == in_a_save:
                break
            thaw(processes)
            time.sleep(rng.uniform(0, step_seconds / 2))
        committed = max([newest, *saved_steps(run)])
        for process in rng.sample(processes, victims) if is_running else ():
            process.kill()
        thaw(processes)
        if not is_running:
            finish(processes, log)
        for process in processes:
            process.join(SECONDS_TO_EXIT)
            assert not process.is_alive(), f"a rank is left:\n{log.read_text()[-3000:]}"

        said = log.read_bytes()[offset:].decode()
        resumed = re.search(r"(?:resuming after|already at) step (\d+)", said)
        assert (int(resumed[1]) if resumed else 0) == newest, said
        announced = map(int, re.findall(r"saved \S*step-(\d+)\n", said))
        assert max(saved_steps(run), default=0) >= max([committed, *announced]), said
        for step in saved_steps(run):
            newest_valid([step_folder(run, step)], weights_only=False)
        return is_running

    def compare():
        assert "damaged" not in log.read_text()
        assert_identical_runs(run, folder / "unbroken")
        evaluated, expected = (
            {(r["step"], r["val_loss"]) for r in records(each, "val_loss")}
            for each in (run, folder / "unbroken")
        )
        assert evaluated >= expected

    kinds = [(number % 2 == 0, ranks if number // 2 % 2 else 1) for number in range(kills)]
    rng.shuffle(kinds)
    for kind in kinds:
        while not resume_and_kill(*kind):
            compare()
            shutil.rmtree(run)  # and the kills that are left go to a new run
    finish(start(words, ranks, log), log)
    compare()
    return Counter(kinds)


if __name__ == "__main__":
    kills, ranks, seed = map(int, [*sys.argv[1:], 0][:3])
    with tempfile.TemporaryDirectory() as name:
        try:
            counts = survive(Path(name), kills, ranks, seed)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
    for (in_a_save, victims), count in sorted(counts.items()):
        print(f"{count} kills of {victims} rank(s) {'during' if in_a_save else 'outside'} a save")
    print(f"{kills} kills on {ranks} rank(s): no committed step lost, bit-identical")
