"""Runs commands on a null card, and writes what each step asked of it. Started by `cases.py`."""

import gc
import io
import json
import os
import sys
import tempfile
import traceback
from contextlib import redirect_stderr
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import torch

from mindtrain.backends.launcher import Launch, prefer_expandable_segments
from mindtrain.cli.main import _dispatch
from mindtrain.errors import MindtrainError
from mindtrain.training import run as assembly
from mindtrain.training.recovery import Stepper
from tests.null_card.events import take_events

# The first step compiles and tunes, and CUDA graphs are recorded in the second.
STEADY_STEP = 3


class Measured(Exception):
    """Ends a fit that would go on to write gigabytes of zeros."""


def measure(words, to_the_end, folder):
    """For a fit, the events and memory of one whole turn of the loop. Else those of the command."""
    seen, take = {}, Stepper.take

    def watched(stepper, step, *arguments):
        if step == STEADY_STEP:
            seen["first_allocated"] = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            take_events()
        if step == STEADY_STEP + 1:
            seen.update(_description(stepper), step=take_events())
            if not to_the_end:
                raise Measured
        return take(stepper, step, *arguments)

    if words[0] == "fit":
        words += ["--out-dir", folder, "--tracking.picture=0", "--log-every=100"]
    take_events()
    with (
        patch.object(Stepper, "take", watched),
        # The values never reach the card, and drawing a billion takes ten seconds.
        patch.object(assembly, "initial_weight", lambda _, name, shape, std: torch.empty(shape)),
        redirect_stderr(io.StringIO()) as said,
    ):
        try:
            _dispatch(words, Launch.detect())
        except Measured:
            pass
        except MindtrainError as error:
            seen["refused"] = str(error)
        except Exception:
            seen["crashed"] = traceback.format_exc()
    return seen | {"said": said.getvalue(), "rest": take_events(), "left": _process_settings()}


def _description(stepper):
    plan, backend = stepper.plan, stepper._run.backend
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "planned": plan.tensor_bytes,
        "allowed": plan.peak_bytes - plan.runtime_bytes,
        "items": plan.items,
        "micro_batch": plan.micro_batch,
        "global_batch": plan.global_batch,
        "settings": asdict(backend.config),
        "kernels": backend.kernels(stepper._run.blueprint).names(),
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "graph_breaks": list(torch._dynamo.utils.counters["graph_break"]),
    }


def _process_settings():
    return {
        "matmul": torch.get_float32_matmul_precision(),
        "memory_fraction": torch.cuda.get_per_process_memory_fraction(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def _forget_the_last_run():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def main(jobs_file):
    prefer_expandable_segments()
    # Timing means nothing here, so the compiler need not build several versions of each kernel.
    torch._inductor.config.triton.autotune_pointwise = False
    for job in json.loads(Path(jobs_file).read_text()):
        with tempfile.TemporaryDirectory() as folder:
            result = measure(job["words"], job["to_the_end"], job.get("out_dir", folder))
        _forget_the_last_run()
        if os.environ.get("RANK", "0") == "0":
            Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    import torch._inductor.config

    main(sys.argv[1])
