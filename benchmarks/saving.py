"""A save on two ranks, beside an older checkout's: python -m benchmarks.saving OLDER [FLAG...]

The flags go to `fit`, after those that choose gpt-406m on FSDP. The pause is the time that a
saving step spends in the checkpoint callback, on the slower rank. Linux only.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.harness import in_fresh_process, machine, median_and_spread

RANKS, SAVES, TARGET = 2, 2, 0.2
FLAGS = (
    "--model=gpt-406m --backend=fsdp --batch-size=1 --max-seq-len=64 --train.eval_rows=2 "
    "--checkpoint-every=2 --keep-last=1 --tracker=none --tracking.picture=0"
)


class Measured(Exception):
    """Ends the run before its last save, which is always waited for."""


def measure(checkout: str, flags: list[str], folder: str) -> None:
    sys.path.insert(0, checkout)
    import mindtrain
    from mindtrain.backends.launcher import Launch
    from mindtrain.backends.memory import peak_memory
    from mindtrain.cli.main import _dispatch
    from mindtrain.training.callbacks.checkpointing import Checkpointer

    assert Path(mindtrain.__file__).is_relative_to(checkout)
    seen, on_step = {"pauses": [], "commits": [], "written": []}, Checkpointer.on_step

    def timed(callback, trainer, record):
        world, step = trainer.run.world, trainer.step
        if step % 2:
            return on_step(callback, trainer, record)
        record["loss"]  # the device finishes the step
        world.barrier()
        began, before = time.perf_counter(), psutil.Process().io_counters().write_bytes
        on_step(callback, trainer, record)
        seen["pauses"].append(max(world.gather(time.perf_counter() - began)))
        callback._finish_pending()  # as in a real run, the next save is far enough away
        seen["commits"].append(max(world.gather(time.perf_counter() - began)))
        seen["written"] = world.gather(psutil.Process().io_counters().write_bytes - before)
        if step == 2 * SAVES:
            seen["peaks"] = world.gather(peak_memory(world.device)["peak_memory_bytes"])
            raise Measured

    words = ["fit", *FLAGS.split(), *flags, f"--train-steps={2 * SAVES + 1}", f"--out-dir={folder}"]
    with patch.object(Checkpointer, "on_step", timed), suppress(Measured):
        _dispatch(words, Launch.detect())
    if os.environ["RANK"] == "0":
        print(json.dumps(seen))


def main(older: str, flags: list[str]) -> None:
    print(f"{machine()}\n{' '.join([FLAGS, *flags])}, on {RANKS} ranks")
    pauses = {}
    for name, checkout in {"older": Path(older), "this": Path(__file__).parents[1]}.items():
        with tempfile.TemporaryDirectory() as folder:
            case = {"checkout": str(checkout.resolve()), "flags": flags, "folder": f"{folder}/run"}
            seen = in_fresh_process("benchmarks.saving", case, ranks=RANKS)
        pauses[name] = statistics.median(seen["pauses"])
        written, peaks = (
            " and ".join(f"{size / 2**20:,.0f}" for size in seen[key])
            for key in ("written", "peaks")
        )
        print(
            f"{name:<6}pause {median_and_spread(seen['pauses'], '.2f')} s, committed after "
            f"{statistics.median(seen['commits']):.1f} s; the ranks wrote {written} MiB, and "
            f"peaked at {peaks} MiB",
            flush=True,
        )
    ratio = pauses["this"] / pauses["older"]
    print(f"The pause is {ratio:.3f} of the older one.")
    if ratio > TARGET:
        sys.exit(f"The target is {TARGET}.")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1].startswith("{"):
        measure(**json.loads(sys.argv[1]))
    else:
        main(sys.argv[1], sys.argv[2:])
