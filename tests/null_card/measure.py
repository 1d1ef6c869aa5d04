"""Runs commands on a null card, and writes what each step asked of it. Started by `cases.py`."""

import gc
import io
import json
import os
import sys
import tempfile
import traceback
from contextlib import nullcontext, redirect_stderr
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch._inductor.config

from mindtrain.backends.launcher import Launch, prefer_expandable_segments
from mindtrain.backends.process_group import release_sent_tensors
from mindtrain.cli.main import _dispatch
from mindtrain.errors import MindtrainError
from mindtrain.generation.config import SamplingConfig
from mindtrain.model.gpt_spec import GPTSpec
from mindtrain.tracking.metrics_file import read_metrics
from mindtrain.training.trainer import Trainer
from tests.null_card.events import take_events

# The first step compiles, CUDA graphs are recorded in the second, and DDP times its first ten.
STEADY_STEP, STEADY_DDP_STEP = 3, 11
_engines = set()  # DeepSpeed's, whose hooks keep their memory until they are destroyed


class Measured(Exception):
    """Ends a fit that would go on to write gigabytes of zeros."""


def measure(words, to_the_end, folder):
    """For a fit, the events and memory of one whole turn of the loop. Else those of the command."""
    seen, take = {}, Trainer.train_step

    def watched(trainer, *arguments):
        step, backend = trainer.step + 1, trainer.run.backend
        steady = STEADY_DDP_STEP if backend.config.name == "ddp" else STEADY_STEP
        if hasattr(backend, "engine"):
            _engines.add(backend.engine)
        elif step == trainer.run.start.step + 1:
            seen["state_at_start"] = _bytes_on_the_card(backend.optimizer.state)
        if arguments[1]:  # a later update of the same step
            return take(trainer, *arguments)
        if step == steady:
            seen["first_allocated"] = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            take_events()
        if step == steady + 1:
            seen.update(_description(trainer.run), step=take_events())
            if not to_the_end:
                trainer.run.world.barrier()  # or the watchdog would end a rank that still plans
                raise Measured
        return take(trainer, *arguments)

    if words[0] == "fit":
        words[1:1] = ["--out-dir", folder, "--train-steps=14", "--log-every=100", "--tracker=none"]
        # The step before the decay is saved, and so must come after the steady ones.
        words += ["--tracking.picture=0", "--optim.decay_fraction=0.1"]
    take_events()
    with (
        _without_zero3_order_check() if "--zero-stage=3" in words else nullcontext(),
        patch.object(Trainer, "train_step", watched),
        # The values never reach the card, and drawing a billion takes ten seconds.
        patch.object(GPTSpec, "initial_weights", lambda *_: lambda _, shape: torch.empty(shape)),
        # Every token that a null card draws is 0, which would end a sample at once.
        patch(
            "mindtrain.rollouts.collector.SamplingConfig", partial(SamplingConfig, ignore_eos=True)
        ),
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
            print(seen["crashed"], file=sys.__stderr__)  # only the first rank's result is kept
    seen["records"] = list(read_metrics(Path(folder)))
    seen |= {"torch": torch.__version__, "current_card": torch.cuda.current_device()}
    return seen | {"said": said.getvalue(), "rest": take_events(), "left": _process_settings()}


def _without_zero3_order_check():
    """It compares a number that one rank sends to another, and no number crosses a null card."""
    return patch(
        "deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"
    )


def _bytes_on_the_card(state):
    values = (value for slots in state.values() for value in slots.values())
    return sum(value.nbytes for value in values if torch.is_tensor(value) and value.is_cuda)


def _description(run):
    plan, backend = run.plan, run.backend
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "planned": plan.tensor_bytes,
        "allowed": plan.peak_bytes - plan.runtime_bytes,
        "planned_host": plan.footprint.host,
        "pinned_by_torch": torch.cuda.host_memory_stats()["allocated_bytes.current"],
        "items": plan.items,
        "phases": {name: sum(items.values()) for name, items in plan.phases.items()},
        "planned_micro_batch": backend.job.micro_batch,
        "micro_batch": plan.micro_batch,
        "global_batch": plan.global_batch,
        "settings": asdict(backend.config),
        "kernels": backend.kernels.names(),
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "graph_breaks": list(torch._dynamo.utils.counters["graph_break"]),
    }


def _process_settings():
    return {
        "matmul": torch.get_float32_matmul_precision(),
        "backward_threads": torch._C._is_multithreading_enabled(),
        "memory_fraction": torch.cuda.get_per_process_memory_fraction(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def _forget_the_last_run():
    while _engines:
        _engines.pop().destroy()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    if torch.distributed.is_initialized():
        release_sent_tensors(torch.device("cuda"))
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_memory_stats()


def main(jobs_file):
    prefer_expandable_segments()
    # Timing means nothing here, so the compiler need not build several versions of each kernel.
    torch._inductor.config.triton.autotune_pointwise = False
    gc.freeze()  # or each collection would walk all that is imported
    for job in json.loads(Path(jobs_file).read_text()):
        with tempfile.TemporaryDirectory() as folder:
            first = measure(job["after"], True, f"{folder}/first") if job["after"] else None
            result = measure(job["words"], job["to_the_end"], f"{folder}/run") | {"first": first}
        _forget_the_last_run()
        if os.environ.get("RANK", "0") == "0":
            Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
