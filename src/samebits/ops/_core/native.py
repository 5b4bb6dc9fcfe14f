"""The explicit way to PyTorch's own kernels. Any other call that an override makes may reach another override."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from samebits.runtime.dispatch import Mark
from samebits.runtime.plans.sizes import needs_python

_P = ParamSpec("_P")
_R = TypeVar("_R")

wants_native = Mark("FPGA")


def native(function: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """Call `function` with every op in it left to PyTorch."""
    needs_python("a reference, or a call of PyTorch's kernel")
    with wants_native.set():
        return function(*args, **kwargs)
