"""The callbacks' part of a checkpoint, and the warnings for one from which a run may not go on exactly."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import nn

from samebits.distributed import models
from samebits.errors import FormatError
from samebits.formats import schemas
from samebits.formats.documents import check_version
from samebits.integrations.feed import Feed
from samebits.mode import environment, findings, machine
from samebits.mode.rng import epochs, streams
from samebits.mode.rng.contents import generator_in
from samebits.mode.settings import current_rank
from samebits.runtime import flags, level
from samebits.tools.record import state
from samebits.version import NUMERICS_VERSION

FORMAT = "samebits-training-state"
FORMAT_VERSION = 1
State = dict[str, Any]
_LEVEL = "the level (`across`)"
# The entries of a state's setup that the bits don't depend on across hardware.
_OF_THE_MACHINE = ("torch", "the CPU thread count", "the CPU instruction set", "the GPU", "TF32")
# The entry of a state's setup that says whether batches of equal indices are told apart. States of 0.1.0 lack it.
BY_PLACE = "seeding batches by their place"


def draw_key() -> int:
    """It follows the script's seeding, alike on all ranks or not."""
    with state.unwatched():
        return int(torch.randint(2**62, (), device="cpu"))


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def describe(model: nn.Module) -> dict[str, Any]:
    """What must be the same when a run is resumed, in any framework."""
    return {
        "torch": str(torch.__version__),
        "samebits' numerics_version": NUMERICS_VERSION,
        _LEVEL: level.across() or "runs",
        "the use of `samebits run`": streams.process is not None,
        "`samebits run --reductions`": environment.reductions,
        "the CPU thread count": torch.get_num_threads(),
        "the CPU instruction set": torch.backends.cpu.get_cpu_capability(),
        "the GPU": machine.gpus()["device_name"],
        "TF32": machine.changeable()["tf32"],
        "the number of tensors that are trained": sum(weight.requires_grad for weight in model.parameters()),
    }


def obstacles(model: nn.Module) -> list[str]:
    found = []
    if path := generator_in(model, "model"):
        found.append(f"{path} is a generator, whose state is not saved. Draw from the global generators there.")
    # Two numbers have one sum in either order.
    if _world_size() > 2 and environment.reductions != "exact" and not models.any_registered():
        found.append(
            "With three or more ranks the sums of gradients can depend on buckets, which a new process lays out "
            "anew. Start the script with `samebits run`, and its exact reductions."
        )
    return found


def pack(mine: State) -> dict[str, Any]:
    """Every rank's state. All ranks must call it."""
    ranks = [mine] * _world_size()
    if len(ranks) > 1:
        with state.unwatched():
            dist.all_gather_object(ranks, mine)
    return {"format": FORMAT, "format_version": FORMAT_VERSION, "ranks": ranks}


def unpack(packed: object, fields: Mapping[str, type]) -> State | str:
    """This rank's state, or why the checkpoint has none for it."""
    if packed is None:
        return "The checkpoint was saved without samebits' callback. The next ones will have what it needs."
    try:
        if not isinstance(packed, dict) or packed.get("format") != FORMAT or not isinstance(packed.get("ranks"), list):
            raise ValueError(f'it lacks "format": "{FORMAT}" or its ranks.')
        check_version(packed, FORMAT_VERSION)
        if len(packed["ranks"]) != _world_size():
            return f"The number of ranks was {len(packed['ranks'])}, and is now {_world_size()}."
        mine = packed["ranks"][current_rank()]
        schemas.checked(mine, msgspec.defstruct("Rank", [("setup", dict), ("obstacles", list), *fields.items()]))
        epochs.checked(mine.get("datasets", {}))
    except ValueError as error:
        raise FormatError(
            f"Can't use samebits' part of the checkpoint: {error} Resume from another, or without the callback."
        ) from error
    return dict(mine)


def warn_inexact(*reasons: str) -> None:
    for reason in dict.fromkeys(reasons):
        message = f"This run may not continue as the unbroken one would. {reason}"
        findings.note("warnings", message)
        findings.warn(message)


def is_by_place(saved: State | str | None) -> bool:
    return not isinstance(saved, dict) or bool(saved["setup"].get(BY_PLACE))


def warn_if_epoch_was_frozen(saved: State, feeds: Iterable[Feed]) -> None:
    if BY_PLACE not in saved["setup"] and any(feed.leads_wrapped_dataset for feed in feeds):
        warn_inexact("A wrapped SeededDataset follows the epoch from here on, which it did not before the checkpoint.")


def check(saved: State, setup: dict[str, Any]) -> None:
    earlier = {_LEVEL: "runs"} | saved["setup"]
    if earlier[_LEVEL] == setup[_LEVEL] == "hardware" and not flags.warn_only():
        setup = {name: value for name, value in setup.items() if name not in _OF_THE_MACHINE}
    changes = [
        f"In the checkpoint {name} is {earlier[name]!r}, and now it is {value!r}."
        for name, value in setup.items()
        if earlier.get(name, value) != value
    ]
    warn_inexact(*saved["obstacles"], *changes)
