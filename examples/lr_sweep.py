"""Tries three learning rates. Ctrl-C saves and ends the sweep, and running it again goes on.

python examples/lr_sweep.py [CONFIG]
"""

import sys

import mindtrain

if __name__ == "__main__":
    config = {"config": sys.argv[1] if sys.argv[1:] else "quickstart.yaml", "resume": True}
    for lr in (1e-3, 3e-3, 1e-2):
        settings = config | {"lr": lr, "out_dir": f"runs/sweep/lr-{lr}"}
        result = mindtrain.fit(settings, raise_on_interrupt=True)
        memory = result["peak_memory_bytes"] / 2**20
        print(f"lr {lr}: held-out loss {result['val_loss']:.4f}, peak memory {memory:.0f} MiB")
