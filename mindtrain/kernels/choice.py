"""The one place where kernels are chosen, by device and dtype."""

import dataclasses
from dataclasses import dataclass
from functools import cache

import torch

from mindtrain.kernels.hardware import Hardware

REFERENCE = "reference"
FP8_TILE = 16  # fp8 products need sizes that are multiples of this.
# Flash attention's backward pass takes heads of 192 on every card. Packing adds 16 features.
_WIDEST_FLASH_HEAD, _WIDEST_CUDNN_HEAD = 176, 128
_LARGE_CARD = 39 * 2**30


@dataclass(frozen=True)
class Workload:
    """What a model, and the way that it is run, ask of the kernels."""

    dtype: torch.dtype
    head_width: int | None = None  # None means a user's model, which has none of our blocks.
    expert_sizes: tuple[int, ...] = ()  # The sizes of the experts' matrices, if there are any.
    has_rope: bool = True
    has_rms_norm: bool = True
    has_swiglu: bool = True
    has_window: bool = False
    is_packed: bool = False
    has_8bit_state: bool = False
    has_muon: bool = False
    storage: str = "fp32"  # of the weights: fp32, bf16, or mostly nf4 or int8
    rounds_weights: bool = False  # The trained ones are in bf16.
    updates_on_host: bool = False
    fp8: bool = False
    tf32: bool = False
    compiled: bool = False
    cuda_graphs: bool = False
    deterministic: bool = False
    decodes: bool = False


@dataclass(frozen=True)
class Kernels:
    """The kernel for each operation, by name. It is None where the workload lacks that one."""

    attention: str | None = REFERENCE
    packed_attention: str | None = REFERENCE
    paged_attention: str | None = REFERENCE
    grouped_mm: str | None = REFERENCE
    router: str | None = REFERENCE
    linear: str | None = REFERENCE
    loss_head: str = REFERENCE
    cross_entropy: str = REFERENCE  # of a chunk of the loss head's logits
    norm: str | None = REFERENCE
    rope: str | None = REFERENCE
    swiglu: str | None = REFERENCE
    adamw8bit: str | None = REFERENCE
    muon: str | None = REFERENCE
    rounding: str | None = REFERENCE  # to bf16, in an update and in a sum of gradients
    stored: str | None = REFERENCE  # products with a matrix that is stored narrower
    stream_dtype: torch.dtype | None = None  # It is set where the embedding's own will not do.
    sums_lookups: bool = False  # The device's own kernel would sum a bf16 row's gradients in bf16.
    head_multiple: int = 1  # The loss head pads the vocabulary to a multiple of this.
    tile: int = 2**20  # So many elements of a stored matrix are expanded at a time.
    piece: int = 2**20  # An update or a rounding takes so many elements at a time.
    muon_batch: int = 2**17  # Matrices of one shape go together, up to so many elements.
    chunk_logits: int = 2**21  # The loss head holds this many logits at a time.
    scoring_chunk_logits: int = 2**21  # It holds this many when it takes no gradients.

    def names(self) -> dict[str, str]:
        return {op: name for op, name in dataclasses.asdict(self).items() if isinstance(name, str)}


REFERENCES = Kernels()


@cache
def choose_kernels(hardware: Hardware, work: Workload) -> Kernels:
    def best(operation: str, **is_usable: bool) -> str:
        """Returns the first of these kernels that is usable and has not failed."""
        usable = (name for name, can_run in is_usable.items() if can_run)
        return next((n for n in usable if (operation, n) not in hardware.failed), REFERENCE)

    cpu, cuda = hardware.device_type == "cpu", hardware.is_cuda
    is_gpu = hardware.device_type in ("cuda", "mps")
    ampere, hopper = hardware.is_at_least(8), cuda and hardware.capability[0] == 9
    half = work.dtype != torch.float32
    triton = ampere and hardware.has_triton
    has_blocks, head_width = work.head_width is not None, work.head_width or 0
    flash = ampere and half and hardware.has_flash_attention
    flash = flash and head_width <= _WIDEST_FLASH_HEAD
    cudnn = flash and hopper and hardware.has_cudnn_attention
    cudnn = cudnn and head_width <= _WIDEST_CUDNN_HEAD
    # torch's grouped product needs aligned rows. On most cards it is a loop that waits for the
    # device, and on Blackwell it has been reported to give an empty group a gradient.
    aligned = all(size * work.dtype.itemsize % 16 == 0 for size in work.expert_sizes)
    grouped_in_torch = aligned and (cpu or (hopper and work.dtype == torch.bfloat16))

    attention = best(
        "attention",
        cudnn=cudnn and not (work.deterministic or work.is_packed),
        flash=flash,
        efficient=cuda,
        blocked=cpu,
        sdpa=not (cpu or cuda),
    )
    # A CUDA graph cannot replay a list of documents whose length changes.
    packed_attention = best("packed_attention", varlen=flash and not work.cuda_graphs)
    paged_attention = best("paged_attention", triton=triton, bags=cpu)
    grouped_mm = best("grouped_mm", torch=grouped_in_torch, triton=triton)
    # The compiler fuses these references with their neighbours.
    rope, swiglu = (best(op, triton=triton and not work.compiled) for op in ("rope", "swiglu"))
    native_fp8 = work.fp8 and hardware.has_fp8
    linear = best("linear", fp8=native_fp8, fp8_emulated=work.fp8 and not native_fp8)
    norm = best("norm", lean=cpu, fused=is_gpu)
    is_narrow, on_device = work.storage != "fp32", not work.updates_on_host
    is_quantized = work.storage not in ("fp32", "bf16")
    expands = is_quantized or (is_narrow and work.dtype != torch.bfloat16)
    stored = best("stored", triton=triton and is_quantized, tiled=True)
    # Without the first, a gradient in fp32 and a chunk's in bf16 would be held beside it.
    head = best("loss_head", chunked_fp32_out=ampere and half, tiled=is_narrow, chunked=True)
    # A quantized head has no gradient, which is what makes large chunks worth their memory.
    chunk_logits = _chunk_logits(hardware) // (2 if cuda and is_quantized else 1)
    return Kernels(
        attention=attention if has_blocks else None,
        packed_attention=packed_attention if has_blocks and work.is_packed else None,
        paged_attention=paged_attention if work.decodes else None,
        grouped_mm=grouped_mm if work.expert_sizes else None,
        router=best("router", without_tf32=work.tf32) if work.expert_sizes else None,
        linear=linear if has_blocks else None,
        loss_head=head,
        cross_entropy=best("cross_entropy", triton=triton),
        norm=norm if has_blocks and work.has_rms_norm else None,
        rope=rope if has_blocks and work.has_rope else None,
        swiglu=swiglu if has_blocks and work.has_swiglu else None,
        adamw8bit=best("adamw8bit", triton=triton) if work.has_8bit_state and on_device else None,
        muon=best("muon", batched=True) if work.has_muon else None,
        rounding=best("rounding", triton=triton and on_device) if work.rounds_weights else None,
        stored=stored if expands else None,
        stream_dtype=work.dtype if is_narrow else None,
        sums_lookups=cpu and is_narrow,
        # With GPT-2's 50,257 tokens, its products would be several times slower. Weights that are
        # stored narrow are left alone, since padding is a copy.
        head_multiple=64 if cuda and half and not is_narrow else 1,
        tile=2**25 if cuda else 2**20,
        piece=2**17 if cpu else 2**22 if triton and on_device else 2**20,
        muon_batch=2**24 if is_gpu and on_device else 2**17,
        chunk_logits=chunk_logits,
        # Scoring is never compiled, and must take no more memory than a step that is.
        scoring_chunk_logits=chunk_logits // (4 if cuda else 1),
    )


def _chunk_logits(hardware: Hardware) -> int:
    """A CPU wants chunks that stay in its cache.

    A GPU wants large ones, because each reads and writes the whole of the head's gradient.
    """
    if hardware.is_cuda:
        return 2**28 if hardware.memory >= _LARGE_CARD else 2**26
    return 2**21 if hardware.device_type == "cpu" else 2**24
