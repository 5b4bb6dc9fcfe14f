"""Brings in the overrides across hardware."""

from samebits.ops.pointwise.hardware import (
    activations,
    arithmetic,
    bounds,
    casts,
    composed,
    functions,
    gradients,
    ranges,
)

__all__ = ["activations", "arithmetic", "bounds", "casts", "composed", "functions", "gradients", "ranges"]
