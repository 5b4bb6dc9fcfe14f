"""What the callbacks share: the mode, the report and trace of one training run, and its part of a checkpoint."""

import atexit
import base64
import io
import os
import pickle
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samebits.distributed import models
from samebits.errors import FormatError, SamebitsError, SettingError
from samebits.integrations import inspection
from samebits.mode import findings, machine, stack, streams
from samebits.mode.checkpoint import rng_state, set_rng_state
from samebits.mode.reporting import Reporter
from samebits.mode.settings import Settings, current_rank
from samebits.recorder import plan, start, state
from samebits.report import check_version
from samebits.version import NUMERICS_VERSION

FORMAT = "samebits-training-state"
FORMAT_VERSION = 1
Folder = str | os.PathLike[str]
State = dict[str, Any]
_FIELDS = {"key": int, "step": int, "rng": dict, "setup": dict, "obstacles": list, "positions": list, "loop": dict}
_MOST_BYTES = 2**30


def check_options(run_dir: Folder | None, digests: bool) -> str | None:
    if digests not in (True, False):
        raise TypeError(f"digests must be True or False, not {digests!r}.")
    return Settings(run_dir=run_dir).checked().run_dir  # type: ignore[arg-type]


def enter_mode(seed: int, reseed: bool) -> None:
    """As `set_seed`, which may have been called already."""
    outer = stack.settings() or Settings()
    stack.enter(Settings(seed, True, outer.warn_only, outer.fill_memory).checked(), lasting=True, seed=reseed)


def warn_if_drawn_unseeded() -> None:
    """A callback is usually made after the model, which is too late for its first weights."""
    seed = torch.initial_seed()
    # torch starts from 64 random bits, and people choose smaller seeds.
    if stack.settings() is None and seed >= 2**32:
        fresh = torch.Generator().manual_seed(seed)
        if not torch.equal(fresh.get_state(), torch.get_rng_state()):
            findings.warn(
                "torch drew random numbers before it had a seed, so the model's first weights may differ from run to "
                "run. Call samebits.set_seed() at the top of the script."
            )


def draw_key() -> int:
    """For the run's data. It follows the script's seeding, alike on all ranks or not."""
    return int(torch.randint(2**62, (), device="cpu"))


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _setup() -> dict[str, Any]:
    return {
        "torch": str(torch.__version__),
        "samebits' numerics_version": NUMERICS_VERSION,
        "the CPU thread count": torch.get_num_threads(),
        "the CPU instruction set": torch.backends.cpu.get_cpu_capability(),
        "the GPU": machine.gpus()["device_name"],
    }


def snapshot(model: nn.Module, setup: dict[str, Any], obstacles: list[str], **fields: Any) -> State:
    """This rank's state. `setup` must match when it is resumed, and `obstacles` are reported then."""
    with state.unwatched():
        obstacles = obstacles + [
            f"{path} is a generator that is not saved. Draw from the global generators there."
            for path in inspection.generators_in(model, "model", getattr(model, "_trainer", None))
        ]
        # Two numbers have one sum in either order.
        if _world_size() > 2 and streams.process is None and not models.any_registered():
            obstacles.append(
                "With three or more ranks the sums of gradients can depend on buckets, which a new process lays out "
                "anew. Start the script with `samebits run`."
            )
        return {"rng": rng_state(), "setup": _setup() | setup, "obstacles": obstacles, **fields}


def pack(mine: State) -> dict[str, Any]:
    """Every rank's state, as values that JSON holds. All ranks must call it."""
    with state.unwatched():
        buffer = io.BytesIO()
        torch.save(mine, buffer)
        ranks = [base64.b64encode(zlib.compress(buffer.getvalue(), 1)).decode()] * _world_size()
        if len(ranks) > 1:
            dist.all_gather_object(ranks, ranks[0])
    return {"format": FORMAT, "format_version": FORMAT_VERSION, "ranks": ranks}


def unpack(packed: object) -> State | None:
    """This rank's state. If the checkpoint has none for it, warn and give None."""
    if packed is None:
        warn_inexact(["The checkpoint was saved without samebits' callback, so it lacks the state of the data."])
        return None
    try:
        if not isinstance(packed, dict) or packed.get("format") != FORMAT or not isinstance(packed.get("ranks"), list):
            raise ValueError(f'it lacks "format": "{FORMAT}" or its ranks.')
        check_version(packed, FORMAT_VERSION)
        if len(packed["ranks"]) != _world_size():
            warn_inexact([f"The number of ranks was {len(packed['ranks'])}, and is now {_world_size()}."])
            return None
        data = zlib.decompressobj().decompress(base64.b64decode(packed["ranks"][current_rank()]), _MOST_BYTES)
        with state.unwatched():
            mine = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        for name, kind in _FIELDS.items():
            if not isinstance(mine, dict) or not isinstance(mine.get(name), kind):
                raise ValueError(f"it lacks {name!r}.")
    except (ValueError, TypeError, RuntimeError, OSError, EOFError, zlib.error, pickle.UnpicklingError) as error:
        raise FormatError(
            f"Can't use samebits' part of the checkpoint: {error} Resume from another, or without the callback."
        ) from error
    return dict(mine)


def warn_inexact(reasons: Iterable[str]) -> None:
    for reason in dict.fromkeys(reasons):
        message = f"This run may not continue as the unbroken one would. {reason}"
        findings.note("warnings", message)
        if _open is None:
            _unlisted.append(message)
        findings.warn(message)


def check(saved: State, setup: dict[str, Any]) -> None:
    changes = [
        f"In the checkpoint {name} is {saved['setup'][name]!r}, and now it is {value!r}."
        for name, value in (_setup() | setup).items()
        if saved["setup"].get(name, value) != value
    ]
    warn_inexact([*saved["obstacles"], *changes])


def restore_generators(saved: State) -> None:
    try:
        set_rng_state(saved["rng"])
    except FormatError as error:
        # Moving a run to other hardware is no mistake.
        warn_inexact([str(error)])


_open: ExitStack | None = None
# Warnings from loading a checkpoint, which comes before the report's folder is known.
_unlisted: list[str] = []


def begin(folder: Folder, digests: bool, resumed_at: int | None) -> None:
    """Start the report and the trace. A resumed run gets a folder of its own, and leaves the earlier run's alone."""
    global _open
    end(failed=True)
    if "://" in os.fspath(folder):
        raise SettingError(f"Can't write the report in {os.fspath(folder)!r}. Give the callback a local run_dir.")
    path = Path(folder) if resumed_at is None else Path(folder) / f"from-step-{resumed_at}"
    with ExitStack() as opened:
        settings = stack.settings() or Settings()
        opened.callback(Reporter(settings._replace(run_dir=str(path))).close)
        # A recording that is under way covers the run already.
        if digests and state.session is None:
            opened.enter_context(start.recording(plan.Plan(str(path), *plan.window("step", None))))
        _open = opened.pop_all()
    while _unlisted:
        findings.note("warnings", _unlisted.pop())
    if resumed_at is not None:
        # The framework loaded these before, or out of the recorder's sight. `diff` aligns the runs by these notes.
        for part in ("model", "optimizer", "scheduler"):
            state.note("load_state_dict", state.asker(), part)


def end(failed: bool = False) -> None:
    global _open
    opened, _open = _open, None
    if opened is not None and failed:
        error = SamebitsError("The run did not reach its end.")
        opened.__exit__(type(error), error, None)
    elif opened is not None:
        opened.close()


# transformers' Trainer tells its callbacks of no exception.
atexit.register(end, failed=True)
