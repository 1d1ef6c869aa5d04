"""Time to a score on Tiny Shakespeare: python -m benchmarks.shakespeare FILE CONFIG [FLAGS...]

The whole command is timed, with empty caches. The last tenth of the text is held out from the
tokenizer too.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main(file: str, config: str, *flags: str) -> None:
    text = Path(file).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        cut, train, held_out = len(text) * 9 // 10, Path(folder, "a.txt"), Path(folder, "b.txt")
        train.write_text(text[:cut], encoding="utf-8")
        held_out.write_text(text[cut:], encoding="utf-8")
        words = ["--config", config, "--data", train, "--val-data", held_out, *flags, "--json"]
        caches = {"MINDTRAIN_CACHE": f"{folder}/cache", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/code"}
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "mindtrain", "fit", *words, "--out-dir", f"{folder}/run"],
            stdout=subprocess.PIPE,
            env=os.environ | caches,
            check=True,
        )
        seconds = time.perf_counter() - began
    print(f"{config}: {json.loads(done.stdout)['val_bpb']:.3f} bits per byte in {seconds:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
