"""One call of each random op, for a device and a dtype."""

import torch
import torch.nn.functional as F
from torch import nn

SHAPE = 5, 67


def _new(device, dtype):
    return torch.empty(SHAPE, device=device, dtype=dtype)


def _ramp(device, dtype, step):
    """Each value is exact in float32."""
    return (torch.arange(1, 1 + SHAPE[0] * SHAPE[1]).float() * step).view(SHAPE).to(device, dtype)


DRAWS = {
    "uniform": lambda *kind: _new(*kind).uniform_(-0.3, 0.7),
    "normal": lambda *kind: _new(*kind).normal_(1, 3),
    "normal of tensors": lambda *kind: torch.normal(_ramp(*kind, 1)[0], _ramp(*kind, 2**-4)),
    "exponential": lambda *kind: _new(*kind).exponential_(0.3),
    "log_normal": lambda *kind: _new(*kind).log_normal_(),
    "cauchy": lambda *kind: _new(*kind).cauchy_(1, 2),
    "geometric": lambda *kind: _new(*kind).geometric_(0.1),
    "random": lambda *kind: _new(*kind).random_(-7, 100),
    "randint": lambda device, _: torch.randint(-(2**62), 2**62 + 2**61, SHAPE, device=device),
    "randperm": lambda device, _: torch.randperm(300, device=device),
    "bernoulli": lambda *kind: _new(*kind).bernoulli_(0.3),
    "bernoulli of a tensor": lambda *kind: torch.bernoulli(_ramp(*kind, 2**-9)),
    "multinomial": lambda *kind: torch.multinomial(_ramp(*kind, 1), 9, True),
    "multinomial without replacement": lambda *kind: torch.multinomial(_ramp(*kind, 1), 9),
    "poisson": lambda *kind: torch.poisson(_ramp(*kind, 2**-3)),
    "binomial": lambda *kind: torch.binomial(_ramp(*kind, 1), _ramp(*kind, 2**-9).flip(1)),
    "gamma": lambda *kind: torch._standard_gamma(_ramp(*kind, 2**-6)),
    "dirichlet": lambda *kind: torch._sample_dirichlet(_ramp(*kind, 2**-6)),
    "rrelu": lambda *kind: F.rrelu(_ramp(*kind, -1), training=True),
    "dropout": lambda *kind: F.dropout(_ramp(*kind, 1), 0.3),
    "channel dropout": lambda *kind: F.dropout1d(_ramp(*kind, 1).T, 0.3),
    "alpha dropout": lambda *kind: F.alpha_dropout(_ramp(*kind, 1), 0.3, True),
    "trunc_normal": lambda *kind: nn.init.trunc_normal_(_new(*kind), 0, 1, -1, 2),
    "trunc_normal of a tail": lambda *kind: nn.init.trunc_normal_(_new(*kind), 0, 1, 3, 5),
    "trunc_normal of a sliver": lambda *kind: nn.init.trunc_normal_(_new(*kind), 0, 1, 0.2, 0.9),
}
