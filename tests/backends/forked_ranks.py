"""Runs many ranks, of several jobs, for the price of one import. Prints how each has ended.

Its argument is a JSON list, with each rank's command line, variables and log file.
"""

import json
import multiprocessing
import os
import sys

import torch._dynamo  # noqa: F401

import mindtrain.training.trainer  # noqa: F401
from mindtrain.cli.main import main


def rank_main(words, variables, log):
    os.environ.update(variables)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    sys.exit(main(words))


if __name__ == "__main__":
    ranks = json.loads(sys.argv[1])
    fork = multiprocessing.get_context("fork")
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
