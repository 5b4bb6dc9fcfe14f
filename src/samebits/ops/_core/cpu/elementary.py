"""Writes formulas in C, as `vector_exp(vector x)` and so on."""

import math
from functools import cache

from samebits.ops._core.elementary.functions import FUNCTIONS
from samebits.ops._core.elementary.terms import Formula, Step, trace

_TYPES = {"real": "vector", "integer": "integers", "truth": "integers"}
_FORMS = {
    "where": "where({}, {}, {})",
    "fma": "multiply_add({}, {}, {})",
    "sqrt": "vector_sqrt({})",
    "~": "~{}",
    "bits": "(integers){}",
    "as_real": "(vector){}",
    "to_real": "CONVERT({}, vector)",
}


@cache
def header(wide: bool) -> str:
    return "".join(in_c(function, wide) for function in FUNCTIONS.values())


def in_c(formula: Formula, wide: bool, name: str = "") -> str:
    """`vector vector_f(vector...)`. With several results, `void vector_f(vector..., vector *...)`."""
    steps, inputs, results = trace(formula, wide)
    parameters = [f"vector t{at}" for at in range(inputs)]
    body = [f"{_TYPES[step.kind]} t{at} = {_expression(step)};" for at, step in enumerate(steps) if step.op != "input"]
    if len(results) == 1:
        kind, last = "vector", f"return t{results[0]};"
    else:
        parameters += [f"vector *r{at}" for at in range(len(results))]
        kind, last = "void", " ".join(f"*r{at} = t{place};" for at, place in enumerate(results))
    head = f"INLINE {kind} vector_{name or formula.__name__}({', '.join(parameters)}) {{"
    return "\n    ".join([head, *body, f"{last}\n}}\n"])


def _expression(step: Step) -> str:
    if step.op == "where" and step.kind == "integer":
        return "(integers)where(t{}, (vector)t{}, (vector)t{})".format(*step.operands)
    if step.op != "constant":
        return _FORMS.get(step.op, f"{{}} {step.op} {{}}").format(*(f"t{at}" for at in step.operands))
    if step.kind == "integer":
        return f"(integers){{0}} + (integer){step.value}"
    if math.isfinite(step.value):
        return f"splat({step.value.hex()})"
    return f"splat({str(step.value).upper().replace('INF', 'INFINITY')})"
