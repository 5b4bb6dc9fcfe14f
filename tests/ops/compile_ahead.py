"""Compiles the samples' launches for some GPUs, and prints what their code holds as JSON, by target.

    python -m tests.ops.compile_ahead TARGET=EXTENT ...

EXTENT is `launches` for all of them, `typical` for all of the typical samples', `kernels` for one of each kernel, or
`particular` for one of each that the compiler treats differently on each NVIDIA GPU: those with products or atomics.
Whatever a sample across hardware launches is held to `defined_instructions`, and `typical` has one of each such kernel.

Runs in a process of its own, because the interpreter cannot be switched off again.
"""

import ast
import inspect
import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator

from samebits import ops
from samebits.ops._core.kernels.columns import column_sum
from samebits.ops._core.kernels.compiling import options_for, source_of
from samebits.ops._core.kernels.launch import DotKernel, Kernel
from samebits.ops._core.samples import typical
from samebits.ops.attention.kernels import portable_backward, portable_forward
from samebits.ops.digest.kernels import digest, sketch
from samebits.ops.matmul.kernels import chains, product, slices, tiled, tiles
from samebits.ops.moe.kernels import grouped
from samebits.ops.random.kernels import keyed
from samebits.ops.sequence.kernels import recurrent
from samebits.runtime import level
from samebits.runtime.plans import launcher
from tests.harness import kernels_on_cpu, overridden
from tests.ops.defined_instructions import undefined
from tests.samples import SMALL, run

INEXACT = ("fused multiply-add", "flush to zero", "approximate division")
# Kernels whose bits we promise on one device only.
ON_ONE_DEVICE = {"_shares", "_causal_forward", "_causal_backward", "_loss_rows", "_loss_gradient"}
ON_ONE_DEVICE |= {"_attend", "attend_listed"}
# Kernels of the lower levels whose references fuse a * b + c too.
FUSING = {"product_tiles", "_softmax"}
FUSING |= {"_implicit_product", "_direct", "_advance", "_chains"}
FUSING |= {"_filter_products", "_filter_lanes"}
# Their products use no tensor cores, so the oldest GPU stands for the others.
ALIKE = {portable_forward.attend_in_chains, portable_backward.query_gradients, portable_backward.key_gradients}
BEFORE_AMPERE = {tiled.product_tiles, chains.chained_tiles, slices.sliced_tiles, *ALIKE}
# Across hardware these check what their kernels wrote, and here none runs. They have no kernels of their own.
READ_RESULTS = {"factorization", "solve", "sparse_mm"}
# With the KiB of shared memory that a block may have. sm_80's code also runs on sm_86 and sm_89, which have less.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 64),
    "sm_80": (GPUTarget("cuda", 80, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "sm_120": (GPUTarget("cuda", 120, 32), 99),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}


def compile_launch(jit, args, tensors, variables, warps, target):
    source = source_of(jit, args, tensors, variables)
    gpu, _ = TARGETS[target]
    return triton.compile(source, target=gpu, options=options_for(warps, gpu.backend == "hip"))


def hazards(compiled, target):
    # AMD's exact division is made of fused and approximate instructions, so only its atomics tell us anything.
    ttir, ptx, amd = (compiled.asm.get(stage, "") for stage in ("ttir", "ptx", "amdgcn"))
    gpu, shared = TARGETS[target]
    found = {
        "float atomic": re.search(r"atomic_rmw[^\n]*(fadd|f16|f32|f64)", ttir)
        or re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx)
        or re.search(r"(atomic|\bds)_(pk_)?(add|min|max)\w*_b?f(16|32|64)", amd),
        "compare-and-swap": "atomic_cas" in ttir or re.search(r"\batom\.\S*cas", ptx),
        "fused multiply-add": re.search(r"\bfma\.", ptx),
        "flush to zero": ".ftz" in ptx,
        "approximate division": re.search(r"div\.(full|approx)", ptx),
        "tcgen05": "tcgen05" in ptx,
        "too many threads": compiled.metadata.num_warps * gpu.warp_size > 1024,
        "too much shared memory": compiled.metadata.shared > shared * 1024,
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
@mock.patch("torch.embedding_bag", mock.patch.object(level, "all_on_cpu", False)(torch.embedding_bag))
def launches(samples, key_widths):
    """Each launch, and whether it is across hardware."""
    launcher.reset(enabled=False)  # A plan would go past the mock.
    seen = []

    def note(*launch):
        seen.append((launch, level.current is level.Level.HARDWARE))

    with mock.patch.object(Kernel, "__call__", note), kernels_on_cpu(), overridden():
        # Only half types reach the tensor cores, and only wide keys fill shared memory.
        for width in key_widths:
            x = torch.zeros(1, 64, 1, width, dtype=torch.bfloat16, requires_grad=True)
            ops.gated_delta_rule(x, x, x, x[..., 0].float(), x[..., 0].float())[0].sum().backward()
        for sample in (x for x in samples if x.across != "hardware" or x.op not in READ_RESULTS):
            # Nothing runs, so keys must not be left as whatever memory held.
            zeros = mock.patch("torch.Tensor.new_empty", lambda self, *size, **kind: self.new_zeros(*size, **kind))
            with zeros, overridden(across=sample.across):
                run(sample)
        digest.adder(torch.zeros(1, dtype=torch.int64), digest.key_table(torch.device("cpu")))(16, 1, 0)
        sketch.sketch_into(torch.zeros(1, sketch.WIDTH, dtype=torch.float64), 0, torch.zeros(8).bfloat16(), 1)
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            column_sum(torch.zeros(8, dtype=dtype), torch.zeros(3, 8, dtype=dtype), 3)
        keyed.draw(torch.ones(2, 700), *[torch.arange(2)] * 2, 0, 0)
        rows = torch.zeros(8, 8, dtype=torch.bfloat16)
        grouped.native_product(rows, rows[None], torch.tensor([8]))
    return seen


def is_particular(kernel):
    return isinstance(kernel, DotKernel) or "tl.atomic_" in inspect.getsource(inspect.getmodule(kernel.jit.fn))


def is_wanted(kernel, target, extent):
    if kernel is tiled.copied_tiles and target != "sm_90":
        return False
    if kernel in (chains.chained_tiles, slices.sliced_tiles) and target != "sm_90" and extent != "launches":
        return False  # left to `make compile`
    if target == "sm_75" and isinstance(kernel, DotKernel) and kernel not in BEFORE_AMPERE:
        return False  # never launched there
    return extent != "particular" or (is_particular(kernel) and kernel not in ALIKE)


def chosen_launches(target, extent):
    # Where the tensor cores or the shared memory call for care.
    widths = [] if target not in ("sm_100", "gfx942") else [128, 256] if extent == "launches" else [128]
    rocm = TARGETS[target][0].backend == "hip"
    with (
        mock.patch.object(recurrent, "ROCM", rocm),
        mock.patch.object(product, "ROCM", rocm),
        mock.patch.object(product, "before_ampere", lambda device: target == "sm_75"),
        mock.patch.object(slices, "before_ampere", lambda device: target == "sm_75"),
        mock.patch.object(chains, "ROCM", rocm),
        mock.patch.object(tiles, "gpu_of", lambda device: tiles.Gpu(2, target == "sm_90")),
    ):
        seen = launches([sample for sample in SMALL if sample.use is typical or extent == "launches"], widths)
        if extent == "typical":
            rest = launches([x for x in SMALL if x.use is not typical and x.across == "hardware"], [])
            known = {launch[0] for launch, portable in seen if portable}
            seen += {each[0][0]: each for each in reversed(rest) if each[1] and each[0][0] not in known}.values()
    chosen = {}
    for launch, portable in seen:
        kernel, _, warps, *args = launch
        kinds = [getattr(getattr(x, "base", x), "dtype", x is None) for x in args[: kernel.variables]]
        variant = repr((warps, kinds, args[kernel.variables :])) if extent in ("launches", "typical") else None
        if is_wanted(kernel, target, extent):
            first, was_portable = chosen.get((kernel, variant), (launch, portable))
            chosen[kernel, variant] = first, was_portable or (portable and variant is not None)
    return list(chosen.values())


@triton.jit
def _control(out, src):
    newer = triton.language.load(src)
    older = newer
    for _ in range(3):
        older = newer
        newer += 1
    triton.language.atomic_add(out, older)


@triton.jit
def _undefined_control(out, src):
    at = triton.language.arange(0, 16)[:, None] * 16 + triton.language.arange(0, 16)[None, :]
    x = triton.language.load(src + at)
    triton.language.store(out + at, triton.language.exp2(triton.language.dot(x, x)) / x)


def examine(target, extent, uncarried):
    uncarried.clear()
    chosen = chosen_launches(target, extent)
    report = {kernel.jit.fn.__name__: [] for (kernel, *_), _ in chosen}
    for (kernel, _, warps, *args), portable in chosen:
        with kernel.compiling():
            compiled = compile_launch(kernel.jit, args, kernel.tensors, kernel.variables, warps, target)
        # CUDA's logarithm is made of inexact instructions, and we promise its bits on one device only.
        logs = compiled.name in ON_ONE_DEVICE or any(isinstance(arg, str) and arg == "log_sum" for arg in args)
        allowed = INEXACT if logs else INEXACT[:1] if portable or compiled.name in FUSING else ()
        if portable and "ptx" in compiled.asm:
            report[compiled.name].extend(undefined(compiled))
        # So are the recurrences' exponentials and matrix products.
        if kernel.jit.module.startswith("samebits.ops.sequence.kernels.recurrent"):
            allowed = INEXACT
            report[compiled.name].extend(set(re.findall(r"\.tf32", compiled.asm.get("ptx", ""))))
        if "tt.dot" in compiled.asm["ttir"] and not isinstance(kernel, DotKernel):
            report[compiled.name].append("a product outside DotKernel")
        report[compiled.name].extend(found for found in hazards(compiled, target) if found not in allowed)
    floats = torch.zeros(1)
    report["_uncarried"] = sorted(set(uncarried))
    uncarried.clear()
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        report["_control"] = (
            hazards(compile_launch(_control, [floats, floats], 2, 2, 1, target), target) + uncarried[:1]
        )
    if target == "sm_90":
        report["_undefined"] = undefined(compile_launch(_undefined_control, [floats, floats], 2, 2, 1, target))
    return report


if __name__ == "__main__":
    note_uncarried(uncarried := [])
    extents = dict(arg.split("=") for arg in sys.argv[1:])
    print(json.dumps({target: examine(target, extent, uncarried) for target, extent in extents.items()}))
