"""What the call that probes an entry is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from samebits.tools.bench.workload import Inputs


class Probe(NamedTuple):
    """The arguments of `samebits.probe`."""

    fn: Callable[..., object]
    args: tuple[Any, ...]
    backward: bool = False
    cpu_control: bool = True


class Unavailable(Exception):
    """This machine lacks something that the call needs."""


Builder = Callable[[Inputs], Probe]


def forward(fn: Callable[..., object], *args: Any) -> Probe:
    return Probe(fn, args)


def backward(fn: Callable[..., object], *args: Any) -> Probe:
    """With the gradient of the first argument."""
    args[0].requires_grad_()
    return Probe(fn, args, backward=True)
