"""Holds a model from its first call in a step. Only what may change before the optimizer's step is copied."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from samebits.formats.snapshot import Model, Reference
from samebits.runtime import inspection, snapshots
from samebits.tools.record.digesting import digest
from samebits.tools.record.snapshots import trees
from samebits.tools.record.snapshots.trees import Table, dense

# Batch norm changes its statistics with no sign of it, so small buffers are always copied.
_SMALL_BUFFER_BYTES = 64 * 2**10
# In its first steps a model is watched for changes through `.data`, which leave no sign either.
_FIRST_STEPS = 2
_SAMPLE = 4096
MOST_COPIED_BYTES = 2**30


@dataclass
class Habits:
    """What is known of a model from earlier steps. It holds no tensor, so the script can still free the model."""

    steps: int = 0
    # The weights and buffers that changed before the gradients were used, with no sign and with one.
    changed_unseen: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    usual: dict[str, float] = field(default_factory=dict)


def members(modules: list[tuple[str, nn.Module]]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights and the buffers, under each of their names."""
    found: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}
    for path, module in modules:
        for table, into in zip(snapshots.tables_of(module), found, strict=True):
            for name, tensor in table.items():
                if tensor is not None:
                    into[f"{path}.{name}" if path else name] = tensor
    return found


def attributes(modules: list[tuple[str, nn.Module]]) -> dict[str, bool | int | float | str]:
    found: dict[str, bool | int | float | str] = {}
    for path, module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            continue
        of_torch = type(module).__module__.startswith("torch.")
        for name, value in vars(module).items():
            if name != "training" and not (of_torch and name.startswith("_")):
                if isinstance(value, Tensor):
                    found[f"{path}.{name}"] = trees.digest_of(value)
                elif isinstance(value, float) or (type(value) in (bool, int) and abs(value) < 2**63):
                    found[f"{path}.{name}"] = float(value) if isinstance(value, float) else value
    return found


def first_output(output: object) -> Tensor | None:
    """The first that holds more than one real number, as the logits beside a loss do."""
    leaves = [output] if isinstance(output, Tensor) else inspection.tensors_among(output)
    real = (each for each in leaves if dense(each) is each and each.is_floating_point() and each.element_size() > 1)
    return next((each for each in real if each.numel() > 1), None)


def sample_of(output: object) -> Tensor | None:
    """A copy of some values from all over a model's output. Holding all of it would keep its memory in use."""
    if (tensor := first_output(output)) is None or tensor.grad_fn is None:
        return None
    each = max(round(_SAMPLE ** (1 / tensor.dim())), 2)
    return tensor.detach()[tuple(slice(None, None, -(-size // each)) for size in tensor.shape)].clone()


def size_of(tensor: Tensor) -> Tensor:
    """The root mean square. Only float16 needs a wider sum, for which a CPU would copy the tensor."""
    wide = torch.float32 if tensor.dtype == torch.float16 else None
    size: Tensor = torch.linalg.vector_norm(tensor.detach(), dtype=wide) / math.sqrt(tensor.numel())
    return size


class Held:
    def __init__(self, root: nn.Module, habits: Habits, wanted: bool) -> None:
        """`wanted` says that this step is sure to be saved."""
        self.root, self.habits = root, habits
        self.modules = list(root.named_modules())
        self._training = [module.training for _, module in self.modules]
        self.weights, self._buffers = members(self.modules)
        self._frozen = [name for name, weight in self.weights.items() if not weight.requires_grad]
        self._tensors = {
            name: plain for name, each in (self.weights | self._buffers).items() if (plain := dense(each)) is not None
        }
        self._small: dict[tuple[object, object], dict[str, Tensor]] = {}
        for name in self._buffers:
            if (buffer := self._tensors.get(name)) is not None and buffer.nbytes <= _SMALL_BUFFER_BYTES:
                self._small.setdefault((buffer.device, buffer.dtype), {})[name] = self._tensors.pop(name).detach()
        # One launch for each kind, and not one for each buffer.
        self._flat = [torch.cat([each.reshape(-1) for each in group.values()]) for group in self._small.values()]
        self._versions = [snapshots.version_of(each) for each in self._tensors.values()]
        self._digests: dict[str, str] = {}
        copied = (habits.changed | habits.changed_unseen) & self._tensors.keys()
        if wanted or habits.steps < _FIRST_STEPS:
            self._digests = {name: digest(each.detach()) for name, each in self._tensors.items()}
            if sum(each.nbytes for each in self._tensors.values()) <= MOST_COPIED_BYTES:
                copied = set(self._tensors)
        self._copies = {name: trees.to_host(self._tensors[name], wait=bool(self._digests)) for name in copied}
        self.sizes: list[tuple[str, Tensor]] = []

    def settle(self) -> None:
        """Find what the step has changed so far."""
        habits, pairs = self.habits, zip(self._tensors.items(), self._versions, strict=True)
        habits.steps += 1
        habits.changed = {name for (name, each), version in pairs if snapshots.version_of(each) != version}
        if self._digests:
            now = {name: digest(each.detach()) for name, each in self._tensors.items()}
            habits.changed_unseen = {name for name in now if now[name] != self._digests[name]} - habits.changed

    def learn_sizes(self) -> None:
        usual: dict[str, float] = {}
        for (path, _), size in zip(self.sizes, trees.numbers_of([size for _, size in self.sizes]), strict=True):
            usual[path] = max(size, usual.get(path, 0.0))
        self.habits.usual = usual or self.habits.usual

    def describe(self, table: Table, prefix: str) -> Model:
        for device in {self._tensors[name].device for name in self._copies}:
            trees.wait_for(device)
        start = self._tensors | self._copies
        for group, flat in zip(self._small.values(), self._flat, strict=True):
            parts = flat.split([each.numel() for each in group.values()])
            start |= {name: part.view(each.shape) for (name, each), part in zip(group.items(), parts, strict=True)}

        def stored(named: dict[str, Tensor]) -> dict[str, Reference]:
            # A lazy module has made its weights since.
            values = {name: start[name] if name in start else dense(each) for name, each in named.items()}
            return {name: table.add(f"{prefix}/{name}", x, named[name]) for name, x in values.items() if x is not None}

        return Model(
            name=type(self.root).__name__,
            weights=stored(self.weights),
            buffers=stored(self._buffers),
            evaluating=[path for (path, _), on in zip(self.modules, self._training, strict=True) if not on],
            frozen=self._frozen,
            late=sorted((self.habits.changed | self.habits.changed_unseen) & self._tensors.keys() - set(self._copies)),
            attributes=attributes(self.modules),
            usual=self.habits.usual,
        )
