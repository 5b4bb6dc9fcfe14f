"""Every override of a PyTorch op, declared on its function in the family's folder. `mode.overrides` registers them.

An override takes the op's ATen arguments, unvalidated and with trailing defaults left out. It returns the result and
the name of the mechanism that made it. Or it returns None, with nothing changed, to pass the call on to the level
below and at last to PyTorch, which then raises its own error for bad arguments. Across hardware, a good call that is
passed on in this way is refused, unless it is empty, or on integers that catalog/hardware.toml lets through.
"""

import functools
import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal, NamedTuple, TypeVar

from samebits.runtime.dispatch import Kernel
from samebits.runtime.level import Level

# A result and the mechanism that made it, unless an op of ours has counted that.
Served = tuple[Any, str | None] | None
Serve = Callable[..., Served]
Test = Callable[..., bool]
_F = TypeVar("_F", bound=Serve)
_W = TypeVar("_W", bound=Callable[[Kernel], Kernel])

# What a layout puts before the device in a dispatch key.
DENSE, COO, COMPRESSED = "", "Sparse", "SparseCsr"


class Override(NamedTuple):
    name: str
    schema: str
    serve: Serve
    level: Level
    devices: tuple[str, ...]
    layouts: tuple[str, ...]
    all_forms: bool
    only_if: Test | None
    native_repeats: Test | None
    planned: bool
    composite: bool


class Guard(NamedTuple):
    schema: str
    keys: tuple[str, ...]
    wrap: Callable[[Kernel], Kernel]
    planned: bool


_overrides: list[Override] = []
_guards: list[Guard] = []


def implements(
    schema: str,
    *,
    name: str | None = None,
    across: Literal["runs", "batches", "hardware"] = "runs",
    devices: tuple[str, ...] = ("CUDA",),
    layouts: tuple[str, ...] = (DENSE,),
    all_forms: bool = True,
    only_if: Test | None = None,
    native_repeats: Test | None = None,
    planned: bool = True,
    composite: bool = False,
    given: dict[str, Any] | None = None,
) -> Callable[[_F], _F]:
    """Declare a function as the override of an op, from the level `across` on.

    schema: an overload in ATen, or "package::op". A string, since torchvision's ops exist only once it is imported.
    name: the op in the catalog and in reports, if it differs from the schema's.
    devices: where PyTorch's kernel breaks the level's promise. Tests send CPU calls to every override.
    all_forms: also serve the op's functional, in-place and `out=` forms.
    only_if: a quick test of the arguments, where most calls are not ours. It vouches for the calls that fail it.
    native_repeats: whether PyTorch's GPU kernel repeats for these arguments. It then serves where Triton can't run.
    planned: False if the function has side effects, or reads state that runtime/plans/call.h lacks.
    composite: the op is made of others, so it is replaced above autograd, and the function calls differentiable ops.
    given: keyword arguments for the function, where it serves several ops.
    """

    def declare(function: _F) -> _F:
        op = name or schema.rpartition("::")[2].partition(".")[0].strip("_")
        serve = functools.partial(function, **given) if given else function
        level = Level[across.upper()]
        _overrides.append(
            Override(op, schema, serve, level, devices, layouts, all_forms, only_if, native_repeats, planned, composite)
        )
        return function

    return declare


def guards(schema: str, keys: tuple[str, ...] = ("CUDA",), *, planned: bool = False) -> Callable[[_W], _W]:
    """Declare a function that wraps PyTorch's kernel for an op, to steer or refuse calls that it doesn't compute."""

    def declare(wrap: _W) -> _W:
        _guards.append(Guard(schema, keys, wrap, planned))
        return wrap

    return declare


def always(*_: object, **__: object) -> bool:
    return True


def overrides() -> list[Override]:
    _import_families()
    return _overrides


@functools.cache
def declared(at: Level) -> frozenset[str]:
    """The schemas that have an override of exactly this level."""
    return frozenset(each.schema for each in overrides() if each.level is at)


def all_guards() -> list[Guard]:
    _import_families()
    return _guards


@functools.cache
def _import_families() -> None:
    """The modules at the top of each family's folder. Its kernels load on first use."""
    ops = import_module("samebits.ops")
    for family in pkgutil.iter_modules(ops.__path__, "samebits.ops."):
        if family.ispkg and not family.name.endswith("._core"):
            for module in pkgutil.iter_modules(import_module(family.name).__path__, f"{family.name}."):
                if not (module.ispkg or module.name.endswith(".samples")):
                    import_module(module.name)
