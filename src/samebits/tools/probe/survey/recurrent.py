"""The calls that probe the linear recurrences: the benchmark's, on one short sequence."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from samebits.tools.bench.areas.language.recurrent import delta, delta_inputs, mamba, mamba_inputs
from samebits.tools.bench.workload import Inputs
from samebits.tools.probe.survey.call import Builder, Probe


def _both_ways(draw: Inputs, op: Callable[..., Tensor], inputs: Callable[..., list[Tensor]]) -> Probe:
    return Probe(op, tuple(x.requires_grad_() for x in inputs(draw, 1, 1000)), backward=True, cpu_control=False)


CALLS: dict[str, Builder] = {
    "gated_delta_rule": partial(_both_ways, op=delta, inputs=delta_inputs),
    "mamba2_scan": partial(_both_ways, op=mamba, inputs=mamba_inputs),
}
