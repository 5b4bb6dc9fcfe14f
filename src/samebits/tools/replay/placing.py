"""Puts a snapshot's models and optimizer in place, and refuses those that the script has changed."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from samebits.errors import SamebitsError
from samebits.formats import snapshot as stored
from samebits.runtime import snapshots
from samebits.tools._text import listed
from samebits.tools.record.snapshots import models
from samebits.tools.record.snapshots.trees import dense
from samebits.tools.replay.loading import Putting
from samebits.tools.replay.messages import Suspect

REMEDY = "Give the script and the arguments that were recorded."
# A script chooses these by its device.
_OF_THE_DEVICE = ("foreach", "fused", "capturable")


def _type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _changes(saved: stored.Model, weights: dict[str, Tensor], putting: Putting) -> Iterator[str]:
    if gone := [name for name in saved.weights if name not in weights]:
        yield f"it lacks {listed(gone)}"
    if new := [name for name, each in weights.items() if name not in saved.weights and dense(each) is not None]:
        yield f"it has gained {listed(new)}"
    for name, reference in saved.weights.items():
        if (plain := dense(weights.get(name))) is not None and not putting.fits(plain, reference):
            yield f"{name} was {_type(putting.tensors.values(reference))} and is {_type(plain)}"


class Placed:
    """One of the script's models, with the snapshot's state in it."""

    def __init__(self, root: nn.Module, saved: stored.Model, putting: Putting) -> None:
        self.saved, self.modules = saved, list(root.named_modules())
        self.weights, _ = models.members(self.modules)
        if changes := list(_changes(saved, self.weights, putting)):
            raise SamebitsError(f"The model {saved.name} has changed since the snapshot: {listed(changes)}. {REMEDY}")
        for name, reference in saved.weights.items():
            weight = self.weights[name]
            if weight.is_leaf:
                putting.state(weight, reference)
                weight.requires_grad_(name not in saved.frozen and _is_inexact(weight))
            putting.device = weight.device
        owners = dict(self.modules)
        for name, reference in saved.buffers.items():
            path, _, own = name.rpartition(".")
            if path in owners:
                table = snapshots.tables_of(owners[path])[1]
                if table.get(own) is None or table[own].grad_fn is not None:
                    # The script fills it in later.
                    table[own] = putting.tensors.values(reference).to(putting.device)
                putting.state(table[own], reference)
        self.buffers = models.members(self.modules)[1]
        for path, module in self.modules:
            module.training = path not in saved.evaluating
        self._at_start = models.attributes(self.modules)

    def suspects(self) -> Iterator[Suspect]:
        """Once the gradients are known, as when the snapshot was taken."""
        now = models.attributes(self.modules)
        for key, was in self.saved.attributes.items():
            name = f"{self.saved.name}.{key.removeprefix('.')}"
            if isinstance(was, str) and now.get(key) != was:
                yield Suspect(f"the tensor {name} is no buffer, and has other values than in the recorded step")
            elif repr(now.get(key)) != repr(was):
                text = f"{name} was {was!r} in the recorded step and is {now.get(key)!r} now"
                yield Suspect(text, forceable=key in now)
        if self.saved.late:
            yield Suspect(f"the step changed {listed(self.saved.late)} before the snapshot could hold them")

    def numbers_at_start(self) -> dict[str, Any]:
        """What the attributes that differ must have been, if the step changes each by as much as it did here."""
        now, found = models.attributes(self.modules), {}
        for key, was in self.saved.attributes.items():
            start, end = self._at_start.get(key), now.get(key)
            if isinstance(was, int | float) and isinstance(end, int | float) and repr(was) != repr(end):
                found[key] = was - (end - start) if isinstance(start, int | float) and start != end else was
        return found

    def force(self, numbers: dict[str, Any]) -> None:
        owners = dict(self.modules)
        for key, value in numbers.items():
            path, _, name = key.rpartition(".")
            vars(owners[path])[name] = value


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _groups(optimizer: Optimizer) -> list[list[Tensor]]:
    return [[each for each in group["params"] if dense(each) is not None] for group in optimizer.param_groups]


def _same_shapes(optimizer: Optimizer, saved: stored.Optimizer, putting: Putting) -> bool:
    groups = _groups(optimizer)
    if [*map(len, groups)] != [*map(len, saved.groups)]:
        return False
    pairs = (pair for both in zip(groups, saved.groups, strict=True) for pair in zip(*both, strict=True))
    return all(putting.weights.get(ref.tensor, x) is x and putting.fits(x, ref) for x, ref in pairs)


def is_the_optimizer(optimizer: Optimizer, saved: stored.Optimizer, putting: Putting) -> bool:
    own = {id(weight) for group in _groups(optimizer) for weight in group}
    known = (putting.weights.get(reference.tensor) for group in saved.groups for reference in group)
    return any(id(weight) in own for weight in known) or _same_shapes(optimizer, saved, putting)


def put_weights(optimizer: Optimizer, saved: stored.Optimizer, putting: Putting) -> None:
    """Those that no module has shown."""
    if _same_shapes(optimizer, saved, putting):
        for weights, references in zip(_groups(optimizer), saved.groups, strict=True):
            for weight, reference in zip(weights, references, strict=True):
                putting.state(weight, reference)


def put_optimizer(optimizer: Optimizer, saved: stored.Optimizer, putting: Putting) -> None:
    """Just before its step, so that the rates are the recorded ones whatever a scheduler has set."""
    put_weights(optimizer, saved, putting)
    if type(optimizer).__name__ != saved.name:
        return
    groups = optimizer.param_groups
    if not _same_shapes(optimizer, saved, putting):
        # The script adds weights to it later.
        weights = [[putting.weights.get(reference.tensor) for reference in group] for group in saved.groups]
        if any(weight is None for group in weights for weight in group):
            return
        groups[:] = [groups[min(at, len(groups) - 1)] | {"params": group} for at, group in enumerate(weights)]
    for group, options, references in zip(groups, saved.options, saved.groups, strict=True):
        for key, value in putting.tensors.built(options).items():
            old = group.get(key)
            # Strings are not stored.
            if key not in _OF_THE_DEVICE and not (isinstance(value, list) and None in value):
                value = value.to(old.device) if isinstance(value, Tensor) and isinstance(old, Tensor) else value
                group[key] = tuple(value) if isinstance(old, tuple) and isinstance(value, list) else value
        on_device = group.get("fused") or group.get("capturable")
        for reference in references:
            weight = putting.weights[reference.tensor]
            state = putting.tensors.built(saved.state.get(reference.tensor, {}), weight.device)
            for key, value in state.items():
                # As `load_state_dict` places it.
                if key == "step" and isinstance(value, Tensor) and not on_device:
                    state[key] = value.cpu()
                elif isinstance(value, Tensor) and dense(weight) is not weight and value.dim():
                    state[key] = _sharded_like(weight, value)
            # In place, since an optimizer with a closure has looked it up already.
            optimizer.state[weight].clear()
            optimizer.state[weight].update(state)


def _sharded_like(weight: Tensor, values: Tensor) -> Tensor:
    whole = weight.detach().clone().to(values.dtype)
    if (part := dense(whole)) is None or part.shape != values.shape:
        return values
    part.copy_(values)
    return whole
