"""Records as the user reads them."""

from mindtrain.console import format_bytes, format_duration
from mindtrain.tracking.metrics_file import Record


def progress_note(record: Record, seconds_left: float) -> str:
    speed, left = record["tokens_per_s"], format_duration(seconds_left)
    return f"loss {record['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"


def training_line(record: Record, total_steps: int, seconds_left: float) -> str:
    line = (
        f"step {record['step']}/{total_steps}  {progress_note(record, seconds_left)}  "
        f"grad norm {record['grad_norm']:.3f}  lr {record['lr']:.2e}"
    )
    if "margin" in record:
        line += f"  accuracy {record['accuracy']:.0%}  margin {record['margin']:.3f}"
    if "kl" in record:
        line += f"  text loss {record['text_loss']:.4f}  KL {record['kl']:.4f}"
    if "mfu" in record:
        line += f"  {record['mfu']:.0%} of the peak rate"
    if "expert_load" in record:
        line += "  experts " + " ".join(f"{share:.0%}" for share in record["expert_load"][:8])
    if record["skipped_steps"]:
        line += f"  {record['skipped_steps']} skipped so far (gradient not finite)"
    return line


def evaluation_line(record: Record) -> str:
    memory = format_bytes(record["peak_memory_bytes"])
    if "peak_reserved_bytes" in record:
        memory += f" allocated, {format_bytes(record['peak_reserved_bytes'])} reserved"
    accuracy = f"accuracy {record['val_accuracy']:.0%}  " if "val_accuracy" in record else ""
    return (
        f"step {record['step']}  held-out loss {record['val_loss']:.4f}  {accuracy}"
        f"perplexity {record['val_perplexity']:,.1f}  {record['val_bpb']:.3f} bits per byte  "
        f"peak memory {memory}"
    )


def memory_line(record: Record, tensor_bytes: int, peak_bytes: int) -> str:
    measured = format_bytes(record["peak_memory_bytes"])
    if "peak_reserved_bytes" in record:
        return (
            f"memory: predicted {format_bytes(tensor_bytes)} of tensors, measured {measured} "
            f"({format_bytes(record['peak_reserved_bytes'])} reserved)"
        )
    return f"memory: predicted {format_bytes(peak_bytes)}, measured {measured} for the process"
