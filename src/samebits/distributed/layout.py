"""Who holds what: groups, and the cutting of a range into one part for each rank."""

from functools import cache
from typing import TypeAlias

import torch
import torch.distributed as dist

from samebits.errors import SettingError
from samebits.runtime import private

Group: TypeAlias = dist.ProcessGroup


def part(size: int, parts: int, number: int) -> range:
    """One of `parts` ranges that differ in length by one at most. Twice as many parts cut each of them in two."""
    return range(size * number // parts, size * (number + 1) // parts)


@cache
def check_release() -> None:
    private.require("Reducing across ranks", private.RANKS)


def member_group(group: Group | None, caller: str) -> Group:
    """The group, or the default one. This process must be in it."""
    check_release()
    if not dist.is_initialized():
        raise SettingError(f"{caller} needs a process group. Call torch.distributed.init_process_group() first.")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, Group):
        raise SettingError(f"{caller} got the group {group!r}. Pass one that rank {dist.get_rank()} is a member of.")
    return group


def group_if_any(group: Group | None, caller: str) -> Group | None:
    """For what also works in a lone process, which has no group."""
    return None if group is None and not dist.is_initialized() else member_group(group, caller)


def group_named(name: str) -> Group:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type, attr-defined]


def rank_and_size(group: Group | None) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())


def backend_name(group: Group, device: torch.device) -> str:
    return str(group._get_backend(device).name())


def is_nccl(group: Group, device: torch.device) -> bool:
    """PyTorch has several backends over NCCL: "nccl", "nccl2", "nccl-lazy", and those of torchcomms."""
    return backend_name(group, device).lower().startswith(("nccl", "rccl"))


def named_ranks(group: Group, members: list[int]) -> str:
    """Members of a group by their global ranks, as logs know them."""
    ranks = [str(dist.get_global_rank(group, member)) for member in members[:8]]
    return f"rank{'s' * (len(members) > 1)} {', '.join(ranks)}{', ...' * (len(members) > 8)}"
