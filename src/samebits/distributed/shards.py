"""Which part of a model's tensor a rank holds: for tensor-parallel layers and for DTensors."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from samebits.distributed.layout import Group, group_named, member_group, part
from samebits.errors import SettingError


class ShardedModule(nn.Module):
    """A layer of which each rank keeps a run of rows or columns."""

    # The names of the parameters that are cut. The others are whole on every rank.
    _cut: tuple[str, ...] = ("weight",)

    def __init__(self, size: int, group: Group | None) -> None:
        super().__init__()
        # A name, unlike a group, lets the layer be copied, pickled and digested.
        self._group_name = member_group(group, type(self).__name__).group_name
        self.shard = own_part(size, self.group, type(self).__name__)

    @property
    def group(self) -> Group:
        return group_named(self._group_name)

    def _keep(self, whole: Tensor, dim: int | None) -> nn.Parameter:
        values = whole.detach() if dim is None else whole.detach().narrow(dim, self.shard.start, len(self.shard))
        return nn.Parameter(values.contiguous().clone(), whole.requires_grad)


def own_part(size: int, group: Group, caller: str) -> range:
    if size < group.size():
        raise SettingError(f"{caller} can't share {size} rows or columns among {group.size()} ranks. Use fewer ranks.")
    return part(size, group.size(), group.rank())


class Holding(NamedTuple):
    name: str
    tensor: Tensor
    # The groups whose ranks hold the other parts.
    across: tuple[Group, ...]

    @property
    def part(self) -> tuple[int, ...]:
        """Ranks with the same one should hold the same values."""
        return tuple(group.rank() for group in self.across)


def holdings(model: nn.Module, caller: str, buffers: bool = False) -> Iterator[Holding]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes a torch.nn.Module, not a {type(model).__name__}. Pass the model itself.")
    cut = {
        id(getattr(module, name)): module.group
        for module in model.modules()
        if isinstance(module, ShardedModule)
        for name in module._cut
    }
    for name, tensor in (*model.named_parameters(), *(model.named_buffers() if buffers else ())):
        yield Holding(name, tensor, (cut[id(tensor)],) if id(tensor) in cut else ())


def local(holding: Holding) -> Holding:
    """A DTensor as the plain tensor on this rank."""
    if not isinstance(holding.tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return holding
    tensor: Any = holding.tensor
    dims = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return Holding(holding.name, tensor.to_local(), (*holding.across, *map(tensor.device_mesh.get_group, dims)))
