"""The linear recurrences. Between them the cases reach every kernel; `tests/ops/test_recurrent.py` has the rest."""

import torch

from samebits import ops
from tests.cases.base import case
from tests.cases.sampling import between, gradients


def _flat(results):
    return torch.cat([x.flatten() for x in results])


@case("gated_delta_rule", "gated_delta_rule/chunked", portable=False, sample=True)
def _delta(draw):
    q, k, v = (between(draw, -1, 1, 1, 35, 1, 8) for _ in range(3))
    g, beta = between(draw, -0.5, 0, 1, 35, 1), between(draw, 0, 1, 1, 35, 1)
    return gradients(draw, lambda *x: _flat(ops.gated_delta_rule(*x, normalize_qk=True)), q, k, v, g, beta)


@case("mamba2_scan", "mamba2_scan/chunked", portable=False)
def _mamba(draw):
    x, B, C = (between(draw, -1, 1, 1, 35, 1, 8) for _ in range(3))
    dt, A = between(draw, -2, 1, 1, 35, 1), between(draw, -1, -0.5, 1)
    return gradients(draw, lambda *x: _flat(ops.mamba2_scan(*x, dt_softplus=True)), x, dt, A, B, C)
