"""The environment variables that decide whether a run repeats, as one table of rules."""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from samebits.errors import SettingError
from samebits.formats.variables import RECORDED
from samebits.mode import nvml

# Who sums floats across ranks under `samebits run`: "exact" for samebits, "native" for NCCL and gloo.
reductions: str | None = None


class Rule(NamedTuple):
    name: str
    # None where the library follows PyTorch's flag unless told otherwise.
    default: str | None
    # Why a value keeps runs from repeating; None for a good one.
    fault: Callable[[str], str | None]
    # Who reads it, and whether they already may have.
    reader: str = ""
    already_read: Callable[[], bool] = lambda: False
    # Whether a bad value can change this process's bits as things stand.
    matters: Callable[[], bool] = lambda: True


def _only(*good: str, otherwise: str) -> Callable[[str], str | None]:
    return lambda value: None if value in good else otherwise


def _switched_off(library: str) -> Callable[[str], str | None]:
    # These libraries look at the first character only.
    return lambda value: None if value.startswith("1") else f"switches off the deterministic kernels of {library}"


_NCCL_ALGORITHMS = {"ring", "tree", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat"}


def _nccl_fault(value: str) -> str | None:
    """NCCL reads clauses such as `Ring,PAT`, `^Tree` (all but) and `allreduce:Ring`, joined by `;`, in any case."""
    covered = set()
    for clause in filter(None, value.lower().replace(" ", "").split(";")):
        collective, _, names = clause.rpartition(":")
        covered.add(collective)
        listed = set(names.removeprefix("^").split(","))
        if unknown := listed - _NCCL_ALGORITHMS:
            return f"names {min(unknown)!r}, which is not an NCCL algorithm that samebits knows"
        allowed = _NCCL_ALGORITHMS - listed if names.startswith("^") else listed
        if allowed & {"tree", "nvlstree"}:
            return "lets NCCL use a tree (Tree or NVLSTree), whose order of addition is not fixed"
        if "nvls" in allowed and _has_hopper():
            return "lets NCCL use NVLS, whose order of addition is not fixed on this machine's Hopper GPUs"
    if not covered & {"", "allreduce"}:
        return "leaves NCCL free to use Tree for all-reduce"
    if "" not in covered and "reducescatter" not in covered and _has_hopper():
        return "leaves NCCL free to use NVLS for reduce-scatter on this machine's Hopper GPUs"
    return None


def _has_hopper() -> bool:
    return any(gpu.capability[0] == 9 for gpu in nvml.driver().gpus)


def nccl_adds_up(backend: str, ranks: int) -> bool:
    """Whether NCCL's order of addition matters in such a group. Two numbers have one sum in either order."""
    return "nccl" in backend and ranks > 2 and reductions != "exact"


def _nccl_in_use() -> bool:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not hasattr(c10d, "_world"):
        return False
    return any(nccl_adds_up(backend, group.size()) for group, backend in tuple(c10d._world.pg_backend_config.items()))


def _imported(*modules: str) -> Callable[[], bool]:
    return lambda: all(module in sys.modules for module in modules)


RULES = (
    # It has no reader here, since the mode looks at cuBLAS's workspaces themselves.
    Rule(
        "CUBLAS_WORKSPACE_CONFIG",
        ":4096:8",
        _only(":4096:8", ":16:8", otherwise="is neither :4096:8 nor :16:8, so cuBLAS may vary between streams"),
    ),
    Rule("NCCL_ALGO", "Ring", _nccl_fault, "an NCCL process group already exists", _nccl_in_use, _nccl_in_use),
    Rule(
        "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
        "0",
        _only("0", otherwise="lets Transformer Engine use kernels that vary"),
        "Transformer Engine is already imported, and layers that exist keep their choice",
        _imported("transformer_engine"),
    ),
    Rule(
        "FLASH_ATTENTION_DETERMINISTIC",
        "1",
        _only("1", otherwise="lets the backward pass of flash-attn vary"),
        "transformers has already loaded flash-attn",
        _imported("flash_attn", "transformers.modeling_flash_attention_utils"),
    ),
    Rule(
        "MAMBA_DETERMINISTIC",
        None,
        _switched_off("mamba_ssm"),
        "mamba_ssm is already imported, and has chosen its kernels' configurations",
        _imported("mamba_ssm"),
    ),
    Rule("CAUSAL_CONV1D_DETERMINISTIC", None, _switched_off("causal_conv1d")),
)

# Variables that don't keep a run from repeating, but change its bits or its speed unseen. `samebits doctor` says so.
_NOTICES: dict[str, Callable[[str], str | None]] = {
    "NVIDIA_TF32_OVERRIDE": lambda value: (
        f"{'forbids' if value == '0' else 'may force'} TF32 in NVIDIA's libraries, whatever PyTorch's switches say"
    ),
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": lambda value: (
        "switches TF32 on for matmuls at start-up" if value == "1" else None
    ),
    "CUDA_LAUNCH_BLOCKING": _only("0", otherwise="slows every launch, and does nothing to make a run repeat"),
}


class VariableFault(NamedTuple):
    name: str
    problem: str
    fix: str
    breaks_determinism: bool


def findings(environ: Mapping[str, str]) -> list[VariableFault]:
    judges = [
        (rule.name, rule.fault, f"Unset it, or set {rule.name}={rule.default or 1}.", rule.matters()) for rule in RULES
    ]
    judges += [(name, judge, "Unset it, unless you mean it.", False) for name, judge in _NOTICES.items()]
    return [
        VariableFault(name, f"{name}={environ[name]!r} {problem}.", fix, breaks)
        for name, judge, fix, breaks in judges
        if environ.get(name) and (problem := judge(environ[name]))
    ]


def recorded() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(RECORDED) if name in os.environ}


def faults(environ: Mapping[str, str]) -> list[str]:
    """A sentence, with its remedy, for each variable whose value keeps runs from repeating."""
    return [f"{each.problem} {each.fix}" for each in findings(environ) if each.breaks_determinism]


def require_ordered_nccl(where: str) -> None:
    """For the moment at which NCCL is about to be left with sums of three or more terms."""
    for each in findings({"NCCL_ALGO": os.environ.get("NCCL_ALGO", "")}):
        raise SettingError(f"{each.problem} That can change the bits of {where}. {each.fix}")


def defaults(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that the mode adds to an environment. It raises if one that is there has a bad value."""
    if found := faults(environ):
        raise SettingError("\n".join(found))
    return {rule.name: rule.default for rule in RULES if rule.default is not None and not environ.get(rule.name)}


def hash_seed() -> int | None:
    """The hash seed that this interpreter really uses, whatever PYTHONHASHSEED says by now. None if it is random."""
    if not sys.flags.hash_randomization:
        return 0
    try:
        secret = bytes((ctypes.c_ubyte * 16).in_dll(ctypes.pythonapi, "_Py_HashSecret"))
    except ValueError:
        return None if sys.flags.ignore_environment else parse_hash_seed(_hash_seed_at_start())
    candidates = map(parse_hash_seed, (_hash_seed_at_start(), os.environ.get("PYTHONHASHSEED")))
    return next((seed for seed in candidates if seed is not None and _hash_secret(seed) == secret), None)


def parse_hash_seed(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdecimal() and len(text) < 11 and int(text) < 2**32 else None


def _hash_seed_at_start() -> str | None:
    try:
        entries = Path("/proc/self/environ").read_bytes().decode(errors="replace").split("\0")
    except OSError:
        return None
    return next((entry.partition("=")[2] for entry in entries if entry.startswith("PYTHONHASHSEED=")), None)


def _hash_secret(seed: int) -> bytes:
    """CPython's expansion of PYTHONHASHSEED into the key of its string hash."""
    return bytes((seed := (seed * 214013 + 2531011) % 2**32) >> 16 & 0xFF for _ in range(16))
