"""The dense products across hardware. `ops.product_into` gives them this level's arithmetic."""

from functools import partial

import torch
from torch import Tensor

from samebits.ops._core.registry import Served, implements
from samebits.ops.matmul import ops

_declare = partial(implements, across="hardware", devices=("CUDA", "CPU"))

for _name, _serve in (("mm", ops.mm), ("bmm", ops.bmm), ("addmm", ops.addmm), ("baddbmm", ops.baddbmm)):
    _entry = "bmm" if _name.startswith("b") else "mm"
    _declare(_name, name=_entry)(_serve)
    _declare(f"{_name}.dtype", name=_entry, devices=("CUDA",))(_serve)
_declare("addbmm", name="mm")(ops.addbmm)
_declare("mv", name="mm")(ops.mv)
_declare("addmv", name="mm")(ops.addmv)
_declare("addr", name="mm", planned=False)(ops.addr)
_declare("dot", name="mm")(ops.dot)
_declare("vdot", name="mm")(ops.vdot)
_declare("_addmm_activation", name="mm")(ops.addmm_activation)
for _name in ("addmm", "addbmm", "addmv", "baddbmm"):
    _entry, _given = "bmm" if _name.startswith("b") else "mm", {"functional": getattr(ops, _name)}
    _declare(f"{_name}_", name=_entry, all_forms=False, given=_given)(ops.in_place)


def _may_add_apart(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether PyTorch may round the product before it adds the bias, which follows from strides and the release."""
    if bias is None or any(each.layout != torch.strided or each.is_nested for each in (x, weight, bias)):
        return False
    if x.dim() == 2 or (x.dim() == 3 and bias.dim() == 1 and x.is_contiguous() and bias.is_contiguous()):
        return False
    return x.dim() > 0 and weight.dim() == 2 and bias.numel() in (1, *bias.shape[-1:]) and bias.dim() <= x.dim()


@_declare("linear", name="mm", composite=True, only_if=_may_add_apart)
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Served:
    """Always one `addmm`, so that a half type is rounded once."""
    result = torch.addmm(bias.flatten(), x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0), weight.T)
    return result.view(*x.shape[:-1], weight.size(0)), None
