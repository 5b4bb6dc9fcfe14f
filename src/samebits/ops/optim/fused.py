"""The fused ops of Adam, AdamW and SGD. `mode/optimizers` sends those optimizers' other forms here too."""

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.ops._core import backend, elementwise
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.optim import formulas, scaling
from samebits.ops.optim.reference import update as reference
from samebits.ops.optim.reference.update import Kind, Row
from samebits.ops.optim.scaling import OPTIONS
from samebits.ops.optim.tables import sent

Tensors = list[Tensor]


class _Launch(NamedTuple):
    """Rows with one device and the same dtypes, and their places in the op's lists."""

    places: list[int]
    rows: list[Row]


@implements("_fused_adam_", name="adam", **OPTIONS)
@implements("_fused_adam_.tensor_lr", name="adam", **OPTIONS)
@implements("_fused_adamw_", name="adam", given={"decoupled": True}, **OPTIONS)
@implements("_fused_adamw_.tensor_lr", name="adam", given={"decoupled": True}, **OPTIONS)
def adam(
    weights: Tensors, gradients: Tensors, means: Tensors, squares: Tensors, largest: Tensors, steps: Tensors, *,
    lr: float | Tensor, beta1: float, beta2: float, weight_decay: float, eps: float, amsgrad: bool, maximize: bool,
    grad_scale: Tensor | None = None, found_inf: Tensor | None = None, decoupled: bool = False,
) -> Served:  # fmt: skip
    """The steps have been counted already, and may be on the CPU."""
    if len(steps) != len(weights) or any(step.numel() != 1 for step in steps):
        return None

    def rates(places: list[int], device: torch.device, dtype: torch.dtype) -> Sequence[Tensor]:
        own = [steps[at].view(()) if steps[at].dim() else steps[at] for at in places]
        if len({step.device for step in own}) > 1:
            own = [step.to(device) for step in own]
        given = sent(torch.stack(own), device), _rounded(lr, device, dtype), weight_decay if decoupled else 0
        return tuple(elementwise.apply(formulas.adam_rates, *given, beta1, beta2, dtype=dtype, wide=True))

    numbers = -1 if maximize else 1, 0 if decoupled else weight_decay, beta1, 1 - beta1, beta2, 1 - beta2, eps
    columns = [weights, gradients, means, squares, *[largest] * amsgrad]
    return _step("adam", columns, rates, numbers, grad_scale, found_inf)


@implements("_fused_sgd_", name="sgd", **OPTIONS)
@implements("_fused_sgd_.tensor_lr", name="sgd", **OPTIONS)
def sgd(
    weights: Tensors, gradients: Tensors, velocities: Tensors, *,
    weight_decay: float, momentum: float, lr: float | Tensor, dampening: float, nesterov: bool, maximize: bool,
    is_first_step: bool, grad_scale: Tensor | None = None, found_inf: Tensor | None = None,
) -> Served:  # fmt: skip
    def rates(places: list[int], device: torch.device, dtype: torch.dtype) -> Sequence[Tensor]:
        return [torch.empty(len(places), dtype=dtype, device=device).fill_(_rounded(lr, device, dtype))]

    moves = momentum != 0
    fresh = is_first_step or not moves
    numbers = -1 if maximize else 1, weight_decay, momentum, 1 - dampening, fresh, nesterov and moves
    return _step("sgd", [weights, gradients, *[velocities] * moves], rates, numbers, grad_scale, found_inf)


def _rounded(lr: float | Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    """So a number and a tensor give one result, and the last bits of a schedule's cosine seldom matter."""
    if isinstance(lr, Tensor) and not lr.is_cpu:
        return lr.to(device, dtype).view(())
    return float(lr) if dtype == torch.float64 else ctypes.c_float(float(lr)).value


def _step(
    kind: Kind, columns: list[Tensors], rates: Callable[[list[int], torch.device, torch.dtype], Sequence[Tensor]],
    numbers: Sequence[float], grad_scale: Tensor | None, found_inf: Tensor | None,
) -> Served:  # fmt: skip
    if (launches := _launches(columns)) is None:
        return None
    if grad_scale is not None:
        scaling.unscale(columns[1], grad_scale)
    for places, rows in launches:
        like = rows[0][0]
        own_rates = rates(places, like.device, torch.promote_types(like.dtype, torch.float32))
        skip = None if found_inf is None else found_inf.to(like.device, torch.float32)
        dense = [row if _lie_alike(row) else [x.contiguous() for x in row] for row in rows]
        backend.pick(reference.update, like)(kind, dense, own_rates, [*map(float, numbers)], skip)
        for row, copies in zip(rows, dense, strict=True):
            if copies is not row:
                for at in (0, *range(2, len(row))):
                    native(row[at].copy_, copies[at])
    torch.autograd.graph.increment_version([x for column in (columns[0], *columns[2:]) for x in column])
    return None, "one_pass"


def _launches(columns: list[Tensors]) -> list[_Launch] | None:
    """None if the lists don't fit each other."""
    if any(len(column) != len(columns[0]) for column in columns):
        return None
    found: dict[tuple[Any, ...], _Launch] = {}
    seen: Counter[int] = Counter()
    for at, row in enumerate(zip(*columns, strict=True)):
        if row[0].is_complex():
            row = tuple(torch.view_as_real(x) if x.is_complex() else x for x in row)
        if len({(x.shape, x.device) for x in row}) > 1:
            return None
        if row[0].numel():
            # A weight that is listed twice takes its second step in a later launch.
            seen[address := row[0].data_ptr()] += 1
            if (key := (row[0].device, seen[address], *[x.dtype for x in row])) not in found:
                dtypes = set(key[2:])
                if not dtypes.issubset(FLOATS) or (torch.float64 in dtypes and len(dtypes) > 1):
                    return None
                found[key] = _Launch([], [])
            found[key].places.append(at)
            found[key].rows.append(row)
    return [*found.values()]


def _lie_alike(row: Row) -> bool:
    if all(map(Tensor.is_contiguous, row)):
        return True
    order = sorted(range(row[0].dim()), key=row[0].stride, reverse=True)
    return all(x.permute(order).is_contiguous() for x in row)
