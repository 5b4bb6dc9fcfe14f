"""What has entered the step that is under way, and how it becomes a snapshot."""

import os
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from samebits.formats import snapshot as stored
from samebits.formats.snapshot import ABSENT, Tree
from samebits.launcher import handover
from samebits.mode import environment
from samebits.runtime import level
from samebits.tools.record import source
from samebits.tools.record.places import Place
from samebits.tools.record.snapshots import randomness, trees
from samebits.tools.record.snapshots.boundary import Arguments, Site
from samebits.tools.record.snapshots.models import Held
from samebits.tools.record.snapshots.trees import Keeping, Table, dense

_IN_PLACE = tuple(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"))


class Call(NamedTuple):
    name: str
    site: Site
    model: int | None
    arguments: Tree
    generators: dict[str, Any] | None


class Batch(NamedTuple):
    value: Tree
    generators: dict[str, Any]
    # How many steps had ended when it was loaded.
    loaded: int


def text_of(place: Place | None) -> str:
    return "" if place is None else source.text(place.file, place.line).strip()


def operands(name: str, arguments: Arguments) -> Arguments:
    """Without what the function writes to."""
    args, kwargs = arguments
    writes = name in (*_IN_PLACE, "__setitem__") or (name.endswith("_") and not name.endswith("__"))
    return (..., *args[1:]) if writes else args, {key: value for key, value in kwargs.items() if key != "out"}


def weights_of(optimizer: Optimizer | None) -> list[Tensor]:
    return [] if optimizer is None else [weight for group in optimizer.param_groups for weight in group["params"]]


def world_size() -> int:
    group = torch.distributed
    return group.get_world_size() if group.is_available() and group.is_initialized() else 1


class Tape:
    def __init__(self, first_event: int, generators: dict[str, Any] | None, copy_all: bool) -> None:
        self.first_event, self.generators = first_event, generators
        self.keeping = Keeping(copy_all)
        self.calls: list[Call] = []
        self.models: dict[int, Held] = {}
        # What each backward pass began from, and its value before any scaling.
        self.losses: list[Tensor] = []
        self.unscaled: list[Tensor] = []
        self.outputs: dict[int, Tensor] = {}
        self.loss_place: Place | None = None
        self.scaler: Any = None
        # The weights that had no gradient before the first backward pass.
        self.cleared: list[Tensor] = []
        self.overflowed = False

    def gradients(self, optimizer: Optimizer | None) -> dict[int, tuple[Tensor, Tensor]]:
        """Each with its weight, by that one's id. Other weights may hold what is left of another optimizer's step."""
        weights = [*weights_of(optimizer), *self.cleared]
        if optimizer is None:
            weights += [weight for held in self.models.values() for weight in held.weights.values()]
            weights += [kept.weight for kept in self.keeping.kept if kept.weight is not None]
        return {id(each): (each, each.grad) for each in weights if each.is_leaf and each.grad is not None}

    def batches(self, loaded: dict[str, deque[Batch]], steps: int) -> list[tuple[str, Batch]]:
        """A framework may load ahead, so the step's first batch is told by its values, where those reach a module."""
        first = next((call for call in self.calls if call.model is not None), None)
        given = [] if first is None else [kept.read().cpu() for kept in trees.kept_in(first.arguments)]

        def shared(batch: Batch) -> int:
            own = [kept.read().cpu() for kept in trees.kept_in(batch.value)]
            return sum(any(_equal(tensor, each) for each in given) for tensor in own)

        chosen: list[tuple[str, Batch]] = []
        for loader, last in loaded.items():
            scores = [(shared(batch), batch.loaded == steps, -at) for at, batch in enumerate(last)]
            if any((best := max(scores))[:2]):
                chosen += [(loader, batch) for batch in list(last)[-best[2] :]]
        return chosen

    def describe(self, optimizer: Optimizer | None, batches: list[tuple[str, Batch]]) -> tuple[dict[str, Any], Table]:
        """The snapshot's fields that hold the step's state and digests, and its tensors."""
        table, now, finite = Table(), Keeping(), all(map(trees.is_finite, self.losses))

        def generators(name: str, states: dict[str, Any] | None) -> Tree:
            return None if states is None else table.tree(name, now.tree(randomness.as_nest(states), strings=True))

        def call(at: int, each: Call) -> stored.Call:
            place, texts = each.site.place, (text_of(each.site.place), text_of(each.site.caller))
            trees = table.tree(f"call{at}", each.arguments), generators(f"call{at}/generators", each.generators)
            return stored.Call(each.name, place.file, place.line, *texts, each.model, *trees)

        fields: dict[str, Any] = {
            "models": [held.describe(table, f"model{at}") for at, held in enumerate(self.models.values())],
            "calls": [call(at, each) for at, each in enumerate(self.calls)],
            "batches": [
                stored.Batch(name, table.tree(f"batch{at}", b.value), generators(f"batch{at}/generators", b.generators))
                for at, (name, b) in enumerate(batches)
            ],
            "generators": generators("generators", self.generators),
            "optimizer": None if optimizer is None else _describe_optimizer(optimizer, table),
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "losses": [trees.digest_of(loss) for loss in self.losses],
            "outputs": {str(at): trees.digest_of(each) for at, each in self.outputs.items() if not finite},
            "gradients": {
                name: trees.digest_of(gradient)
                for weight, gradient in self.gradients(optimizer).values()
                if (name := table.name_of(weight)) is not None
            },
        }
        return fields, table


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and trees.digest_of(a) == trees.digest_of(b)


def _describe_optimizer(optimizer: Optimizer, table: Table) -> stored.Optimizer:
    def tree(name: str, value: object) -> dict[str, Tree]:
        # Of a sharded tensor, this rank's part.
        local = {key: item if dense(item) is None else dense(item) for key, item in dict(value).items()}  # type: ignore[call-overload]
        found: dict[str, Tree] = table.tree(name, Keeping().tree(local, copy=False))
        return {} if found is ABSENT else found

    groups, options, state = [], [], {}
    for at, group in enumerate(optimizer.param_groups):
        weights = [(weight, plain) for weight in group["params"] if (plain := dense(weight)) is not None]
        groups.append([table.add(f"group{at}/{n}", plain, weight) for n, (weight, plain) in enumerate(weights)])
        options.append(tree(f"options{at}", {key: value for key, value in group.items() if key != "params"}))
        for (weight, _), reference in zip(weights, groups[-1], strict=True):
            if weight in optimizer.state:
                state[reference.tensor] = tree(f"state/{reference.tensor}", optimizer.state[weight])
    return stored.Optimizer(type(optimizer).__name__, groups, options, state)


def settings() -> dict[str, Any]:
    """The snapshot's fields that say how to start the script again."""
    launcher = None
    if handover.RUN in os.environ:
        run = handover.Run.load(os.environ[handover.RUN])
        taken = {name: getattr(run.settings, name) for name in stored.Launcher.__struct_fields__ if name != "packages"}
        launcher = stored.Launcher(**taken, packages=list(run.own_packages))
    return {
        "launcher": launcher,
        "across": level.across(),
        "threads": torch.get_num_threads(),
        "hash_seed": environment.hash_seed(),
        "variables": environment.recorded(),
    }
