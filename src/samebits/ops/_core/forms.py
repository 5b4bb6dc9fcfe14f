"""Serves an op's functional, in-place and `out=` forms with the one that was declared."""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.registry import Override, Serve, Served
from samebits.ops._core.results import fits, resized, writable
from samebits.runtime import dispatch


def forms_of(override: Override, key: str) -> Iterator[tuple[str, Serve]]:
    """The schemas to register at a dispatch key. A form with no kernel of its own there ends in another."""
    schema, serve = override.schema, override.serve
    forms = dispatch.forms(schema)
    own = [form for form in forms if dispatch.has_own_kernel(form, key) and (override.all_forms or form == schema)]
    in_place = forms.get(schema) == "in-place"
    functional = _on_a_copy(override.serve) if in_place else serve
    for form in own or [schema] * dispatch.has_kernel(schema, key):
        if form == schema or (forms[form] == "out" and _takes_out(serve)):
            yield form, serve
        elif forms[form] == "out":
            yield form, _into_outputs(functional, dispatch.takes_dtype(schema), in_place)
        elif not in_place and _takes_out(serve):
            yield form, _into_self(serve)
        else:
            yield form, functional if in_place else _into_self(_into_outputs(serve, dispatch.takes_dtype(schema)))


@cache
def _takes_out(serve: Serve) -> bool:
    return "out" in inspect.signature(serve).parameters


def _on_a_copy(update: Serve) -> Serve:
    def serve(input: Tensor, *args: Any, **options: Any) -> Served:
        return update(input.clone(memory_format=torch.contiguous_format), *args, **options)

    return serve


def _into_self(with_out: Serve) -> Serve:
    return lambda input, *args, **options: with_out(input, *args, **options, out=input)


def _into_outputs(functional: Serve, takes_dtype: bool, updates: bool = False) -> Serve:
    """The results are made apart and then copied: an output may share memory with what is still to be read."""

    def serve(*args: Any, **options: Any) -> Served:
        outputs = [options.pop(name) for name, value in [*options.items()] if isinstance(value, Tensor)]
        if updates and not (fits(outputs[0], args[0]) and writable(outputs[0], *args[1:])):
            return None
        if takes_dtype:
            options["dtype"] = options.get("dtype") or outputs[0].dtype
        if (served := functional(*args, **options)) is None:
            return None
        several = isinstance(served[0], tuple)
        written = tuple(map(_write, served[0] if several else (served[0],), outputs))
        return written if several else written[0], served[1]

    return serve


def _write(result: Tensor, out: Tensor) -> Tensor:
    if not fits(out, result):
        raise RuntimeError(
            f"Expected out tensor to have dtype {result.dtype} and device {result.device}, "
            f"but got {out.dtype} and {out.device} instead"
        )
    return resized(out, result.shape).copy_(result)
