"""The GPU check's runner, on stages that are made to fail."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[1]
STAGES = {
    "crashing": """
import os
def cases(device):
    return {"aborts": os.abort, "follows": lambda: "ran after the crash"}
""",
    "hanging": """
import pathlib, subprocess, sys, time
def hang():
    sleeper = [sys.executable, "-c", "import time; time.sleep(300)"]
    child = subprocess.Popen(sleeper, start_new_session=True)
    pathlib.Path(__file__).with_name("child").write_text(str(child.pid))
    print("said before", "the hang")
    time.sleep(300)
def cases(device):
    return {"hangs": hang, "waits": lambda: ""}
""",
    "slow": """
import pathlib, time
def slow_at_first():
    if not (mark := pathlib.Path(__file__).with_name("begun")).exists():
        mark.touch()
        time.sleep(300)
    return "ran in the second turn"
def cases(device):
    return {"is slow": slow_at_first, "comes later": lambda: "ran too"}
""",
    "lacking": "import an_absent_package",
    "sound": "def cases(device): return {'works': lambda: 'ran on ' + device}",
}
# The stages that hang get a twentieth of the time each.
DRIVER = """
import sys
from benchmarks.gpu_check.runner import main
from benchmarks.gpu_check.stages import Stage
shares = {"crashing": 20, "hanging": 1, "slow": 1, "lacking": 9, "sound": 9}
sys.exit(main(stages=[Stage(name, name, share, "a test") for name, share in shares.items()]))
"""


@pytest.fixture
def check(tmp_path):
    for name, source in STAGES.items():
        (tmp_path / f"{name}.py").write_text(source)

    def run(*flags):
        env = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        words = [sys.executable, "-c", DRIVER, "--out", tmp_path / "report.md", *flags]
        done = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True, timeout=200)
        return done, (tmp_path / "report.md").read_text(encoding="utf-8")

    return run


def test_the_rest_run_after_a_crash_and_a_hang(check, tmp_path):
    done, report = check("--device", "cpu", "--minutes", "2")
    assert done.returncode == 1
    assert "No GPU took part" in report
    for row in (
        "| crashing | CRASHED |",
        "| follows | ok | ran after the crash |",
        "| hanging | OUT OF TIME |",
        "| waits | not reached |",
        "| is slow | ok | ran in the second turn |",
        "| comes later | ok | ran too |",
        "| every case | skipped | needs an_absent_package |",
        "| works | ok | ran on cpu |",
    ):
        assert row in report
    assert "said before the hang" in report
    assert sys.platform != "linux" or not psutil.pid_exists(int((tmp_path / "child").read_text()))


def test_a_chosen_stage_runs_alone(check):
    done, report = check("--device", "cpu", "--stage", "sound")
    assert done.returncode == 0
    assert "| sound | ok |" in report and "crashing" not in report


def test_without_a_card_nothing_is_rehearsed_in_silence(check):
    done, report = check("--stage", "sound")
    assert done.returncode == 1
    assert "--device cpu" in done.stdout and "--device cpu" in report
    assert "ran on" not in report
