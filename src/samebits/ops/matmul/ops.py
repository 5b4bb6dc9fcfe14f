"""The overrides of ATen's dense products. All end in one function, so a row has the same bits through each."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, HALVES
from samebits.ops._core.refusing import in_forward, refuse
from samebits.ops._core.registry import Served, implements
from samebits.ops._core.results import resized, writable
from samebits.ops.matmul.reference import chains, slices
from samebits.ops.matmul.reference import product as reference
from samebits.ops.pointwise.outputs import delivered
from samebits.runtime import level
from samebits.runtime.dispatch import shares_storage
from samebits.runtime.plans.sizes import needs_python

_CUDA: dict[str, Any] = {"across": "batches", "only_if": in_forward}
_BOTH: dict[str, Any] = {**_CUDA, "devices": ("CUDA", "CPU")}


def multiply(
    op: str, a: Tensor, b: Tensor, addend: Tensor | None = None,
    beta: complex = 1, alpha: complex = 1, out_dtype: torch.dtype | None = None, rank: int = 2,
    out: Tensor | None = None,
) -> Served:  # fmt: skip
    """`beta * addend + alpha * (a @ b)`, of factors with `rank` dimensions. `op` is the name for a refusal."""
    dtype = out_dtype or a.dtype
    if not (a.dim() == b.dim() == rank and a.size(-1) == b.size(-2) and (rank == 2 or a.size(0) == b.size(0))):
        return None
    if (a.dtype, a.device) != (b.dtype, b.device) or not (dtype == a.dtype or _widens(a.dtype, dtype)):
        return None
    shape = (*a.shape[:-1], b.size(-1))
    if addend is not None and not (
        addend.device == a.device and addend.dtype in (a.dtype, dtype) and _covers(shape, addend)
    ):
        return None
    if not (a.is_floating_point() or a.is_complex()):
        return None
    if out is not None and (out.dtype, out.device) != (dtype, a.device):
        return None
    if a.numel() == 0 or b.numel() == 0:
        if level.current is not level.Level.HARDWARE:
            return None
        result = a.new_zeros(shape, dtype=dtype)
        result = result if addend is None or beta == 0 else result.copy_(addend * beta)
        return result if out is None else resized(out, shape).copy_(result), "chains"
    if a.dtype in (torch.complex64, torch.complex128):
        result = _complex_product(a, b, addend, beta, alpha)
        return result if out is None else resized(out, shape).copy_(result), "chains"
    if a.dtype not in FLOATS:
        refuse(op, f"in {str(a.dtype).removeprefix('torch.')}")
        return None
    if any(isinstance(x, complex) and x.imag for x in (beta, alpha)):
        return None
    if addend is None or beta == 0:
        addend, beta = None, 1
    result = out if out is not None and _takes_directly(out, shape, a, b, addend) else a.new_empty(shape, dtype=dtype)
    mechanism = product_into(result, a, b, addend, complex(beta).real, complex(alpha).real)
    return result if out is None or out is result else resized(out, shape).copy_(result), mechanism


def product_into(
    out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None = None, beta: float = 1.0, alpha: float = 1.0
) -> str:
    """The level's product of real factors that fit and aren't empty, into a dense `out`. Returns the mechanism."""
    product = chains.product if level.current is level.Level.HARDWARE else reference.product
    # Slices are accurate enough for a bfloat16 result only, and a batch would cut small matrices at a loss.
    if sliced := product is chains.product and a.dim() == 2 and out.dtype == torch.bfloat16:
        product = slices.product
    backend.pick(product, a)(out, a, b, addend, beta, alpha)
    return "slices" if sliced else "chains"


def _complex_product(a: Tensor, b: Tensor, addend: Tensor | None, beta: complex, alpha: complex) -> Tensor:
    """Four real products, so that padding moves no term against another."""
    needs_python("a complex product")

    def product(x: Tensor, y: Tensor) -> Tensor:
        result = x.new_empty((*x.shape[:-1], y.size(-1)))
        product_into(result, x, y)
        return result

    a, b = a.resolve_conj(), b.resolve_conj()
    (p, q), (r, s) = ((x.real.contiguous(), x.imag.contiguous()) for x in (a, b))
    result = torch.complex(product(p, r) - product(q, s), product(p, s) + product(q, r))
    result = result if alpha == 1 else result * alpha
    return result if addend is None or beta == 0 else result.add_(addend if beta == 1 else addend * beta)


def _takes_directly(out: Tensor, shape: tuple[int, ...], *read: Tensor | None) -> bool:
    return (
        out.shape == shape and out.is_contiguous() and not any(x is not None and shares_storage(out, x) for x in read)
    )


def _widens(dtype: torch.dtype, out_dtype: torch.dtype) -> bool:
    return dtype in HALVES and out_dtype == torch.float32


def _covers(shape: tuple[int, ...], x: Tensor) -> bool:
    sides = zip(reversed(shape), reversed(x.shape), strict=False)
    return x.dim() <= len(shape) and all(size == whole or size == 1 for whole, size in sides)


def _viewed(served: Served, *shape: int) -> Served:
    return served and (served[0].view(shape), served[1])


@implements("mm", **_BOTH)
@implements("mm.dtype", **_CUDA)
def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Served:
    return multiply("mm", a, b, out_dtype=out_dtype, out=out)


@implements("bmm", **_BOTH)
@implements("bmm.dtype", **_CUDA)
def bmm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Served:
    return multiply("bmm", a, b, out_dtype=out_dtype, rank=3, out=out)


@implements("addmm", name="mm", **_BOTH)
@implements("addmm.dtype", name="mm", **_CUDA)
def addmm(
    addend: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None,
    *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None,
) -> Served:  # fmt: skip
    return multiply("addmm", a, b, addend, beta, alpha, out_dtype, out=out)


@implements("baddbmm", name="bmm", **_BOTH)
@implements("baddbmm.dtype", name="bmm", **_CUDA)
def baddbmm(
    addend: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, beta: complex = 1, alpha: complex = 1
) -> Served:
    return multiply("baddbmm", a, b, addend, beta, alpha, out_dtype, 3)


@implements("addbmm", name="mm", **_BOTH)
def addbmm(addend: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Served:
    if not (a.dim() == b.dim() == 3 and (a.size(0), a.size(2)) == b.shape[:2]):
        return None
    return multiply("addbmm", a.transpose(0, 1).flatten(1), b.flatten(0, 1), addend, beta, alpha)


@implements("mv", name="mm", **_BOTH)
def mv(matrix: Tensor, vector: Tensor) -> Served:
    return _viewed(multiply("mv", matrix, vector.unsqueeze(-1)), -1)


@implements("addmv", name="mm", **_BOTH)
def addmv(addend: Tensor, matrix: Tensor, vector: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Served:
    return _viewed(multiply("addmv", matrix, vector.unsqueeze(-1), addend.unsqueeze(-1), beta, alpha), -1)


@implements("addr", name="mm", devices=("CPU",), planned=False, **_CUDA)
def addr(addend: Tensor, column: Tensor, row: Tensor, *, out: Tensor | None = None, **scales: Any) -> Served:
    """An elementwise op in PyTorch, so it promotes its operands."""
    dtype = torch.promote_types(addend.dtype, torch.promote_types(column.dtype, row.dtype))
    if out is addend and addend.shape != (column.numel(), row.numel()):
        # PyTorch compares the two by address, which it can't behind an override.
        raise RuntimeError(f"size mismatch, input: {[*addend.shape]}, v1: {[*column.shape]}, v2: {[*row.shape]}")
    served = multiply("addr", column.to(dtype).unsqueeze(-1), row.to(dtype).unsqueeze(0), addend.to(dtype), **scales)
    return served and delivered(served[0], "chains", out)


@implements("dot", name="mm", **_BOTH)
def dot(a: Tensor, b: Tensor) -> Served:
    return _viewed(multiply("dot", a.unsqueeze(0), b.unsqueeze(-1)))


@implements("vdot", name="mm", **_BOTH)
def vdot(a: Tensor, b: Tensor) -> Served:
    return dot(a.conj() if a.is_complex() else a, b)


@implements("addmm_", name="mm", all_forms=False, given={"functional": addmm}, **_BOTH)
@implements("addbmm_", name="mm", all_forms=False, given={"functional": addbmm}, **_BOTH)
@implements("addmv_", name="mm", all_forms=False, given={"functional": addmv}, **_BOTH)
@implements("baddbmm_", name="bmm", all_forms=False, given={"functional": baddbmm}, **_BOTH)
def in_place(addend: Tensor, a: Tensor, b: Tensor, *, functional: Any, **scales: complex) -> Served:
    """Unlike an `out=`, the addend is never resized."""
    served = functional(addend, a, b, **scales) if writable(addend) else None
    return (addend.copy_(served[0]), served[1]) if served and served[0].shape == addend.shape else None


@implements("_addmm_activation", name="mm", **_BOTH)
def addmm_activation(addend: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **scales: Any) -> Served:
    if (served := addmm(addend, a, b, **scales)) is None:
        return None
    if use_gelu:
        # As in PyTorch, which follows cuBLAS on a GPU. Across hardware, as on a CPU.
        as_cublas = a.is_cuda and level.current is level.Level.BATCHES
        return functional.gelu(served[0], approximate="tanh" if as_cublas else "none"), served[1]
    return served[0].relu_(), served[1]
