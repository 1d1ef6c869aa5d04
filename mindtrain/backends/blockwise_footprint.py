"""What `blockwise.py` holds at each moment of a step."""

from mindtrain.backends.base import Job
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.footprint import Footprint, Held, Progress, Sizes


def blockwise_footprint(
    job: Job,
    config: BackendConfig,
    state: tuple[int, int],
    input_bytes: int,
    passes: int,
) -> Footprint:
    """`state` is the optimizer's `state_bytes`, and `input_bytes` that of one block's input."""
    spec, sizes, accumulates = job.model, Sizes(job.model), job.accumulation > 1
    offloads, streams, in_backward = (
        config.offload != "none",
        config.offload == "all",
        config.step_in_backward,
    )
    infos = spec.parameters.values()
    block_weights = max(
        sum(p.nbytes for p in infos if p.block == i) for i in range(spec.num_blocks)
    )
    in_blocks = sum(info.nbytes for info in infos if info.block is not None)
    width, state_width = (
        spec.count_bytes(trained_only=True) / sizes.trained,
        state[0] / sizes.trained,
    )
    block, root = max(sizes.trained_blocks), sizes.trained_root
    is_tied = not spec.names_with_role("head")

    # One block is at work, the next is arriving, and the one before is leaving.
    of_state = offloads * in_backward * state_width * block
    at_work = block_weights * streams + of_state
    arriving = at_work + width * block * (accumulates and not in_backward)
    leaving = of_state + width * block * (streams or not in_backward)

    def of_root(at: Progress) -> int:
        if at.finished == sizes.trained:
            return root
        # A step in the backward pass comes to the embeddings only after all micro-batches' heads.
        early = root if is_tied else sizes.head
        is_last = at.finished >= sizes.trained - (root - sizes.head)
        if not accumulates:
            finished_tables = max(0, at.finished - (sizes.trained - root + sizes.head))
            return min(root, early * (at.finished > 0) + finished_tables)
        return early if in_backward and not is_last else root

    def during(at: Progress) -> Held:
        place = sizes.place(at.finished)
        if not place.weights:
            return Held(width * of_root(at), 0)
        # A compiled backward pass hands over all of a block's gradients at its end.
        of_block = block if accumulates or config.compile else place.finished
        arrives, leaves = bool(place.next_weights), bool(place.previous_gradients)
        buffers = at_work + arriving * arrives + leaving * leaves
        if passes == 2:  # The root's gradients go between the passes, and only then comes state.
            only_first = width * of_root(at) + (job.accumulation - 1) * input_bytes
            buffers -= min(only_first, of_state * (1 + arrives) + leaving * leaves)
        return Held(width * (of_root(at) + of_block), buffers)

    # The trace has one micro-batch. The others keep their inputs, and a gradient for each pass.
    inputs = 0 if config.offload_activations else spec.num_blocks
    others = (job.accumulation - 1) * (inputs + passes) * input_bytes * in_backward
    kept = (inputs + 1) * input_bytes * (passes == 2)

    # In the update, the root's gradients go one by one, and its state visits a tensor at a time.
    tensors = [info.shape.numel() for info in infos if info.block is None and info.is_trained]
    visits = [state_width * size for size in tensors]
    visits += [] if in_backward else [(state_width + width) * block + block_weights * streams] * 3
    left = [sum(tensors[done:]) for done in range(len(visits))]
    updating = max(
        (
            width * left[i] + offloads * sum(visits[max(0, i - 1) : i + 2])
            for i in range(len(visits))
        ),
        default=0,
    )
    gradients = width * (root + block)
    return Footprint(
        weights=spec.count_bytes() - in_blocks * streams,
        gradients=gradients,
        optimizer=0 if offloads else state[0],
        during=during,
        late_buffers=max(updating, width * block) - gradients + state[1] + kept,
        activations=others,
        sums_in_place=job.optimizer.rounds and accumulates,
        host=offloads * (state[0] + width * (sizes.trained - root) * (not in_backward))
        + in_blocks * streams,
    )
