"""torch.profiler's table of one steady step."""

import time
from contextlib import closing
from functools import partial

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.runs import SHIPPED, SMALL, assembled
from mindtrain.training.trainer import accumulate_and_update

WARM_UP_STEPS, ROWS = 3, 30


def cases(device: str) -> dict:
    return {"one step": partial(profile_a_step, device)}


def profile_a_step(device: str) -> str:
    on_card = device == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_card else [])]
    with assembled((SHIPPED if on_card else SMALL) | {"device": device}) as run:
        run.allocate()
        with closing(run.loader()) as batches:

            def step() -> float:
                began = time.perf_counter()
                accumulate_and_update(
                    run.backend, run.loss, next(batches), run.plan.optimizer.config.lr
                )
                if on_card:
                    torch.cuda.synchronize()
                return time.perf_counter() - began

            seconds = [step() for _ in range(WARM_UP_STEPS + 1)][-1]  # the profiler slows the host
            with profile(activities=activities) as profiler:
                step()
    plan, settings = run.plan, run.backend.config
    found = (
        f"{plan.model.name}, {plan.micro_batch} × {plan.length} × {plan.accumulation}, "
        f"{settings.precision}{', compiled' if settings.compile else ''}: {1e3 * seconds:,.1f} ms"
    )
    kernels = [
        event
        for event in profiler.events()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    if kernels:
        busy = sum(kernel.device_time_total for kernel in kernels) / 1e3
        found += f", of which {busy:,.1f} ms in {len(kernels):,} kernels and copies"
    elif on_card:
        found += "; the profiler could not see the card, so these are the host's times"
    order = "self_device_time_total" if kernels else "self_cpu_time_total"
    table = profiler.key_averages().table(sort_by=order, row_limit=ROWS, max_name_column_width=70)
    return f"{found}\n{table}"
