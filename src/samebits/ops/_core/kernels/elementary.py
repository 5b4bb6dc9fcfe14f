"""Formulas as Triton device functions, for float32 and float64, with the bits of C and plain torch."""

import linecache
import struct
import zlib
from typing import Any

import triton
import triton.language as tl

from samebits.ops._core.elementary import functions
from samebits.ops._core.elementary.terms import Formula, Step, trace
from samebits.ops._core.kernels.arithmetic import divide

_FORMS = {
    "/": "divide({}, {})",
    "where": "tl.where({}, {}, {})",
    "fma": "tl.fma({}, {}, {})",
    "bits": "{}.to(tl.int{width}, bitcast=True)",
    "as_real": "{}.to(tl.float{width}, bitcast=True)",
    "to_real": "{}.to(tl.float{width})",
}


def in_triton(formula: Formula, wide: bool | None = None) -> Any:
    """A device function, for one width or for its first argument's. Its constants take that argument's shape."""
    inputs = ", ".join(f"t{at}" for at in range(formula.__code__.co_argcount))
    lines = [f"def {formula.__name__}({inputs}):"]
    heads = {True: "if t0.dtype == tl.float64:", False: "else:"} if wide is None else {wide: "if True:"}
    for width, head in heads.items():
        results = ", ".join(f"t{at}" for at in trace(formula, width).results)
        lines += [f"    {head}", *(f"        {line}" for line in (*statements(formula, width), f"result = {results}"))]
    return triton.jit(defined(formula.__name__, [*lines, "    return result"]))


def statements(formula: Formula, wide: bool) -> list[str]:
    """They give each step's value the name t0, t1 and so on. The inputs must have theirs."""
    steps = enumerate(trace(formula, wide).steps)
    return [f"t{at} = {_expression(x, 64 if wide else 32)}" for at, x in steps if x.op != "input"]


def defined(name: str, lines: list[str], **names: Any) -> Any:
    """The Python function that these lines define, which may use `names`."""
    text = "\n".join([*lines, ""])
    file = f"<{__name__}.{name}.{zlib.crc32(text.encode()):x}>"
    # Triton compiles a function from its source, which it asks `inspect` for.
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    names = {"__name__": __name__, "tl": tl, "divide": divide} | names
    exec(compile(text, file, "exec"), names)
    return names[name]


def _expression(step: Step, width: int) -> str:
    if step.op == "sqrt":
        # Only float32's `tl.sqrt` is approximate.
        return f"tl.sqrt{'_rn' * (width == 32)}(t{step.operands[0]})"
    if step.op == "~":
        return f"t{step.operands[0]} {'== 0' if step.kind == 'truth' else '^ -1'}"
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
