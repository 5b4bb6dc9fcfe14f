"""Writes the elementary functions in C, as `vector_exp(vector x)` and so on."""

import math
from collections.abc import Callable
from functools import cache

from samebits.ops._core.elementary.functions import FUNCTIONS
from samebits.ops._core.elementary.terms import Step, Term, steps_of

_TYPES = {"real": "vector", "integer": "integers", "truth": "integers"}
_FORMS = {
    "where": "where({}, {}, {})",
    "fma": "multiply_add({}, {}, {})",
    "bits": "(integers){}",
    "as_real": "(vector){}",
    "to_real": "CONVERT({}, vector)",
}


@cache
def header(wide: bool) -> str:
    return "".join(in_c(function, wide) for function in FUNCTIONS.values())


def in_c(function: Callable[..., Term], wide: bool) -> str:
    steps = steps_of(function, wide)
    inputs = [f"vector t{at}" for at, step in enumerate(steps) if step.op == "input"]
    body = [f"{_TYPES[step.kind]} t{at} = {_expression(step)};" for at, step in enumerate(steps) if step.op != "input"]
    head = f"INLINE vector vector_{function.__name__}({', '.join(inputs)}) {{"
    return "\n    ".join([head, *body, f"return t{len(steps) - 1};\n}}\n"])


def _expression(step: Step) -> str:
    if step.op != "constant":
        return _FORMS.get(step.op, f"{{}} {step.op} {{}}").format(*(f"t{at}" for at in step.operands))
    if step.kind == "integer":
        return f"(integers){{0}} + (integer){step.value}"
    if math.isfinite(step.value):
        return f"splat({step.value.hex()})"
    return f"splat({str(step.value).upper().replace('INF', 'INFINITY')})"
