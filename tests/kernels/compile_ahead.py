"""Compiles the launches of the named cases for one GPU architecture, and prints what their code holds as JSON.

Runs in a process of its own, because the interpreter cannot be switched off again.
"""

import ast
import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.jit import mangle_type

from samebits.kernels import column_sum, digest, grouped
from samebits.kernels.launch import OPTIONS, Kernel
from samebits.runtime import switch
from tests.cases import CASES
from tests.harness import kernels_on_cpu, overridden

INEXACT = ("fused multiply-add", "flush to zero", "approximate division")
# Kernels whose bits we promise on one device only.
ON_ONE_DEVICE = {"_shares", "_causal_forward", "_causal_backward", "_loss_rows", "_loss_gradient"}


def compile_launch(jit, args, tensors, variables, warps, arch):
    signature, constants, aligned = {}, {}, {}
    for at, (name, value) in enumerate(zip(jit.arg_names, args, strict=True)):
        if at >= variables or value is None:
            signature[name], constants[name] = "constexpr", value
        elif at >= tensors:
            signature[name] = "i64"
        else:
            signature[name], aligned[at,] = mangle_type(value), [["tt.divisibility", 16]]
    source = ASTSource(jit, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": warps, **OPTIONS})


def hazards(compiled):
    ttir, ptx = compiled.asm["ttir"], compiled.asm["ptx"]
    found = {
        "float atomic": re.search(r"atomic_rmw[^\n]*(fadd|f16|f32|f64)", ttir)
        or re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx),
        "compare-and-swap": "atomic_cas" in ttir or re.search(r"\batom\.\S*cas", ptx),
        "fused multiply-add": re.search(r"\bfma\.", ptx),
        "flush to zero": ".ftz" in ptx,
        "approximate division": re.search(r"div\.(full|approx)", ptx),
    }
    return [name for name, match in found.items() if match]


def note_uncarried(found):
    """Triton visits a loop's body once to see what changes, and so misses `a = b` where both began as one value."""
    find_carries = CodeGenerator._find_carries

    def checked(self, node, liveins, *args, **options):
        carries = find_carries(self, node, liveins, *args, **options)
        for copy in (each for each in ast.walk(node) if isinstance(each, ast.Assign)):
            targets, values = (getattr(side, "elts", [side]) for side in (copy.targets[0], copy.value))
            for target, value in zip(targets, values, strict=False):
                name = getattr(target, "id", None)
                if name in liveins and name not in carries[0] and getattr(value, "id", None) in carries[0]:
                    found.append(f"{name} is not carried round its loop")
        return carries

    CodeGenerator._find_carries = checked


# PyTorch's CPU forward writes through indices that it gets from index_add, so that one must really run.
@mock.patch("torch.embedding_bag", mock.patch.object(switch, "all_on_cpu", False)(torch.embedding_bag))
def launches(names):
    seen = []
    with mock.patch.object(Kernel, "__call__", lambda *launch: seen.append(launch)), kernels_on_cpu(), overridden():
        for case in CASES:
            if case.name in names:
                # Nothing runs, so keys must not be left as whatever memory held.
                with mock.patch("torch.Tensor.new_empty", lambda self, *size, **kind: self.new_zeros(*size, **kind)):
                    case()
        digest.adder(torch.zeros(1, dtype=torch.int64), digest.key_table(torch.device("cpu")))(16, 1, 0)
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            column_sum(torch.zeros(8, dtype=dtype), torch.zeros(3, 8, dtype=dtype), 3)
        rows = torch.zeros(8, 8, dtype=torch.bfloat16)
        grouped.native_product(rows, rows[None], torch.tensor([8]))
    return seen


@triton.jit
def _control(out, src):
    newer = triton.language.load(src)
    older = newer
    for _ in range(3):
        older = newer
        newer += 1
    triton.language.atomic_add(out, older)


if __name__ == "__main__":
    arch, seen, report = int(sys.argv[1]), launches(sys.argv[2:]), {}
    note_uncarried(uncarried := [])
    for kernel, _, warps, *args in seen:
        with kernel.compiling():
            compiled = compile_launch(kernel.jit, args, kernel.tensors, kernel.variables, warps, arch)
        # CUDA's logarithm is made of inexact instructions, and we promise its bits on one device only.
        logs = compiled.name in ON_ONE_DEVICE or any(isinstance(arg, str) and arg == "log_sum" for arg in args)
        allowed = INEXACT if logs else ()
        if kernel.jit.module.startswith("samebits.kernels.recurrent"):  # as are exponentials and matrix products
            allowed = INEXACT
            report.setdefault(compiled.name, []).extend(set(re.findall(r"\.tf32", compiled.asm["ptx"])))
        report.setdefault(compiled.name, []).extend(found for found in hazards(compiled) if found not in allowed)
    floats = torch.zeros(1)
    report["_uncarried"] = sorted(set(uncarried))
    uncarried.clear()
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        report["_control"] = hazards(compile_launch(_control, [floats, floats], 2, 2, 1, arch)) + uncarried[:1]
    print(json.dumps(report))
