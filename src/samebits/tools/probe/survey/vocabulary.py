"""Calls for the losses over a vocabulary, which exist by name only."""

from samebits import ops
from samebits.tools.bench.workload import Inputs
from samebits.tools.probe.survey.call import Builder, Probe, backward

_CLASSES = 5000


def _fused(draw: Inputs) -> Probe:
    tokens = draw.scaled(1024)
    return backward(ops.fused_cross_entropy, draw.normal(tokens, _CLASSES), draw.index(tokens, _CLASSES))


def _projected(draw: Inputs) -> Probe:
    tokens = draw.scaled(2048)
    weight = draw.normal(_CLASSES, 32).requires_grad_()
    return backward(ops.linear_cross_entropy, draw.normal(tokens, 32), weight, draw.index(tokens, _CLASSES))


CALLS: dict[str, Builder] = {"fused_cross_entropy": _fused, "linear_cross_entropy": _projected}
