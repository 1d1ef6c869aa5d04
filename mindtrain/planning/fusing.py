"""What the compiler makes of an eager trace's tensors."""

import bisect
from collections.abc import Sequence

from mindtrain.planning.allocations import Allocation


def after_fusing(allocations: Sequence[Allocation], unfused_times: list[int]) -> list[Allocation]:
    """Those that still exist, with the longer lives that some of them then have.

    A tensor between pointwise operators is not stored: it is computed again from its sources
    wherever it is needed. If those are gone by then, the compiler keeps the smallest set of
    tensors that it can be computed from, which may be the tensor itself.
    """
    stored = {allocation for allocation in allocations if not allocation.fusable}

    def stretch(time: float) -> int:  # between two unfused operators, all runs as one kernel
        return bisect.bisect_right(unfused_times, time)

    def to_keep(tensor: Allocation, until: int, known: dict[Allocation, set]) -> set[Allocation]:
        if tensor in stored:
            return {tensor} if stretch(tensor.died) < until else set()
        if tensor not in known:
            sources = {s for source in tensor.sources for s in to_keep(source, until, known)}
            known[tensor] = sources if sum(s.size for s in sources) < tensor.size else {tensor}
        return known[tensor]

    for allocation in allocations:
        until = allocation.died
        if allocation.fusable and stretch(allocation.born) < stretch(until):
            for kept in to_keep(allocation, stretch(until), {}):
                stored.add(kept)
                kept.died = max(kept.died, until)
    return [allocation for allocation in allocations if allocation in stored]
