"""Runs many ranks, of several jobs, for the price of one import. Prints how each has ended.

Its argument is a JSON list, with each rank's command line, variables and log file.
"""

import json
import multiprocessing
import os
import sys

import torch._dynamo  # noqa: F401

import mindtrain.training.trainer  # noqa: F401
from mindtrain.backends import process_group
from mindtrain.cli.main import main


def join_at_once(barrier):
    """On a busy machine the ranks start seconds apart, which a short timeout takes for a fault."""
    join = process_group._join

    def wait_and_join(*arguments):
        barrier.wait(120)
        return join(*arguments)

    process_group._join = wait_and_join


def rank_main(words, variables, log):
    os.environ.update(variables)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    sys.exit(main(words))


if __name__ == "__main__":
    ranks = json.loads(sys.argv[1])
    fork = multiprocessing.get_context("fork")
    join_at_once(fork.Barrier(len(ranks)))
    processes = [fork.Process(target=rank_main, args=rank) for rank in ranks]
    for process in processes:
        process.start()
    for process, (_, variables, _) in zip(processes, ranks, strict=True):
        if variables.get("FAULT") != "stop":
            process.join()
    for process in processes:
        process.kill()
        process.join()
    print(json.dumps([process.exitcode for process in processes]))
