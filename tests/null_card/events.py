"""What this process has asked of its null card."""

import ctypes
from collections import Counter, defaultdict


def take_events():
    """Since the last call, by name: each `launch`, `sync`, `upload`, `download` and `plan`."""
    take = ctypes.CDLL(None).null_card_take_events
    take.restype = ctypes.c_char_p
    events = defaultdict(Counter)
    for line, count in Counter(take().decode().splitlines()).items():
        kind, _, name = line.partition(" ")
        events[kind][name] = count
    return events
