"""Generator state for checkpoints. docs/reference/formats.md describes it."""

import random
import reprlib
from collections.abc import Mapping
from types import NoneType
from typing import Any

import numpy as np
import torch

from samebits.errors import FormatError
from samebits.mode import findings
from samebits.mode.rng import epochs, seeding, streams
from samebits.mode.settings import current_rank
from samebits.runtime import generators

FORMAT = "samebits-rng-state"
FORMAT_VERSION = 1
_FIELDS: dict[str, tuple[type, ...]] = {
    "rank": (int,),
    "python": (Mapping,),
    "numpy": (Mapping,),
    "torch": (torch.Tensor,),
    "gpus": (Mapping,),
    "streams": (Mapping, NoneType),
}
_MAX_DEPTH = 4
_MOST_WORDS = 4096
# NumPy would take any position, and then read outside the generator's table.
_LAST_POSITIONS = {"pos": 624, "buffer_pos": 4}


def rng_state() -> dict[str, Any]:
    """The state of the global generators of Python, NumPy, torch and every GPU. It starts CUDA if there is a GPU.

    It holds only tensors and plain values, so `torch.load(..., weights_only=True)` accepts it.
    """
    version, words, gauss = random.getstate()
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "rank": current_rank(),
        "python": {"version": version, "words": list(words), "gauss_next": gauss},
        "numpy": _to_plain(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "gpus": generators.gpu_states(),
        "streams": None if streams.process is None else dict(streams.current().counts),
        **({"datasets": datasets} if (datasets := epochs.states()) else {}),
        **({} if streams.process is None else {"stream_source": _source()}),
    }


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Restore what `rng_state` returned. If it doesn't fit this process, raise and change nothing."""
    _check_format(state)
    gpus = generators.gpu_states()
    if set(state["gpus"]) != set(gpus):
        raise FormatError(
            f"The RNG state was saved with the GPUs {list(state['gpus'])}, but this process has {list(gpus)}, so the "
            "run can't continue as it would have. Set CUDA_VISIBLE_DEVICES to match, or call samebits.set_seed() "
            "instead to go on with other random numbers."
        )
    if state["rank"] != current_rank():
        raise FormatError(
            f"The RNG state was saved by rank {state['rank']!r}, but this is rank {current_rank()}. "
            "Save one state for each rank, and give each rank its own."
        )
    restore = seeding.save_cpu()
    try:
        datasets = epochs.checked(state.get("datasets", {}))
        _apply(state)
    except (TypeError, ValueError, LookupError, RuntimeError, AttributeError, OverflowError) as error:
        restore()
        generators.set_gpu_states(gpus)
        raise FormatError(
            f"The RNG state is damaged, or is for other kinds of generator ({type(error).__name__}: {error}). "
            "Pass what samebits.rng_state() returned, unchanged."
        ) from error
    epochs.restore(datasets)
    if state["streams"] and streams.process is None:
        findings.warn(
            "The RNG state was saved under `samebits run`, which seeded generators that have no seed of their own. "
            "Resume under `samebits run` too, or they will be random."
        )


def _check_format(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), str) or state["format"] != FORMAT:
        raise FormatError(
            f'This {type(state).__name__} is not an RNG state: it lacks "format": "{FORMAT}". '
            "Pass what samebits.rng_state() returned."
        )
    version = state.get("format_version")
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise FormatError(
            f"The RNG state has format_version {reprlib.repr(version)}, and this samebits reads up to "
            f"{FORMAT_VERSION}. Upgrade samebits."
        )
    remedy = "Pass what samebits.rng_state() returned, unchanged."
    for name, kinds in _FIELDS.items():
        if name not in state:
            raise FormatError(f"The RNG state lacks {name!r}. {remedy}")
        if not isinstance(state[name], kinds):
            raise FormatError(f"The RNG state is damaged: its {name} is a {type(state[name]).__name__}. {remedy}")


def _apply(state: Mapping[str, Any]) -> None:
    python = state["python"]
    if not isinstance(python["gauss_next"], float | NoneType):
        raise TypeError(f"gauss_next is {reprlib.repr(python['gauss_next'])}")
    random.setstate((python["version"], tuple(_words(python["words"])), python["gauss_next"]))
    np.random.set_state(_from_plain(state["numpy"], _MAX_DEPTH))
    # `torch.load(map_location="cuda")` moves these too.
    torch.set_rng_state(state["torch"].cpu())
    generators.set_gpu_states({name: tensor.cpu() for name, tensor in state["gpus"].items()})
    if streams.process is not None and state["streams"] is not None:
        _set_source(state["streams"], state.get("stream_source"))
    elif streams.process is not None:
        streams.claimed.update(streams.GLOBAL_GENERATORS)


def _source() -> dict[str, Any]:
    source = streams.current()
    return {"key": f"{source.key:x}", "seeds": dict(source.seeds), "claimed": sorted(streams.claimed)}


def _set_source(counts: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
    source = streams.current()
    # A state without a source counted its draws under no seeds of the script's.
    saved = saved or {"key": f"{source.key:x}", "seeds": {}, "claimed": streams.claimed | streams.GLOBAL_GENERATORS}
    # All is read before anything changes.
    source.key, source.seeds, source.counts, claimed = (
        int(saved["key"], 16),
        {str(place): str(seed) for place, seed in saved["seeds"].items()},
        {str(site): int(count) for site, count in counts.items()},
        {str(name) for name in saved["claimed"]},
    )
    streams.claimed.clear()
    streams.claimed.update(claimed)


def _to_plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _from_plain(value: Any, depth: int) -> Any:
    if not depth:
        raise ValueError(f"NumPy's state is nested deeper than the limit of {_MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        for name, last in _LAST_POSITIONS.items():
            if not 0 <= value.get(name, 0) <= last:
                raise ValueError(f"NumPy's position is {value[name]}")
        return {key: _from_plain(item, depth - 1) for key, item in value.items()}
    return np.array(_words(value), dtype=np.uint64) if isinstance(value, list) else value


def _words(values: Any) -> Any:
    if len(values) > _MOST_WORDS:
        raise ValueError(f"a list of {len(values):,} words is over the limit of {_MOST_WORDS:,}")
    if not all(isinstance(word, int) for word in values):
        raise TypeError("a generator's words must be integers")
    return values
