"""A callback that stops once the held-out loss no longer falls. Checkpoints keep its state.

python examples/early_stopping.py [CONFIG]
"""

import math
import sys

import mindtrain


class EarlyStopping(mindtrain.Callback):
    def __init__(self, patience: int = 2, min_gain: float = 0.05):
        self.patience, self.min_gain = patience, min_gain
        self.best, self.misses = math.inf, 0

    def on_evaluate(self, trainer, record):
        improved = record["val_loss"] < self.best - self.min_gain
        self.best, self.misses = (
            (record["val_loss"], 0) if improved else (self.best, self.misses + 1)
        )
        if self.misses >= self.patience:
            trainer.should_stop = True

    def state_dict(self):
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state):
        self.best, self.misses = state["best"], state["misses"]


if __name__ == "__main__":
    config = {"config": sys.argv[1] if sys.argv[1:] else "quickstart.yaml", "eval_every": 5}
    result = mindtrain.fit(config, callbacks=[EarlyStopping()])
    print(f"stopped after step {result['step']}, at a held-out loss of {result['val_loss']:.4f}")
