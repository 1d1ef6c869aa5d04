"""Held-out loss of adamw8bit beside AdamW's: python -m benchmarks.eight_bit CORPUS..."""

import sys
import tempfile

import mindtrain


def held_out_loss(data: str, optimizer: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"config": "quickstart.yaml", "data": data, "optimizer": optimizer}
        return mindtrain.fit(settings | {"out_dir": folder, "tracker": "none"})["val_loss"]


if __name__ == "__main__":
    for corpus in sys.argv[1:]:
        exact, small = (held_out_loss(corpus, name) for name in ("adamw", "adamw8bit"))
        print(f"{corpus}: {exact:.4f}, {small:.4f} in 8 bits: {small / exact - 1:+.2%}")
