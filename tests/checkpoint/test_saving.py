"""When a run saves, and whether it does so from a copy."""

import json
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mindtrain import MindtrainError
from mindtrain.backends.torch_backend import TorchBackend
from mindtrain.checkpoint import config
from mindtrain.checkpoint.folders import saved_steps
from mindtrain.checkpoint.writing import CheckpointWriter
from mindtrain.training.assembly import runs
from mindtrain.training.callbacks import checkpointing
from tests.config.parsing import config_from_flags
from tests.support import assert_identical_runs, before_each_step, command, last_checkpoint


@pytest.fixture
def in_background(monkeypatch):
    """For each save, whether it was."""
    seen, save = [], CheckpointWriter.save

    def watched(*arguments):
        seen.append(threading.current_thread() is not threading.main_thread())
        return save(*arguments)

    monkeypatch.setattr(CheckpointWriter, "save", watched)
    return seen


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("", 1800),
        ("--checkpoint-every 0", 0),
        ("--checkpoint-every 0 --checkpoint-interval 1h30m", 5400),
        *((f"--checkpoint-interval {word}", 0) for word in ("off", "none", "0", "False", "0s")),
    ],
)
def test_the_interval(line, seconds):
    assert config_from_flags(*line.split()).checkpoint.interval_seconds == seconds


def test_an_interval_needs_a_unit():
    with pytest.raises(MindtrainError, match="use --checkpoint-every"):
        config_from_flags("--checkpoint-interval", "500")


def test_a_save_by_time_resumes_to_the_same_records(fit, in_background):
    run = fit(checkpoint_interval="0.001s", keep_last=0, dropout=0.1)
    assert (in_background[0], in_background[-1]) == (True, False)
    fit(resume=run / "checkpoints/step-00000001")
    assert_identical_runs(run, fit("unbroken", dropout=0.1))


def test_saves_by_the_default_interval_displace_no_others(fit, monkeypatch):
    monkeypatch.setattr(config, "_AUTO_SECONDS", 1e-6)
    kept, save = [], CheckpointWriter.save

    def watched(writer, *arguments):
        kept.append(saved_steps(writer._run))
        return save(writer, *arguments)

    monkeypatch.setattr(CheckpointWriter, "save", watched)
    run = fit(train_steps=9, checkpoint_every=4, **{"checkpoint.background": False})
    assert kept == [[], [1], [1, 2], [2, 3], [4], [4, 5], [4, 6], [4, 7], [4, 8]]
    assert saved_steps(run) == [8, 9]


@pytest.mark.parametrize("lacking", ["at the start", "later", "when asked for"])
def test_without_room_for_the_copy_a_run_says_so_and_saves(
    fit, monkeypatch, capsys, in_background, lacking
):
    if lacking == "when asked for":
        real = mmap.mmap

        def too_large(file, size, **options):
            return real(file, 2**62 if file == -1 else size, **options)

        monkeypatch.setattr(mmap, "mmap", too_large)
    else:
        module = checkpointing if lacking == "later" else runs
        monkeypatch.setattr(module, "free_host_memory", lambda: 1000)
    assert saved_steps(fit(checkpoint_every=1, hidden_size=64)) == [3, 4]
    assert in_background == [False] * 4
    assert capsys.readouterr().err.count("no room for a copy") == 1


@pytest.mark.parametrize("lost", ["model/embedding", "optimizer/embedding.exp_avg"])
def test_an_incomplete_state_is_never_committed(fit, monkeypatch, tmp_path, lost):
    export = TorchBackend.export_state

    def faulty(backend):
        for key, piece in export(backend):
            if key != lost:
                yield key, piece
            elif key.startswith("optimizer"):
                yield key, piece._replace(values=piece.values[1:])

    monkeypatch.setattr(TorchBackend, "export_state", faulty)
    with pytest.raises(MindtrainError, match=r"Could not save .*embedding"):
        fit(train_steps=1)
    assert list((tmp_path / "run/checkpoints").iterdir()) == []


@pytest.mark.parametrize(("error", "saved"), [(KeyboardInterrupt, []), (ZeroDivisionError, [2])])
def test_only_ctrl_c_cancels_a_save_that_is_under_way(fit, monkeypatch, tmp_path, error, saved):
    has_failed, save, shut = threading.Event(), CheckpointWriter.save, ThreadPoolExecutor.shutdown

    def fail(_, step):
        if step == 3:
            raise error

    def shutdown(executor, **options):
        if executor._thread_name_prefix == "mindtrain-save":
            has_failed.set()
        shut(executor, **options)

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", shutdown)
    monkeypatch.setattr(CheckpointWriter, "save", lambda *a: has_failed.wait(60) and save(*a))
    before_each_step(monkeypatch, fail)
    with pytest.raises(error):
        fit(checkpoint_every=2)
    assert saved_steps(tmp_path / "run") == saved


def test_what_a_killed_attempt_left_is_removed(fit):
    run = fit(stop_after=2)
    (leftover := run / "checkpoints/.step-00000004.partial").mkdir()
    (leftover / "model.rank-00007.safetensors").write_text("half")
    fit(resume=True)
    assert not leftover.exists()
    manifest = json.loads((last_checkpoint(run) / "manifest.json").read_text())
    assert manifest["version"] == 1
    assert [name for name in manifest["files"] if "safetensors" in name] == [
        "model.safetensors",
        "optimizer.safetensors",
    ]


def test_plan_counts_the_copy_where_it_fits(capsys):
    def planned(line):
        line += " --model tiny --num-layers 1 --max-seq-len 32 --json"
        _, out, said = command(capsys, "plan", *line.split())
        return json.loads(out) | {"said": said}

    without, held = (planned(f"--device cpu --checkpoint.background {on}") for on in (0, 1))
    size = 12 * held["parameters"]
    assert (without["host_bytes"], held["host_bytes"]) == (0, size)
    assert held["peak_bytes"] - without["peak_bytes"] == held["items"]["state_copy"] == size

    tight = planned(f"--device cpu --batch-size 8 --memory-budget {held['peak_bytes'] - 1}")
    assert (tight["peak_bytes"], tight["batch_size"]) == (without["peak_bytes"], 8)
    assert "the memory budget has no room" in tight["said"]

    # Every tensor's size is a power of two, so pinning rounds none up.
    cards = planned("--card 3090 --world-size 4 --backend fsdp --offload all --model.ffn_size 256")
    assert cards["items"]["state_copy"] == 0
    assert cards["host_bytes"] == pytest.approx((16 + 12) * cards["parameters"] / 4, rel=0.01)
