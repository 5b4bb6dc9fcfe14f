"""A short way around a custom op, for eager calls that nothing watches.

A call through `torch.library.custom_op` enters Python from the dispatcher twice, which can outlast the op's kernels.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from samebits.runtime import dispatch, transforms

_C: Any = torch._C
# The dispatch keys of ordinary tensors. Any other, as a meta, batched or negated tensor has, needs the dispatcher.
_PLAIN = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_OTHER_KEYS = ~reduce(or_, (_C.DispatchKeySet(_C._parse_dispatch_key(name)).raw_repr() for name in _PLAIN))


def reverse_only(op: Any) -> Callable[..., Any]:
    """What to call in place of a custom op that takes no shortcut, with positional arguments."""
    name = op._name

    def call(*args: Any) -> Any:
        transforms.refuse_tangents(name, *args)
        return op(*args)

    return call


def shortcut(
    op: Any, backward: Callable[..., Any] | None = None, remember: Callable[..., None] | None = None
) -> Callable[..., Any]:
    """What to call in place of a custom op that mutates nothing, with positional arguments.

    `backward` and `remember` become its autograd formula, on both ways. Tensors in a list are not looked at, so they
    must be of the same kind as the others and need no gradient.
    """
    compute, long_way = op._init_fn, reverse_only(op)
    if backward is not None:
        op.register_autograd(backward, setup_context=remember)

    def run(*args: Any) -> Any:
        with _C._AutoDispatchBelowADInplaceOrView():
            return compute(*args)

    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        if remember is not None:
            remember(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": backward and staticmethod(backward)}
    function: Any = type(op._name, (torch.autograd.Function,), methods)
    # `Function.apply` first spends time on transforms, which never come this way.
    apply = super(torch.autograd.Function, function).apply
    dispatch.untraced(run)
    dispatch.untraced(forward)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched(args):
            return long_way(*args)
        if not (torch.is_grad_enabled() and _C._any_requires_grad(*args)):
            return run(*args)
        return op(*args) if backward is None else apply(*args)

    return call


def _is_watched(args: tuple[Any, ...]) -> bool:
    if _C._len_torch_dispatch_stack() or _C._has_torch_function(args) or transforms.transformed():
        return True
    return any(_C._dispatch_keys(x).raw_repr() & _OTHER_KEYS for x in args if isinstance(x, Tensor))


dispatch.untraced(_is_watched)
