"""Tools for a model to call: --tools examples/reinforcement/tools.py

The model sees each public function's name, docstring and typed arguments. It chooses the values,
so treat them as a stranger's: never pass one to `eval`, a shell or a path.
"""

import operator
from typing import Literal

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Does arithmetic on two numbers."""
    return f"{_OPERATIONS[operation](a, b):.12g}"
