"""Checks that all ranks make the same call, before data moves. Left to them, gloo aborts and NCCL hangs or misreads."""

import torch
import torch.distributed as dist

from samebits.distributed.layout import Group, backend_name, named_ranks
from samebits.errors import SamebitsError
from samebits.mode.rng.streams import derive

WIDTH = 256
_REMEDY = "Every rank must make the same calls in the same order, with one shape and dtype."

all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def encoded(text: str) -> bytes:
    data = text.encode()
    if len(data) > WIDTH:
        data = data[: WIDTH - 40] + f"... {derive(text):x}".encode()
    return data.ljust(WIDTH)


def compare(data: bytes, group: Group) -> None:
    """Raise unless the ranks' texts, which follow one another, are all the same."""
    if data == data[:WIDTH] * group.size():
        return
    members: dict[str, list[int]] = {}
    for member in range(group.size()):
        members.setdefault(data[member * WIDTH :][:WIDTH].decode(errors="replace").rstrip(), []).append(member)
    calls = "; ".join(f"{named_ranks(group, ranks)}: {text}" for text, ranks in list(members.items())[:8])
    raise MismatchError(f"The ranks made different calls. {calls}. {_REMEDY}")


class MismatchError(SamebitsError):
    """Every rank raises it at the same point, so the group can still be used."""


def agree(text: str, group: Group, device: torch.device, async_op: bool = False) -> None:
    """Compare by a collective. With NCCL the GPU compares, so that the host need not wait."""
    if device.type != "cpu" and backend_name(group, device) != "gloo":
        agree_on_device(text, group, device, async_op)
        return
    texts = torch.empty(group.size() * WIDTH, dtype=torch.uint8, device=device)
    mine = torch.frombuffer(bytearray(encoded(text)), dtype=torch.uint8).to(device)
    finish(all_gather(texts, mine, group=group, async_op=async_op))
    compare(texts.cpu().numpy().tobytes(), group)


def agree_on_device(text: str, group: Group, device: torch.device, async_op: bool) -> None:
    key = derive(text) >> 65
    keys = torch.full((group.size(),), key, dtype=torch.int64, device=device)
    finish(all_gather(keys, keys[group.rank() :][:1], group=group, async_op=async_op))
    # CUDA takes a message of under 255 characters.
    torch._assert_async(
        (keys == key).all(), f"samebits: the ranks made different calls. This one: {text[:90]}. {_REMEDY}"
    )


def finish(work: dist.Work | None) -> None:
    """On a GPU this only orders the current stream after the work."""
    if work is not None:
        work.wait()
