"""Two runs' versions, hardware and settings, side by side."""

from collections.abc import Mapping
from typing import Any

from samebits.formats.trace.reading import Trace
from samebits.tools.diff.result import Setting

_PREFIXES = {"packages": "package ", "tf32": "tf32 ", "environment": ""}
# These say nothing about the bits, or repeat other fields.
_LEFT_OUT = ("format", "format_version", "timestamp_utc", "package_hash", "at_start", "warnings")


def flattened(facts: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in facts.items():
        if name in _PREFIXES and isinstance(value, dict):
            flat |= {_PREFIXES[name] + key: item for key, item in value.items()}
        elif name not in _LEFT_OUT:
            flat[name] = value
    return flat


def of_trace(trace: Trace, step: int | None = None, rank: int = 0) -> dict[str, Any]:
    stream = next((stream for stream in trace.ordered if stream.rank == rank and stream.steps), None)
    stream = stream or next(iter(trace.ordered), None)
    settings = {} if stream is None else stream.settings_at(stream.steps if step is None else step)
    if settings.get("deterministic"):
        # Traces from before there were levels lack it.
        settings = {"across": "runs", **settings}
    if settings:
        # Version 1 lacks this one, which is on unless the script turns it off.
        settings = {"fused_layers": True, **settings}
    return flattened({**settings, **((stream and stream.environment) or trace.environment)})


def side_by_side(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Setting]:
    return [Setting(name, a.get(name), b.get(name)) for name in {**a, **b}]


def differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[Setting, ...]:
    return tuple(setting for setting in side_by_side(a, b) if setting.a != setting.b)
