"""Gradient accumulation that gives the same bits on any number of ranks.

The micro-batches' gradients are added in pairs, in a tree that depends only on how many there are. Each rank takes a
run of micro-batches and adds up the subtrees that lie within it. Each then finishes the tree for some of the elements.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samebits.distributed import drift
from samebits.distributed.agreement import agree, all_gather
from samebits.distributed.call import flat_reals
from samebits.distributed.layout import Group, group_if_any, part, rank_and_size
from samebits.distributed.models import is_data_parallel
from samebits.errors import SettingError, UnsupportedError
from samebits.mode import findings
from samebits.mode.data import seed_or_default
from samebits.mode.rng import seeding, streams
from samebits.mode.settings import MAX_SEED, checked_integer
from samebits.ops._core.reference.columns import settle_nans
from samebits.runtime import generators, inspection, usage
from samebits.runtime.flags import uncompiled

_T = TypeVar("_T")
MOST_MICRO_BATCHES = 1 << 20
# Elements exchanged at a time, which bounds the scratch memory.
BUCKET = 1 << 22

_CHANGED = (
    "A micro-batch changed the model's buffers or weights, as batch norm's statistics and a moving average do. They, "
    "and whatever reads them, depend on the number of ranks. Freeze those layers, update them between steps, or use "
    "GroupNorm or LayerNorm."
)

# One for each parameter and then the loss. None where no micro-batch gave a gradient.
Totals = list[Tensor | None]


class _Subtree(NamedTuple):
    start: int
    stop: int


class _Forest(Generic[_T]):
    """The sums of consecutive subtrees. Two are added as soon as both children of a node are there."""

    def __init__(self, nodes: set[tuple[int, int, int]], add: Callable[[_T, _T], _T]) -> None:
        self.nodes, self.add = nodes, add
        self.subtrees: list[_Subtree] = []
        self.sums: list[_T] = []

    def push(self, subtree: _Subtree, value: _T) -> None:
        while self.subtrees and (self.subtrees[-1].start, *subtree) in self.nodes:
            subtree, value = _Subtree(self.subtrees.pop().start, subtree.stop), self.add(self.sums.pop(), value)
        self.subtrees.append(subtree)
        self.sums.append(value)


def _nodes(leaves: int) -> set[tuple[int, int, int]]:
    """The start, middle and stop of each. They cut as ranks do, so a power of two of ranks has one subtree each."""
    levels = (2 << level for level in range((leaves - 1).bit_length()))
    pairs = ((part(leaves, parts, at), part(leaves, parts, at + 1)) for parts in levels for at in range(0, parts, 2))
    return {(left.start, left.stop, right.stop) for left, right in pairs if left and right}


class GradientAccumulator:
    """Averages the gradients of a step's micro-batches, to bits that don't depend on the number of ranks.

    It takes the place of DDP, and like DDP it first copies rank 0's weights and buffers to the others.

    Args:
        model: A module that is not wrapped, on one device.
        micro_batches: How many make up a step, on all ranks together.
        seed: Where the micro-batches' random numbers come from. The default is the mode's seed.
        group: The ranks that share the work. The default is all, or this process alone if there is no group.
    """

    def __init__(
        self, model: nn.Module, micro_batches: int, *, seed: int | None = None, group: Group | None = None
    ) -> None:
        _check_model(model)
        self._model, self._seed = model, seed_or_default(seed, "GradientAccumulator()")
        self._count = checked_integer("micro_batches", micro_batches, 1, MOST_MICRO_BATCHES)
        self._group = group_if_any(group, "GradientAccumulator")
        self._rank, self._ranks = rank_and_size(self._group)
        self._nodes, self._steps, self._warned = _nodes(self._count), 0, False
        self._subtrees = [self._subtrees_of(rank) for rank in range(self._ranks)]
        if self._group is not None:
            tensors = [*model.parameters(), *model.buffers()]
            self._agree("GradientAccumulator", tensors)
            for tensor in tensors:
                values = tensor.detach().contiguous()
                dist.broadcast(values, group=self._group, group_src=0)
                tensor.detach().copy_(values)

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters()).device

    @uncompiled
    def backward(self, loss_of: Callable[[_T], Tensor], batches: Iterator[_T], *, step: int) -> Tensor:
        """Run this rank's share of a step, and set every `.grad` to the mean over all micro-batches.

        Args:
            loss_of: Runs the model on one micro-batch and returns its loss.
            batches: An iterator over this rank's micro-batches, as a loader with a `MicroBatchSampler` gives.
            step: The step's number from the start of training. With the seed, it decides the random numbers.

        Returns:
            The mean loss in float32, the same on every rank.
        """
        step = checked_integer("step", step, 0, 2**63 - 1)
        if not isinstance(batches, Iterator):
            raise TypeError(f"batches is a {type(batches).__name__}. Pass iter(loader), made once for each epoch.")
        # A model is often made ready in eval mode.
        _check_norms(self._model)
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        before = self._marks()
        forest = _Forest(self._nodes, _add_totals)
        with ExitStack() as undo:
            # What the script draws between steps must not depend on which micro-batches this rank ran.
            undo.callback(generators.save_gpu_generators())
            undo.callback(seeding.save_cpu())
            for index in part(self._count, self._ranks, self._rank):
                forest.push(_Subtree(index, index + 1), self._micro_batch(loss_of, batches, step, index, weights))
        if before != self._marks():
            self._warned = True
            findings.note("warnings", _CHANGED)
            findings.warn(_CHANGED)
        self._steps += 1
        loss = torch.zeros((), dtype=torch.float32, device=self._device)
        with torch.no_grad():
            self._agree(f"GradientAccumulator.backward at step {step}", weights)
            *gradients, mean = self._means(forest.sums, [*weights, loss])
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        usage.count("accumulate", "tree")
        assert mean is not None
        return mean

    def _marks(self) -> list[object]:
        """What changes with the model's state. A write through `.data` shows only in the values."""
        if self._warned:
            return []
        buffers, weights = (
            [tensor for tensor in each if not nn.parameter.is_lazy(tensor)]
            for each in (self._model.buffers(), self._model.parameters())
        )
        # Weights are large and seldom written, so they are read in the first, second, fourth... step only.
        read = buffers if self._steps & (self._steps + 1) else buffers + weights
        versions = [(id(tensor), tensor._version) for tensor in buffers + weights if not tensor.is_inference()]
        return [versions, drift.digests(read)]

    def _micro_batch(
        self, loss_of: Callable[[_T], Tensor], batches: Iterator[_T], step: int, index: int, weights: list[nn.Parameter]
    ) -> Totals:
        # Loading has random numbers of its own, since a loader draws more of them for the first batch that it gives.
        with _seeded(self._device, "batch", self._seed, step, index):
            try:
                batch = next(batches)
            except StopIteration:
                raise SettingError(
                    f"batches ran out at micro-batch {index} of step {step}. Give the sampler the same "
                    f"micro_batches={self._count}, and begin a new epoch after sampler.steps steps."
                ) from None
        for weight in weights:
            weight.grad = None
        with _seeded(self._device, "micro-batch", self._seed, step, index):
            loss = loss_of(batch)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
                raise TypeError(f"loss_of returned {found}. It must return the loss, a tensor with one element.")
            loss.backward()
        totals: Totals = []
        for weight in weights:
            gradient, weight.grad = weight.grad, None
            totals.append(None if gradient is None else flat_reals(gradient.to_dense()).to(_wide(weight)))
        return [*totals, loss.detach().float().view(1).to(self._device)]

    def _means(self, sums: list[Totals], like: list[Tensor]) -> Totals:
        present = [any(totals[at] is not None for totals in sums) for at in range(len(like))]
        if self._group is not None:
            flags = torch.tensor(present, dtype=torch.int32, device=self._device)
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
            present = flags.tolist()
        means: Totals = [None] * len(like)
        for bucket in _buckets(like, present):
            first, sizes = like[bucket[0]], [_size(like[at]) for at in bucket]
            width = -(-sum(sizes) // self._ranks)
            # Adding -0 changes nothing, so it stands for a gradient that isn't there.
            rows = first.new_full((len(sums), self._ranks * width), -0.0, dtype=_wide(first))
            for row, totals in zip(rows, sums, strict=True):
                for at, place in zip(bucket, row[: sum(sizes)].split(sizes), strict=True):
                    if (total := totals[at]) is not None:
                        place.copy_(total)
                    totals[at] = None
            whole = self._finish(rows, width, first.dtype.to_real())
            for at, values in zip(bucket, whole[: sum(sizes)].split(sizes), strict=True):
                mean = means[at] = torch.empty_like(like[at])
                reals = torch.view_as_real(mean) if mean.is_complex() else mean
                reals.copy_(values.view(reals.shape))
        return means

    def _finish(self, rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """The mean of the whole tree, from a row for each of this rank's subtrees."""
        subtrees = [subtree for each in self._subtrees for subtree in each]
        if self._group is not None:
            sent = rows.view(len(rows), self._ranks, width).transpose(0, 1).reshape(self._ranks * len(rows), width)
            counts, rows = [len(each) for each in self._subtrees], rows.new_empty(len(subtrees), width)
            dist.all_to_all_single(rows, sent.contiguous(), counts, [counts[self._rank]] * self._ranks, self._group)
        forest = _Forest[Tensor](self._nodes, torch.add)
        for subtree, row in zip(subtrees, rows, strict=True):
            forest.push(subtree, row)
        mine = settle_nans((forest.sums[0] / self._count).to(dtype))
        if self._group is None:
            return mine
        whole = mine.new_empty(self._ranks * width)
        all_gather(whole, mine, group=self._group)
        return whole

    def _subtrees_of(self, rank: int) -> list[_Subtree]:
        forest = _Forest[None](self._nodes, lambda *_: None)
        for index in part(self._count, self._ranks, rank):
            forest.push(_Subtree(index, index + 1), None)
        return forest.subtrees

    def _agree(self, what: str, tensors: list[Any]) -> None:
        if self._group is not None:
            shapes = streams.derive([(tensor.dtype, *tensor.shape) for tensor in tensors]) % 2**32
            text = f"{what} with {self._count} micro-batches, seed {self._seed}, {len(tensors)} tensors ({shapes:08x})"
            agree(text, self._group, self._device)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"GradientAccumulator takes a torch.nn.Module, not a {type(model).__name__}.")
    for name, module in model.named_modules(prefix="model"):
        if is_data_parallel(module) or any(map(inspection.is_wrapper, module.parameters(recurse=False))):
            raise UnsupportedError(
                f"{name} is a {type(module).__name__} that reduces or shards its own gradients. "
                "GradientAccumulator takes the place of DDP and FSDP: give it the plain model."
            )
    _check_norms(model)
    if len(devices := {str(weight.device) for weight in model.parameters()}) != 1:
        raise UnsupportedError(f"The model's parameters are on {sorted(devices)}. They must be on exactly one device.")


def _check_norms(model: nn.Module) -> None:
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            raise UnsupportedError(
                f"{name} is a SyncBatchNorm, whose statistics come from as many micro-batches as there are ranks. "
                "Freeze it with eval(), or use GroupNorm or LayerNorm."
            )


def _add_totals(left: Totals, right: Totals) -> Totals:
    for at, (a, b) in enumerate(zip(left, right, strict=True)):
        # Not in place, since two parameters' gradients can share memory.
        left[at], right[at] = b if a is None else a if b is None else a + b, None
    return left


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype.to_real(), torch.float32)


def _size(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def _buckets(tensors: list[Tensor], present: list[bool]) -> Iterator[list[int]]:
    filling: dict[torch.dtype, list[int]] = {}
    sizes: dict[torch.dtype, int] = {}
    for at, tensor in enumerate(tensors):
        if present[at]:
            filling.setdefault(tensor.dtype, []).append(at)
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + _size(tensor)
            if sizes[tensor.dtype] >= BUCKET:
                del sizes[tensor.dtype]
                yield filling.pop(tensor.dtype)
    yield from filling.values()


@contextmanager
def _seeded(device: torch.device, *parts: object) -> Iterator[None]:
    key = streams.derive(*parts)
    # `seed_all` takes milliseconds to queue seeds for kinds of device that are not in use.
    (seeding.seed_cpu if device.type in ("cpu", "cuda") else seeding.seed_all)(key & MAX_SEED)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(key & MAX_SEED)
    with streams.using(key):
        yield
