"""Fits on each of two ranks, in the current folder. Each rank leaves a JSON file of what it saw."""

import json
import os
import resource
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import mindtrain
from mindtrain.checkpoint import folders
from mindtrain.checkpoint.tensors import StoredTensors


def error_of(settings):
    try:
        mindtrain.fit(settings)
    except mindtrain.MindtrainError as error:
        return str(error)


def watch_reading(settings):
    with (
        patch.object(StoredTensors, "read", autospec=True, side_effect=StoredTensors.read) as read,
        patch.object(folders, "file_hash", side_effect=folders.file_hash) as file_hash,
    ):
        mindtrain.fit(settings)
    return {
        "elements": sum(call.args[2].numel for call in read.call_args_list),
        "hashed": [call.args[0].name for call in file_hash.call_args_list],
    }


def main(recipe, rank):
    seen = {}
    mindtrain.fit(recipe | {"out_dir": "unbroken", "checkpoint_every": 1, "keep_last": 0})
    second = "unbroken/checkpoints/step-00000002"
    seen["resume"] = watch_reading({"resume": second, "out_dir": "resumed"})
    seen["init"] = watch_reading(recipe | {"init_from": second, "out_dir": "tuned"})

    clock = {"checkpoint_interval": "0.001s" if rank else "1h", "checkpoint.background": False}
    mindtrain.fit(recipe | clock | {"out_dir": "timed", "keep_last": 0})

    Path(f"node{rank}").mkdir()
    with chdir(f"node{rank}"):  # so that "run" is another folder on each rank
        mindtrain.fit(recipe | {"out_dir": "run", "checkpoint_every": 3})
        seen["apart"] = error_of({"resume": True, "out_dir": "run", **recipe})
        if rank:  # its own copy, in which a shard that rank 0 wrote is damaged
            shutil.copytree("../node0/run", "copy")
            shard = Path("copy/checkpoints/step-00000004/model.rank-00000.safetensors")
            shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
        else:
            shutil.copytree("run", "copy")
        seen["copy"] = error_of({"resume": "copy/checkpoints/step-00000004"})

    mindtrain.fit(recipe | {"out_dir": "full", "train_steps": 10**6, "stop_after": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if rank else limits[0], limits[1]))
    seen["full"] = error_of({"resume": "full", "checkpoint_every": 10})
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    Path(f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(os.environ["RANK"]))
