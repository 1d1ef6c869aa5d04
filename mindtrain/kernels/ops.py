"""The operators that cost real compute, by name, on every device."""

from typing import Any

from mindtrain.kernels.quantized import Quantized

# The value is the position of the product's first factor among its arguments.
MATRIX_PRODUCTS = {
    "mm": 0,
    "bmm": 0,
    "grouped_mm": 0,
    "addmm": 1,
    "addmm_": 1,
    "_scaled_mm": 0,
    "fp32_matmul": 0,
    "stored_mm": 0,
}
ATTENTION = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_varlen_attn",
)
ATTENTION_BACKWARD = ("attention_gradients", *(f"{name}_backward" for name in ATTENTION))


def product_width(name: str, arguments: Any) -> int:
    """The columns of the result of one of the matrix products."""
    second = arguments[MATRIX_PRODUCTS[name] + 1]
    if name != "stored_mm":
        return second.shape[-1]
    weight = second if arguments[2] is None else Quantized(second, arguments[2])
    return weight.shape[1 if arguments[3] else 0]


def op_name(op: Any) -> str:
    return op.__name__.partition(".")[0]
