"""The elementary functions as Triton device functions, for float32 and float64, with the bits of C and plain torch."""

import linecache
import struct
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from samebits.ops._core.elementary import functions
from samebits.ops._core.elementary.terms import Step, Term, steps_of
from samebits.ops._core.kernels.arithmetic import divide

_FORMS = {
    "/": "divide({}, {})",
    "where": "tl.where({}, {}, {})",
    "fma": "tl.fma({}, {}, {})",
    "bits": "{}.to(tl.int{width}, bitcast=True)",
    "as_real": "{}.to(tl.float{width}, bitcast=True)",
    "to_real": "{}.to(tl.float{width})",
}


def in_triton(function: Callable[..., Term]) -> Any:
    name = function.__name__
    inputs = ", ".join(f"t{at}" for at in range(function.__code__.co_argcount))
    lines = [f"def {name}({inputs}):"]
    for head, width in (("if t0.dtype == tl.float64:", 64), ("else:", 32)):
        steps = steps_of(function, width == 64)
        lines.append(f"    {head}")
        lines += [f"        t{at} = {_expression(x, width)}" for at, x in enumerate(steps) if x.op != "input"]
        lines.append(f"        result = t{len(steps) - 1}")
    text, file = "\n".join([*lines, "    return result\n"]), f"<{__name__}.{name}>"
    # Triton compiles a function from its source, which it asks `inspect` for.
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    names: dict[str, Any] = {"__name__": __name__, "tl": tl, "divide": divide}
    exec(compile(text, file, "exec"), names)
    return triton.jit(names[name])


def _expression(step: Step, width: int) -> str:
    if step.op != "constant":
        return _FORMS.get(step.op, f"{{}} {step.op} {{}}").format(*(f"t{at}" for at in step.operands), width=width)
    if step.kind == "integer":
        return f"tl.full(t0.shape, {step.value}, tl.int{width})"
    # By its bits, since Triton drops the sign of a literal -0.
    bits = int.from_bytes(struct.pack("<d" if width == 64 else "<f", step.value), "little", signed=True)
    return f"tl.full(t0.shape, {bits}, tl.int{width}).to(tl.float{width}, bitcast=True)"


exp = in_triton(functions.exp)
expm1 = in_triton(functions.expm1)
log = in_triton(functions.log)
log1p = in_triton(functions.log1p)
tanh = in_triton(functions.tanh)
sigmoid = in_triton(functions.sigmoid)
