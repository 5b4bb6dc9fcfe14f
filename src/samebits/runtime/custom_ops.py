"""Gives our custom ops the road that overrides take: to a plan, or else into one Python frame and on to a launch.

`torch.library.custom_op`'s own kernels enter Python twice and check their results, which can outlast the GPU's work.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch

from samebits.runtime import dispatch, transforms
from samebits.runtime.level import Level
from samebits.runtime.plans.functions import functions
from samebits.runtime.plans.sizes import needs_python

_C: Any = torch._C
_DEVICES = ("CPU", "CUDA")
# Any other key, as a tracer or a meta or negated tensor adds, has work to do below autograd.
_PLAIN = (*_DEVICES, "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect")
_OTHER_KEYS = ~reduce(or_, (_C.DispatchKeySet(_C._parse_dispatch_key(name)).raw_repr() for name in _PLAIN))


def served(
    op: Any, backward: Callable[..., Any] | None = None, remember: Callable[..., None] | None = None
) -> Callable[..., Any]:
    """Finish a custom op that mutates nothing, and return what to call it by, with positional arguments.

    `backward` and `remember` become its autograd formula. Tensors in a list must need no gradient.
    """
    compute, name = op._init_fn, op._name
    overload = getattr(getattr(torch.ops, op._namespace), name).default
    if backward is not None:
        op.register_autograd(backward, setup_context=remember)

    def run(*args: Any) -> Any:
        with _C._AutoDispatchBelowADInplaceOrView():
            return compute(*args)

    def forward(ctx: Any, *args: Any) -> Any:
        output = overload(*args)  # with gradients off
        if remember is not None:
            remember(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": backward and staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # `Function.apply` first spends time on transforms, which never come this way.
    apply = super(torch.autograd.Function, function).apply

    def with_autograd(below: dispatch.Kernel) -> dispatch.Kernel:
        def kernel(keys: Any, *args: Any) -> Any:
            if not keys.raw_repr() & _OTHER_KEYS:
                if not _needs_gradient(args):
                    return run(*args)
                if backward is not None:
                    return apply(*args)
            return below(keys, *args)

        return kernel

    for device in _DEVICES:
        dispatch.override(overload.name(), f"Autograd{device}", with_autograd, planned_from=Level.OFF)
        dispatch.override(overload.name(), device, lambda _: lambda keys, *args: compute(*args), planned_from=Level.OFF)
    functions[overload] = lambda *args: _needs_gradient(args) or run(*args)

    def call(*args: Any) -> Any:
        transforms.refuse_tangents(name, *args)
        return overload(*args)

    return call


def _needs_gradient(args: tuple[Any, ...]) -> bool:
    if needs := torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in args):
        needs_python("a node for autograd")
    return needs
