"""Every random choice gets its own seed, so that none depends on what was drawn before it."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
