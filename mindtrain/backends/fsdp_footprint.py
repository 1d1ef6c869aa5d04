"""What FSDP2 holds at each moment of a step, as in torch's _fsdp_param_group.py."""

from mindtrain.backends.footprint import Footprint, Held, Progress, Sizes
from mindtrain.backends.host_memory import pinned_bytes


def fsdp_footprint(
    whole: Sizes,
    local: Sizes,
    *,
    stored: tuple[int, int],
    shards: int,
    width: int,
    state: tuple[int, int],
    accumulates: bool,
    offloads: bool,
    is_cuda: bool,
    gathers_matrices: bool = False,
) -> Footprint:
    """`local` is the model that one rank gathers and runs. It keeps `whole` / `shards` for good.

    `stored` is the bytes of all weights and of the trained ones, and `width` of a gathered one.
    `state` is the optimizer's `state_bytes`. One
    that `gathers_matrices` has its temporaries on the device, even if its state is offloaded.
    """
    weights, gradients, kept = stored[0] / shards, stored[1] / shards, stored[1] // whole.trained
    optimizer, temporaries = state[0] / shards, state[1]
    resident = not (offloads and is_cuda)
    on_device = temporaries if resident or gathers_matrices else 0
    part = whole.trained / shards / local.trained  # of a gradient, that its rank keeps
    gathers = whole.total / shards < local.total
    # gloo works on a copy of each message.
    copies = 2 if gathers and not is_cuda else 1

    def reducing(count: int, largest: int) -> float:
        """The gradients are copied to an fp32 buffer. All but one are freed before it is sent."""
        sending = count * (4 * copies + 4 * part) + width * min(count, largest) * gathers
        return max(count * (4 + width), sending)

    def during(at: Progress) -> Held:
        place = local.place(at.finished)
        reduced = local.trained if accumulates else place.behind
        # A reduce-scatter's input is kept until the next one starts.
        waiting = 4 * place.previous_gradients
        root = width * (local.root + min(at.finished, local.head))
        ahead = width * place.next_weights * gathers  # the prefetched block, in its flat buffer
        block: float
        if not at.is_handover:
            block = width * (place.weights + place.finished) + ahead + waiting
        elif at.finished == 0:  # the root is copied out of its own flat buffer
            block = width * local.root * gathers
        elif place.finished == 0:  # one block is reduced, and the next copied out
            scattered = 0 if accumulates else place.previous_gradients
            reduced -= scattered
            ending = reducing(place.previous_gradients, local.largest_in_block)
            ending += width * place.weights * gathers
            starting = width * place.weights + waiting + 4 * part * scattered * resident
            block = max(ending, starting + ahead * max(copies, 1 + 1 / shards))
        else:
            block = 0
        return Held(kept * part * reduced * resident, root + block)

    # The root's gradients come last, and are not yet among the shards' in the first micro-step.
    unborn = 0 if accumulates else kept * part * local.trained_root * resident
    unsent = width * (local.root + local.trained_root) + 4 * local.trained_blocks[0]
    ending = max(unsent, reducing(local.trained_root, max(local.each_in_root, default=0)))
    # Two flat buffers are gathered into at once, and one reduce-scatter's output is added up.
    largest = max(local.block, local.root)
    on_side_streams = width * (largest + local.block) * gathers + 4 * part * largest
    # Each tensor's weight and gradient is pinned by itself.
    each = stored[0] / whole.total
    pinned = sum(pinned_bytes(round(each * -(-size // shards))) for size in whole.each)
    pinned += sum(pinned_bytes(kept * -(-size // shards)) for size in whole.each_trained)
    return Footprint(
        weights=weights * resident,
        gradients=gradients * resident,
        optimizer=optimizer * resident,
        during=during,
        late_buffers=max(ending - unborn, on_device),
        side_streams=on_side_streams * is_cuda,
        host=0 if resident else pinned + optimizer + temporaries - on_device,
        cuts_tensors=True,
        casts_weights=True,
    )
