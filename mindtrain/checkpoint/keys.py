"""The names of a checkpoint's tensors: the file's stem, a slash, and the name inside it."""

LOSS_SCALE = "optimizer/loss_scale"


def weight(name: str) -> str:
    return f"model/{name}"


def optimizer(name: str, slot: str) -> str:
    return f"optimizer/{name}.{slot}"
