"""Factorizations and Fourier transforms, by calling PyTorch's kernel on one matrix or signal at a time.

LAPACK, cuSOLVER and the FFT libraries choose their algorithm by the batch, strides, alignment and threads. Each call
here has the same of all four.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.refusing import in_forward
from samebits.ops._core.registry import Served, implements

_FACTORIZATIONS = (
    *("_linalg_eigh", "_linalg_eigvals", "_linalg_svd", "cholesky_inverse", "geqrf", "linalg_cholesky_ex"),
    *("linalg_eig", "linalg_inv_ex", "linalg_lu", "linalg_lu_factor_ex", "linalg_matrix_exp"),
    "linalg_qr",
)


ACROSS_BATCHES: dict[str, Any] = {"across": "batches", "devices": ("CUDA", "CPU"), "planned": False}
FORWARD: dict[str, Any] = ACROSS_BATCHES | {"only_if": in_forward}


@contextmanager
def _one_thread(x: Tensor) -> Iterator[None]:
    before = torch.get_num_threads()
    if x.is_cuda or before == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _each_alone(op: Callable[..., Any], operands: Sequence[Tensor], results: Sequence[Tensor], rank: int) -> None:
    """Overwrite the first results. All have the same `rank` leading dimensions, unless they were not asked for."""
    with _one_thread(operands[0]):
        for place in itertools.product(*map(range, operands[0].shape[:rank])):
            alone = op(*(_fresh(x[place]) for x in operands))
            for result, own in zip(results, alone if isinstance(alone, tuple) else (alone,), strict=False):
                if result.numel():
                    result[place].copy_(own)


def factorize(*args: Any, op: str, visible: int | None = None, **options: Any) -> Served:
    """`visible` counts the results that the caller sees. The rest serve the gradient, and suit the input's strides."""
    operands = [x for x in args if isinstance(x, Tensor)]

    def call(*operands: Tensor) -> Any:
        return getattr(torch.ops.aten, op)(*operands, *args[len(operands) :], **options)

    alone = _with_vectors(op, *args[1:]) or call
    if operands[0].dim() == 2 and visible is None and alone is call:
        with _one_thread(operands[0]):
            return native(call, *map(_fresh, operands)), "alone"
    # The whole batch first, for PyTorch's own checks and strides.
    whole = native(call, *operands)
    results = whole[:visible] if isinstance(whole, tuple) else (whole,)
    native(_each_alone, alone, operands, results, operands[0].dim() - 2)
    return whole, "alone"


def _with_vectors(op: str, first: Any = None, vectors: bool = True, *_: object) -> Callable[[Tensor], Any] | None:
    """PyTorch leaves the vectors out where no gradient is needed, and then finds the values in another way."""
    if op in ("_linalg_eigvals", "linalg_eig"):
        return _eig_on_cpu
    if op == "_linalg_eigh" and not vectors:
        return partial(torch.linalg.eigh, UPLO=first)
    return partial(torch.linalg.svd, full_matrices=False) if op == "_linalg_svd" and not vectors else None


def _eig_on_cpu(x: Tensor) -> Any:
    """A GPU's solver has given other bits for equal copies of a matrix."""
    with _one_thread(x := x.cpu()):
        return torch.linalg.eig(x)


for _schema in (*_FACTORIZATIONS, "linalg_householder_product"):
    implements(_schema, name="factorization", given={"op": _schema}, **FORWARD)(factorize)
for _schema, _visible in (("_linalg_det", 1), ("_linalg_slogdet", 2)):
    implements(_schema, name="factorization", given={"op": _schema, "visible": _visible}, **FORWARD)(factorize)


@implements("_fft_c2c", name="fft", given={"op": "_fft_c2c"}, **FORWARD)
@implements("_fft_c2r", name="fft", given={"op": "_fft_c2r"}, **FORWARD)
@implements("_fft_r2c", name="fft", given={"op": "_fft_r2c"}, **FORWARD)
def fft(x: Tensor, dims: list[int], *args: Any, op: str) -> Served:
    transform, rank = getattr(torch.ops.aten, op), x.dim() - len(dims)
    whole, last = native(transform, x, dims, *args), list(range(rank, x.dim()))

    def call(signal: Tensor) -> Any:
        return transform(signal, list(range(len(dims))), *args)

    native(_each_alone, call, [x.movedim(dims, last)], [whole.movedim(dims, last)], rank)
    return whole, "alone"
