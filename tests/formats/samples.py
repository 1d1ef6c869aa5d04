"""What the scripts that write the sample folders from version 2 on share."""

import json
import shutil
from pathlib import Path

import torch

import mindtrain
from tests.support import series


def expected_of(run):
    """The logits of this stopped run, and the losses of the run `whole`, which it then removes."""
    logits = mindtrain.load(run)[0](torch.arange(6)[None])[0, -1, :8]
    expected = {"losses": series("whole", "loss"), "logits": logits.tolist()}
    shutil.rmtree("whole")
    return expected


def finish_folder(expected):
    shutil.rmtree("cache/tokenizers")
    for lock in (*Path().rglob("*.lock"), *Path().rglob(".mindtrain-run")):
        lock.unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
