"""Runs a kernel dry, and writes down its steps in the words that plan.h reads."""

import gc
import struct
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.runtime.inspection import stored_arrays
from samebits.runtime.plans.functions import DryFunctions
from samebits.runtime.plans.sizes import Program, Size, Unplannable, handles_signal, thread, value_of
from samebits.runtime.plans.tensors import Dense, Memory, Shape, Sparse

# As in plan.h.
Step = IntEnum("Step", "ALLOCATE FREE ON_GPU ON_CPU CALL RETURN PASS_ON PYTHON", start=0)
Value = IntEnum("Value", "NONE TENSOR VIEW INTEGER FLOAT BOOL INTEGERS", start=0)

Kernel = Callable[..., Any]
# Builds our kernel for an op on top of PyTorch's, or of what stands for it.
Compose = Callable[[Kernel], Kernel]

_PASSED_ON = object()


class Plan(NamedTuple):
    words: list[int]  # all but the first, which says where its calls are counted
    ops: list[str]
    served: tuple[tuple[str, str], ...]  # for `usage`
    left_to_python: str | None  # why, if it is


class Recording(Program):
    """One call's symbolic arguments. They are taken before the real call, which may resize its own."""

    def __init__(
        self, schema: torch.FunctionSchema, starts: list[int], values: list[int], dtypes: dict[torch.dtype, int],
        args: Sequence[Any], options: dict[str, Any],
    ) -> None:  # fmt: skip
        super().__init__(values)
        self.dtypes, self.context = dtypes, 0
        self.device: torch.device | None = None
        self.slots = 0
        self.steps: list[list[int]] = []
        self.last_use: dict[int, int] = {}
        self.ops: list[str] = []
        self.launches: list[Any] = []
        self.real_launches: list[Any] = []
        self.given: dict[int, Any] = {}  # each real tensor, by the id of its symbolic one
        self.returns = [str(each.type) for each in schema.returns]
        symbolic: dict[str, Any] = {}
        names = [each.name for each in schema.arguments]
        named = dict(zip(names, args, strict=False)) | options
        for name, start, end in zip(names, starts, [*starts[1:], len(values)], strict=True):
            variables = iter(self.variables[start:end])
            if name in named:
                symbolic[name] = self._symbolic(named[name], variables)
            # Python fills in a default, so the plan holds for that value alone.
            for size in variables:
                int(size)
        self.args, self.options = [symbolic[name] for name in names[: len(args)]], {n: symbolic[n] for n in options}

    def _symbolic(self, value: Any, variables: Iterator[Size]) -> Any:
        """In the order of call.h."""
        if type(value) is list:
            return [self._symbolic(item, variables) for item in value]
        if not isinstance(value, Tensor):
            return next(variables, value) if type(value) is int else value
        fields = {"shape": Shape(islice(variables, value.dim())), "dtype": value.dtype, "device": value.device}  # type: ignore[arg-type]
        fields["requires_grad"] = value.requires_grad
        if value.layout != torch.strided:
            arrays = tuple(self._symbolic(array, variables) for array in stored_arrays(value))
            coo = value.is_sparse
            return Sparse(
                **fields, layout=value.layout, arrays=arrays, is_sparse=coo, coalesced=coo and value.is_coalesced()
            )
        *steps, address, storage = islice(variables, value.dim() + 2)
        memory = Memory(self.slots, address, storage, value.device, self)  # type: ignore[arg-type]
        made = Dense(**fields, strides=tuple(steps), offset=0, memory=memory, whole=True)
        self.slots, self.given[id(made)] = self.slots + 1, value
        return made

    def _on(self, device: torch.device) -> None:
        if self.device not in (None, device):
            raise Unplannable("two devices")
        self.device = device

    def _slot(self, tensor: Any) -> int:
        if not isinstance(tensor, Dense) or tensor.memory.steps is not self:
            raise Unplannable("a tensor that is no argument")
        self._on(tensor.device)
        self.last_use[tensor.memory.slot] = len(self.steps)
        return tensor.memory.slot

    def _integers(self, numbers: Sequence[int]) -> list[int]:
        return [len(numbers), *map(self.register, numbers)]

    def _value(self, value: Any) -> list[int]:
        if value is None:
            return [Value.NONE]
        if isinstance(value, Tensor):
            slot: int = self._slot(tensor := value)
            assert isinstance(tensor, Dense)
            if tensor.whole:
                return [Value.TENSOR, slot]
            place = [slot, self.dtypes[tensor.dtype], self.register(tensor.offset)]
            return [Value.VIEW, *place, *self._integers(tensor.shape), *self._integers(tensor.strides)]
        if isinstance(value, float):
            return [Value.FLOAT, *struct.unpack("q", struct.pack("d", value))]
        if isinstance(value, list):
            return [Value.INTEGERS, *self._integers(value)]
        return [Value.BOOL, value] if type(value) is bool else [Value.INTEGER, self.register(value)]

    def allocate(self, shape: Sequence[int], steps: Sequence[int], dtype: torch.dtype, device: torch.device) -> Dense:
        self._on(device)
        # An address that is aligned and overlaps no other. No launch sees it.
        memory = Memory(self.slots, (self.slots + 1) << 56, -self.slots - 1, device, self)
        made: Dense = Dense(
            shape=Shape(shape), strides=tuple(steps), offset=0, dtype=dtype, device=device, memory=memory, whole=True
        )
        self.slots += 1
        self._slot(made)
        self.steps.append([Step.ALLOCATE, self.dtypes[dtype], *self._integers(shape), *self._integers(steps)])
        return made

    def call(self, op: str, overload: str, *args: Any) -> None:
        """An op of ATen's that writes to one of its arguments, all of which are given."""
        values = [word for value in args for word in self._value(value)]
        self.steps.append([Step.CALL, len(self.ops) // 2, len(args), *values])
        self.ops += f"aten::{op}", overload

    def launch(self, kernel: Sequence[int], programs: int, tensors: Iterable[Any], sizes: Sequence[int]) -> None:
        """`kernel` is a C function's address, or a GPU kernel's `handles`. A mapped tensor brings sizes of its own."""
        given = (x for x in (*tensors, *sizes) if x is not None)
        pairs = [(-1, x) if isinstance(x, int) else (self._slot(x), x.offset) for x in given]
        values = [word for slot, number in pairs for word in (slot, self.register(number))]
        self.launches.append((*kernel, value_of(programs), *map(value_of, sizes)))
        step = Step.ON_CPU
        if len(kernel) > 1:
            step, (self.context, *kernel) = Step.ON_GPU, kernel
        self.steps.append([step, *kernel, self.register(programs), len(pairs), *values])

    def _pass_on(self, keys: Any, *args: Any, **options: Any) -> object:
        """Stands for PyTorch's kernel."""
        same = len(args) == len(self.args) and all(a is b for a, b in zip(args, self.args, strict=True))
        if self.steps or not same or options.keys() != self.options.keys():
            raise Unplannable("PyTorch's kernel gets other arguments")
        if any(options[name] is not self.options[name] for name in options):
            raise Unplannable("PyTorch's kernel gets other arguments")
        return _PASSED_ON

    def watch(self, compose: Compose, pytorchs: Kernel, keys: Any, args: Any, options: Any) -> Any:
        """Make the real call, and list its launches. A dry run that makes others has taken a wrong turn."""

        def pass_on(*args: Any, **options: Any) -> Any:
            self.real_launches.append(_PASSED_ON)
            thread.launches = None
            return pytorchs(*args, **options)

        thread.launches = self.real_launches
        try:
            return compose(pass_on)(keys, *args, **options)
        finally:
            thread.launches = None

    def plan(self, compose: Compose, keys: Any, real: Any, above_autograd: bool) -> Plan:
        """`real` is the real call's result."""
        differentiated = (
            above_autograd and torch.is_grad_enabled() and any(x.requires_grad for x in self.given.values())
        )
        why, outer, self.first_frame = None, thread.program, id(sys._getframe())
        gc.callbacks.append(self.note_collection)
        try:
            thread.program = self
            with torch._C._EnableTorchFunction(), DryFunctions():  # type: ignore[attr-defined]
                result = compose(self._pass_on)(keys, *self.args, **self.options)
            if self.real_launches != ([result] if result is _PASSED_ON else self.launches):
                raise Unplannable("launches other than the real call's")
            if result is _PASSED_ON and not self.steps:
                steps = [Step.PASS_ON.value]
            elif differentiated:
                raise Unplannable("a node for autograd")
            elif above_autograd and isinstance(real, Tensor) and real._is_view():
                raise Unplannable("a view that autograd knows of")
            else:
                steps = self._finish(result, real)
        except (Unplannable, Exception) as error:
            if any(handles_signal(frame) for frame, _ in [*traceback.walk_tb(error.__traceback__)][1:]):
                raise
            # The real call worked, so this is no fault of the user's. The guards so far say which calls are like it.
            why, steps = f"{type(error).__name__}: {error}", [Step.PYTHON]
        finally:
            thread.program = outer
            gc.callbacks.remove(self.note_collection)
        device = self.device or torch.device("cpu")
        head = [self.context, device.type == "cuda", -1 if device.index is None else device.index, len(self.code)]
        return Plan([*head, *(word for line in self.code for word in line), *steps], self.ops, tuple(self.served), why)

    def _finish(self, result: Any, real: Any) -> list[int]:
        several = len(self.returns) != 1
        last = [Step.RETURN, len(self.returns)]
        for kind, ours, theirs in zip(
            self.returns, *((result or (), real or ()) if several else ([result], [real])), strict=True
        ):
            if not self._agrees(ours, theirs):
                raise Unplannable("a result other than the real call's")
            last += [Value.TENSOR, -1] if ours is None and kind == "Tensor" else self._value(ours)
        words: list[int] = []
        for at, step in enumerate(self.steps):
            words += step
            words += (word for slot, used in self.last_use.items() if used == at for word in (Step.FREE, slot))
        return words + last

    def _agrees(self, ours: Any, theirs: Any) -> bool:
        if not isinstance(ours, Dense):
            return isinstance(ours, int | None) and value_of(ours) == theirs
        if ours.memory.slot < len(self.given):
            # Autograd would have to know of a view.
            return self.given.get(id(ours)) is theirs
        layout = [*map(value_of, (*ours.shape, *ours.strides))]
        return (ours.dtype, layout) == (theirs.dtype, [*theirs.shape, *theirs.stride()])


def current() -> Recording:
    assert isinstance(thread.program, Recording)
    return thread.program


def note_launch(kernel: Sequence[int], programs: int, sizes: Sequence[int]) -> None:
    if thread.launches is not None:
        thread.launches.append((*kernel, programs, *sizes))


def with_constants(args: tuple[Any, ...], first: int) -> tuple[Any, ...]:
    """A launch's arguments, with those that pick the kernel's variant fixed at their values."""
    return (*args[:first], *(int(x) if type(x) is Size else x for x in args[first:]))
