"""Make PyTorch runs repeat bit for bit, at full speed.

Names load on first use, so importing samebits imports no torch and changes nothing in the process.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samebits.errors import SamebitsError as SamebitsError
from samebits.errors import SamebitsWarning as SamebitsWarning
from samebits.version import __version__ as __version__

if TYPE_CHECKING:
    from samebits import catalog as catalog
    from samebits import distributed as distributed
    from samebits import ops as ops
    from samebits import testing as testing
    from samebits.mode.data import SeededDataset as SeededDataset
    from samebits.mode.data import make_generator as make_generator
    from samebits.mode.data import rank_seed as rank_seed
    from samebits.mode.data import seed_worker as seed_worker
    from samebits.mode.precision.scope import precision as precision
    from samebits.mode.rng.checkpoint import rng_state as rng_state
    from samebits.mode.rng.checkpoint import set_rng_state as set_rng_state
    from samebits.mode.rng.keyed import keyed_sample as keyed_sample
    from samebits.mode.rng.keyed import keyed_sampling as keyed_sampling
    from samebits.mode.scope import is_enabled as is_enabled
    from samebits.mode.scope import reproducible as reproducible
    from samebits.mode.scope import set_seed as set_seed
    from samebits.tools.diff.diffing import diff as diff
    from samebits.tools.diff.result import DiffResult as DiffResult
    from samebits.tools.doctor.examination import doctor as doctor
    from samebits.tools.doctor.result import DoctorResult as DoctorResult
    from samebits.tools.precision.result import PrecisionAudit as PrecisionAudit
    from samebits.tools.precision.start import audit_precision as audit_precision
    from samebits.tools.probe.probing import probe as probe
    from samebits.tools.probe.result import ProbeResult as ProbeResult
    from samebits.tools.record.digesting import digest as digest
    from samebits.tools.record.start import mark_step as mark_step
    from samebits.tools.record.start import record as record

_HOMES: dict[str, str] = {
    "probe": "samebits.tools.probe.probing",
    "ProbeResult": "samebits.tools.probe.result",
    "rng_state": "samebits.mode.rng.checkpoint",
    "set_rng_state": "samebits.mode.rng.checkpoint",
    "keyed_sample": "samebits.mode.rng.keyed",
    "keyed_sampling": "samebits.mode.rng.keyed",
    "SeededDataset": "samebits.mode.data",
    "make_generator": "samebits.mode.data",
    "rank_seed": "samebits.mode.data",
    "seed_worker": "samebits.mode.data",
    "is_enabled": "samebits.mode.scope",
    "reproducible": "samebits.mode.scope",
    "set_seed": "samebits.mode.scope",
    "precision": "samebits.mode.precision.scope",
    "audit_precision": "samebits.tools.precision.start",
    "PrecisionAudit": "samebits.tools.precision.result",
    "doctor": "samebits.tools.doctor.examination",
    "DoctorResult": "samebits.tools.doctor.result",
    "digest": "samebits.tools.record.digesting",
    "record": "samebits.tools.record.start",
    "mark_step": "samebits.tools.record.start",
    "diff": "samebits.tools.diff.diffing",
    "DiffResult": "samebits.tools.diff.result",
}

_MODULES = ("catalog", "distributed", "ops", "testing")

__all__ = ["SamebitsError", "SamebitsWarning", *_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"samebits.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
