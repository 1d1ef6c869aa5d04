"""Runs `mindtrain prepare` on one file, in a process without torch. For benchmarks.data."""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

from mindtrain.cli.main import main

if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        flags = [
            "--data",
            case["path"],
            "--tokenizer",
            case["tokenizer"],
            "--data.cache_dir",
            cache,
        ]
        assert main(["prepare", *flags]) == 0
        speed = Path(case["path"]).stat().st_size / (time.perf_counter() - began) / 1e6
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print(json.dumps({"speed": speed, "peak": peak}))
