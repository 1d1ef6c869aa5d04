"""What the compiler makes of an eager trace's tensors."""

import bisect
from collections.abc import Sequence

from mindtrain.planning.allocations import Allocation


def after_fusing(allocations: Sequence[Allocation], unfused_times: list[int]) -> list[Allocation]:
    """Those that still exist, with the longer lives that some of them then have.

    A tensor between pointwise operators is never stored: it is computed again from its sources
    wherever it is needed. If those are gone by then, the compiler keeps whichever is smaller,
    they or it.
    """

    def stretch(time: float) -> int:  # between two unfused operators, all runs as one kernel
        return bisect.bisect_right(unfused_times, time)

    stored_sources: dict[Allocation, set[Allocation]] = {}  # of each tensor that is not stored
    for allocation in allocations:
        if not allocation.fusable:
            continue
        sources = {s for each in allocation.sources for s in stored_sources.get(each, {each})}
        gone = [s for s in sources if stretch(s.died) < stretch(allocation.died)]
        if sum(source.size for source in gone) < allocation.size:
            stored_sources[allocation] = sources
            for source in gone:
                source.died = allocation.died
    return [allocation for allocation in allocations if allocation not in stored_sources]
