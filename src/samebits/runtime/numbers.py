"""Hands the number in `x * 2` from a Python kernel back to PyTorch's.

PyTorch wraps such a number in a marked tensor, which counts for less in type promotion than any other. A Python kernel
gets the bare number, while the kernel below it takes only a tensor, and Python has no call that sets the mark.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from samebits.runtime import private

_NUMBERS = (float, int, bool, complex)


def accepting(op: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's kernel for an op, made to take numbers for its operands. Call this before overriding the op."""
    name, _, overload = op.partition(".")
    places = _operands(torch._C._get_schema(name, overload))
    if not name.startswith("aten::") or len(places) < 2:
        return kernel
    if name == "aten::mul":
        _marked()

    def accept(keys: Any, *args: Any, **options: Any) -> Any:
        for at in places:
            if at < len(args) and type(args[at]) in _NUMBERS:
                args = (*args[:at], _wrap(args[at]), *args[at + 1 :])
        return kernel(keys, *args, **options)

    return accept


def with_wrapped(op: Any, args: tuple[Any, ...]) -> list[Any]:
    """A kernel's arguments as `op`, an overload from `torch.ops`, takes them."""
    return [_wrap(x) if type(x) in _NUMBERS and at in _operands(op._schema) else x for at, x in enumerate(args)]


def _operands(schema: torch.FunctionSchema) -> list[int]:
    kinds = [str(x.type) for x in schema.arguments if not x.kwarg_only]
    return [at for at, kind in enumerate(kinds) if kind in ("Tensor", "Optional[Tensor]")]


def _wrap(number: complex) -> Tensor:
    # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
    return _wrapped(number, repr(number))


@lru_cache(1024)
def _wrapped(number: Any, _: str) -> Tensor:
    return _holding(_marked()["unsigned" if type(number) is int and number >= 2**63 else type(number)], number)


def _holding(marked: Any, number: Any) -> Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        # An alias keeps the mark.
        made: Tensor = marked.detach().set_(torch.scalar_tensor(number, dtype=marked.dtype, device="cpu"))
    return made


@cache
def _marked() -> dict[object, Tensor]:
    """A marked tensor of each kind. PyTorch's own `mul` wraps a number that is given as `out`, and returns it.

    Nothing promises that, and a lost mark would silently change dtypes, so it is checked.
    """
    samples: dict[object, Any] = {kind: kind(0) for kind in _NUMBERS} | {"unsigned": 2**63}
    true: Any = True
    refused = suppress(TypeError, RuntimeError)
    with refused, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        found = {kind: torch.mul(true, true, out=number) for kind, number in samples.items()}
        half = torch.zeros((), dtype=torch.float16, device="cpu")
        if torch.result_type(half, _holding(found[float], 0.5)) == half.dtype:
            return found
    raise private.refusal("across='batches'", ["a way to wrap the number in `x * 2` as PyTorch does"])
