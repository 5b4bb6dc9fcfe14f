"""Deep copies that a kernel can't tell from the original: same strides, alignment, aliasing and autograd role."""

import copy
import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samebits.errors import SamebitsError
from samebits.runtime import inspection

_SHARED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType, weakref.ref)


def reachable(value: object) -> Iterator[object]:
    """Every object inside the value, short of code and of the insides of tensors."""
    seen, stack = {id(value): value}, [value]
    while stack:
        item = stack.pop()
        yield item
        if not isinstance(item, (Tensor, *_SHARED)):
            fresh = {id(inner): inner for inner in gc.get_referents(item) if id(inner) not in seen}
            seen.update(fresh)
            stack.extend(fresh.values())


def tensors_in(value: object) -> list[Tensor]:
    """Also those inside modules and other objects, which pytree takes for leaves."""
    return [item for item in reachable(value) if isinstance(item, Tensor)]


class Copy:
    """A copy of any value. `copy.deepcopy` alone refuses non-leaf tensors and parts parameters from their views."""

    def __init__(self, original: Any, *, to_cpu: bool = False) -> None:
        self.leaves: list[Tensor] = []  # Where gradients with respect to the copy's tensors arrive.
        self.hidden_leaves: list[Tensor] = []  # Those that stand behind non-leaf tensors, out of the value's reach.
        self.devices: set[torch.device] = set()
        self._to_cpu = to_cpu
        self._storages: dict[tuple[torch.device, int, int], torch.UntypedStorage] = {}
        self._tensors: dict[int, Tensor] = {}
        memo: dict[int, Any] = {}
        scripted = []
        for item in reachable(original):
            if isinstance(item, Tensor) and not nn.parameter.is_lazy(item):
                memo[id(item)] = self._tensor(item)
            elif isinstance(item, torch.Generator):
                memo[id(item)] = self._generator(item)
            elif isinstance(item, torch.device) and to_cpu:
                memo[id(item)] = torch.device("cpu")
            elif isinstance(item, types.ModuleType):
                memo[id(item)] = item
            elif isinstance(item, torch.jit.ScriptModule):
                scripted.append(item)
        try:
            with torch.no_grad():
                self.value = copy.deepcopy(original, memo)
        except Exception as error:
            raise SamebitsError(
                f"can't make a fresh copy of the arguments ({type(error).__name__}: {error}). "
                "Leave that object out of them and let the function close over it."
            ) from error
        # TorchScript keeps and clones its parameters in C++, out of the memo's sight.
        for module in scripted:
            for old, new in zip(module.parameters(), memo.get(id(module), module).parameters(), strict=True):
                self.devices.add(old.device)
                if old.requires_grad and new is not old:
                    self.leaves.append(new.requires_grad_())

    def _generator(self, generator: torch.Generator) -> torch.Generator:
        if self._to_cpu and generator.device.type != "cpu":
            return torch.Generator().manual_seed(generator.initial_seed())
        return torch.Generator(generator.device).set_state(generator.get_state())

    def _tensor(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._tensors:
            return self._tensors[id(tensor)]
        self.devices.add(tensor.device)
        new = self._data(tensor.detach())
        if type(new) is not type(tensor) and not inspection.is_wrapper(tensor):
            new = nn.Parameter(new, False) if type(tensor) is nn.Parameter else new.as_subclass(type(tensor))
        if tensor.requires_grad:
            self.leaves.append(new.requires_grad_())
        if not tensor.is_leaf:
            # Autograd allows in-place ops on the original, so it must on the copy.
            self.hidden_leaves.append(new)
            with torch.enable_grad():
                new = _Identity.apply(new)
            if tensor.retains_grad:
                new.retain_grad()
        elif tensor.grad is not None:
            new.grad = self._data(tensor.grad.detach())
        self._tensors[id(tensor)] = new
        if not inspection.is_wrapper(tensor):
            for name, value in vars(tensor).items():
                # A call may write to a tensor that hangs on its argument, such as a parameter's `main_grad`.
                holds_data = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
                vars(new)[name] = self._tensor(value) if holds_data else value
        return new

    def _data(self, tensor: Tensor) -> Tensor:
        device = torch.device("cpu") if self._to_cpu else tensor.device
        if inspection.is_wrapper(tensor) or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
            return tensor.clone().to(device)
        if inspection.is_sparse(tensor):
            parts: Any = [self._data(part) for part in inspection.sparse_parts(tensor).values()]
            options: dict[str, Any] = {"size": tensor.shape, "device": device, "check_invariants": False}
            if tensor.layout == torch.sparse_coo:
                return torch.sparse_coo_tensor(*parts, is_coalesced=tensor.is_coalesced(), **options)
            return torch.sparse_compressed_tensor(*parts, layout=tensor.layout, **options)
        if tensor.is_neg() or tensor.is_meta:
            return tensor.clone().to(device)
        old = tensor.untyped_storage()
        key = (tensor.device, old.data_ptr(), old.nbytes())
        if key not in self._storages:
            self._storages[key] = torch.UntypedStorage(old.nbytes(), device=device).copy_(old)
        new = torch.empty(0, dtype=tensor.dtype, device=device)
        new.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[arg-type]
        return new.conj().detach() if tensor.is_conj() else new


class _Identity(torch.autograd.Function):
    """Gives a non-leaf on the same memory that autograd doesn't take for a view."""

    @staticmethod
    def forward(_ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
