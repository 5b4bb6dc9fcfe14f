"""One call that can be made again and again from the same starting point."""

import functools
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from samebits.errors import SamebitsError
from samebits.mode.rng.checkpoint import rng_state, set_rng_state
from samebits.runtime import inspection
from samebits.runtime.profiling import kernels_of
from samebits.values.contents import Contents, contents_of
from samebits.values.copies import Copy, tensors_in


class CallRaised(Exception):
    """The call under test raised, as opposed to the machinery around it."""


class Trial:
    def __init__(self, fn: Callable[..., object], args: tuple[Any, ...], backward: bool, to_cpu: bool = False) -> None:
        self._backward = backward
        state, self._rebuild = _split(fn)
        # Our own copy is the source of all others, in case the call reaches an original through a closure.
        start = Copy((state, args), to_cpu=to_cpu)
        if backward and not start.leaves:
            raise ValueError("backward=True, but no argument requires grad; call requires_grad_() on one")
        self.devices = start.devices
        self._start, self._before = start.value, _inputs(start)
        self._rng = rng_state()
        self.warnings: dict[str, None] = {}

    def run(self) -> Contents:
        """All that the call gives: its result, and whatever it changed in its arguments or their gradients."""
        copy = self._prepare()
        result = contents_of(self._call(copy))
        result.require_comparable()
        return result | _inputs(copy).changed_from(self._before)

    def kernels(self) -> tuple[str, ...]:
        copy = self._prepare()
        return tuple(kernel.name for kernel in kernels_of(lambda: self._call(copy), gpu=True))

    def restore_rng(self) -> None:
        set_rng_state(self._rng)

    def _prepare(self) -> Copy:
        copy = Copy(self._start)
        self.restore_rng()
        self._synchronize()
        return copy

    def _call(self, copy: Copy) -> object:
        state, args = copy.value
        with self._watching():
            result = self._rebuild(state)(*args)
        if self._backward:
            outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
            if not outputs:
                raise SamebitsError("backward=True, but nothing that the call returns requires grad; leave it False")
            upstream = [_random_like(output, seed) for seed, output in enumerate(outputs)]
            with self._watching():
                # With `inputs`, tensors that the function closes over keep their gradients as they are.
                torch.autograd.backward(outputs, upstream, retain_graph=True, inputs=copy.leaves)
        return result

    @contextmanager
    def _watching(self) -> Iterator[None]:
        always = torch.is_warn_always_enabled()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.set_warn_always(True)  # Or what PyTorch says once a process would be missing from later probes.
            try:
                yield
                self._synchronize()
            except Exception as error:
                raise CallRaised(f"{type(error).__name__}: {error}") from error
            finally:
                torch.set_warn_always(always)
                self.warnings.update(dict.fromkeys(str(warning.message) for warning in caught))

    def _synchronize(self) -> None:
        """The call may use streams of its own, which don't wait for our copies, nor we for their results."""
        if torch.cuda.is_initialized():
            for index in {torch.cuda.current_device(), *(d.index for d in self.devices if d.type == "cuda")}:
                torch.cuda.synchronize(index)


def _split(fn: Callable[..., object]) -> tuple[object, Callable[[Any], Callable[..., object]]]:
    """The part of a callable that holds inputs and so is copied, and how to get a callable from that copy."""
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, Tensor | nn.Module) and isinstance(fn, types.MethodType):
        return owner, lambda copy: types.MethodType(fn.__func__, copy)
    if isinstance(owner, Tensor) and isinstance(fn, types.BuiltinMethodType):
        return owner, lambda copy: getattr(copy, fn.__name__)
    if isinstance(fn, nn.Module):
        return fn, lambda copy: copy
    if isinstance(fn, functools.partial):
        state, rebuild = _split(fn.func)
        bound = {"func": state, "args": fn.args, "keywords": fn.keywords}
        return bound, lambda copy: functools.partial(rebuild(copy["func"]), *copy["args"], **copy["keywords"])
    return None, lambda _: fn


def _inputs(copy: Copy) -> Contents:
    state, args = copy.value
    gradients = [leaf.grad for leaf in copy.hidden_leaves]
    return contents_of(state, "fn") | contents_of(args, "args") | contents_of(gradients, "gradient of non-leaf args")


def _random_like(output: Tensor, seed: int) -> Tensor:
    """Not ones: those add up exactly in any order, and would hide a varying sum."""
    like = output.detach().clone()
    values = inspection.sparse_parts(like)["values"] if inspection.is_sparse(like) else like
    values.normal_(generator=torch.Generator(like.device).manual_seed(seed))
    return like
