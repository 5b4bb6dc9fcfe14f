"""`assert_in_sync`."""

from torch import Tensor, nn

from samebits.distributed.collectives import is_plain
from samebits.distributed.gathering import all_gather_objects
from samebits.distributed.layout import Group, member_group, named_ranks
from samebits.distributed.shards import holdings, local
from samebits.errors import UnsupportedError
from samebits.runtime.flags import uncompiled
from samebits.tools.record import state
from samebits.tools.record.hashing import Hasher, resolved
from samebits.tools.record.memory import type_of

_MOST_SHOWN = 8
# By name: which part the rank holds, its dtype and shape, and its digest.
Inventory = dict[str, tuple[tuple[int, ...], str, int]]


@uncompiled
def assert_in_sync(model: nn.Module, group: Group | None = None, *, buffers: bool = True) -> None:
    """Check that all ranks hold the same bits, and raise on all of them if not. Only digests are sent.

    A shard of FSDP2 or of a tensor-parallel layer is compared among the ranks that hold that shard.

    Args:
        model: This rank's copy.
        group: The ranks to compare.
        buffers: Compare buffers too. Under DDP, batch norm's statistics differ from a forward pass until the next.

    Raises:
        AssertionError: Naming each tensor that drifted, and the ranks that differ from the most common value.
    """
    group = member_group(group, "assert_in_sync")
    with state.unwatched():
        inventories = all_gather_objects(_inventory(model, buffers), group)
    names = dict.fromkeys(name for inventory in inventories for name in inventory)
    faults = [fault for name in names for fault in _faults(name, inventories, group)]
    if faults:
        lines = faults[:_MOST_SHOWN] + [f"and {len(faults) - _MOST_SHOWN} more"] * (len(faults) > _MOST_SHOWN)
        raise AssertionError("\n  ".join(["The ranks' models are out of sync:", *lines]))


def digests(tensors: list[Tensor]) -> list[int]:
    """One for each tensor that holds its own values."""
    with state.unwatched():
        hasher = Hasher()
        pending = [hasher.values(tensor.detach()) for tensor in tensors if is_plain(tensor)]
        hasher.wait()
        return list(resolved(pending))


def _inventory(model: nn.Module, buffers: bool) -> Inventory:
    found, tensors = [], []
    for holding in map(local, holdings(model, "assert_in_sync", buffers)):
        tensor = holding.tensor.detach().to_dense()
        if not is_plain(tensor):
            raise UnsupportedError(
                f"assert_in_sync can't read {holding.name}, a {type(tensor).__name__} on {tensor.device}. "
                "Pass the submodules that hold plain tensors."
            )
        found.append((holding.name, holding.part, type_of(tensor.dtype, tensor.shape)))
        tensors.append(tensor)
    return {name: (part, kind, digest) for (name, part, kind), digest in zip(found, digests(tensors), strict=True)}


def _faults(name: str, inventories: list[Inventory], group: Group) -> list[str]:
    if missing := [member for member, inventory in enumerate(inventories) if name not in inventory]:
        return [f"{name} is missing on {named_ranks(group, missing)}"]
    parts: dict[tuple[int, ...], dict[tuple[str, int], list[int]]] = {}
    for member, inventory in enumerate(inventories):
        part, kind, digest = inventory[name]
        parts.setdefault(part, {}).setdefault((kind, digest), []).append(member)
    faults = []
    for versions in parts.values():
        ((usual, _), most), *others = sorted(versions.items(), key=lambda version: -len(version[1]))
        for (kind, _), members in others:
            how = "differs" if kind == usual else f"is {kind}, not {usual},"
            faults.append(f"{name} {how} on {named_ranks(group, members)}, against {named_ranks(group, most)}")
    return faults
