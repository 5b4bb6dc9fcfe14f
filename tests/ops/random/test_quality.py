"""The draws follow their distributions. Seeds are fixed, and each bound is one that chance passes once in 10**5."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

from samebits.ops._core import elementwise
from samebits.ops.random import formulas

pytestmark = pytest.mark.usefixtures("hardware")
each_size = pytest.mark.parametrize("n", [20_000, pytest.param(2_000_000, marks=pytest.mark.thorough)])


def phi(x):
    return np.vectorize(math.erfc)(-np.asarray(x) / math.sqrt(2)) / 2


def truncated(a, b):
    def draw(n):
        return nn.init.trunc_normal_(torch.empty(n), 1, 2, 1 + 2 * a, 1 + 2 * b)

    return draw, lambda x: (phi(-a) - phi((1 - x) / 2)) / (phi(-a) - phi(-b))


CONTINUOUS = {
    "uniform": (lambda n: torch.empty(n).uniform_(-2, 3), lambda x: (x + 2) / 5),
    "normal": (lambda n: torch.normal(1.0, 3.0, (n,)), lambda x: phi((x - 1) / 3)),
    "complex normal": (lambda n: torch.randn(n, dtype=torch.complex64).imag, lambda x: phi(x * math.sqrt(2))),
    "normal in float64": (lambda n: torch.randn(n, dtype=torch.float64), phi),
    "exponential": (lambda n: torch.empty(n).exponential_(3), lambda x: -np.expm1(-3 * x)),
    "log_normal": (lambda n: torch.empty(n).log_normal_(1, 2), lambda x: phi((np.log(x) - 1) / 2)),
    "cauchy": (lambda n: torch.empty(n).cauchy_(1, 2), lambda x: np.arctan((x - 1) / 2) / np.pi + 0.5),
    "gamma below 1": (lambda n: torch._standard_gamma(torch.full((n,), 0.5)), lambda x: 2 * phi(np.sqrt(2 * x)) - 1),
    "gamma": (lambda n: torch._standard_gamma(torch.full((n,), 2.0)), lambda x: 1 - np.exp(-x) * (1 + x)),
    # Its upper tail is finer than float32.
    "beta": (
        lambda n: D.Beta(torch.tensor(0.5).double(), 0.5).sample((n,)),
        lambda x: 2 / np.pi * np.arcsin(np.sqrt(x)),
    ),
    "rrelu": (lambda n: F.rrelu(torch.full((n,), -1.0), 0.25, 0.75, True), lambda x: 2 * x + 1.5),
    "huge integers": (lambda n: torch.randint(-(2**63), 2**62, (n,)), lambda x: (x / 2**62 + 2) / 3),
    "truncated": truncated(-1, 2),
    "truncated to a sliver": truncated(1, 1.75),
    "truncated to a far tail": truncated(9, math.inf),
    "truncated to a low tail": truncated(-3, -1),
}


def poisson(rate):
    def share(k):
        return math.exp(k * math.log(rate) - rate - math.lgamma(k + 1))

    return lambda n: torch.poisson(torch.full((n,), rate)), share


def binomial(count, p):
    def draw(n):
        return torch.binomial(torch.full((n,), float(count)), torch.full((n,), p))

    return draw, lambda k: math.comb(count, k) * p**k * (1 - p) ** (count - k)


def first_two_of_three(n):
    drawn = torch.multinomial(torch.tensor([1.0, 2, 5]).expand(n, 3), 2)
    return drawn[:, 0] * 3 + drawn[:, 1]


def share_of_first_two(k):
    first, second = (1, 2, 5)[k // 3], (1, 2, 5)[k % 3]
    return 0 if first == second else first / 8 * second / (8 - first)


DISCRETE = {
    "randint": (lambda n: torch.randint(7, (n,)), lambda k: 1 / 7),
    "random in bfloat16": (lambda n: torch.empty(n, dtype=torch.bfloat16).random_(), lambda k: 1 / 257),
    "bernoulli": (lambda n: torch.empty(n, dtype=torch.bool).bernoulli_(0.1), lambda k: (0.9, 0.1)[k]),
    "bernoulli of a tensor": (lambda n: torch.bernoulli(torch.full((n,), 0.125)), lambda k: (0.875, 0.125)[k]),
    "dropout": (lambda n: F.dropout(torch.ones(n), 0.75), lambda k: (0.75, 0, 0, 0, 0.25)[k]),
    "geometric": (lambda n: torch.empty(n, dtype=torch.int64).geometric_(0.2), lambda k: (k > 0) * 0.8**k / 4),
    "multinomial": (lambda n: torch.tensor([0.0, 1, 0, 3, 4, 0]).multinomial(n, True), lambda k: k * (k != 2) / 8),
    "multinomial without replacement": (first_two_of_three, share_of_first_two),
    "randperm's steps": (lambda n: torch.randperm(n).diff() % 10, lambda k: 0.1),
    **{f"poisson {rate}": poisson(rate) for rate in (0.25, 9.75, 10.0, 300.0)},
    **{f"binomial {case}": binomial(*case) for case in ((5, 0.25), (19, 0.5), (20, 0.5), (300, 0.875), (500, 2**-6))},
}


def kolmogorov(shares):
    """The statistic, times the root of the count."""
    shares, n = np.sort(shares), len(shares)
    return (np.abs(shares - (np.arange(n) + 0.5) / n).max() + 0.5 / n) * math.sqrt(n)


def chi_square(counts, expected):
    """In standard deviations, by Wilson and Hilferty's rule. Rare values count as one."""
    rare = expected < 10
    found = np.append(counts[~rare], counts[rare].sum())
    wanted = np.append(expected[~rare], max(counts.sum() - expected[~rare].sum(), 1))
    free = len(found) - 1
    return ((((found - wanted) ** 2 / wanted).sum() / free) ** (1 / 3) - 1 + 2 / (9 * free)) / math.sqrt(2 / (9 * free))


@each_size
@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_distribution(name, n):
    draw, cumulative = CONTINUOUS[name]
    shares = cumulative(draw(n).double().numpy())
    assert kolmogorov(shares) < 2.5 < kolmogorov(shares**1.1)
    for tail in (shares, 1 - shares):
        assert abs((tail < 100 / n).sum() - 100) < 48


@each_size
@pytest.mark.parametrize("name", DISCRETE)
def test_a_discrete_distribution(name, n):
    draw, share = DISCRETE[name]
    counts = np.bincount(draw(n).long().numpy())
    expected = np.array([share(k) for k in range(len(counts))]) * counts.sum()
    assert not counts[expected == 0].any()
    assert chi_square(counts, expected) < 4.5 < chi_square(counts, expected * 0.8)


@each_size
def test_moments_and_no_correlation_between_neighbours_calls_or_seeds(n):
    def normal(seed):
        return torch.randn(n, generator=torch.Generator().manual_seed(seed)).double().numpy()

    x, later = torch.randn(n).double().numpy(), torch.randn(n).double().numpy()
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs((x**power).mean() - mean) < 4.5 * math.sqrt(variance / n)
    assert np.array_equal(normal(0), x)
    for other in (*(np.roll(x, lag) for lag in (1, 2, 3, 4, 1024)), later, normal(1), normal(2**32), normal(2**63)):
        assert max(abs(np.corrcoef(x**power, other**power)[0, 1]) for power in (1, 2)) < 4.8 / math.sqrt(n)


@pytest.mark.thorough
def test_the_first_draws_of_successive_seeds_and_calls_are_even():
    by_seed = [torch.randperm(4, generator=torch.Generator().manual_seed(seed)) for seed in range(6000)]
    for orders in (by_seed, [torch.randperm(4) for _ in range(6000)]):
        counts = np.unique(torch.stack(orders).numpy(), axis=0, return_counts=True)[1]
        assert len(counts) == 24 and chi_square(counts, np.full(24, 250.0)) < 4.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_uniform_numbers_stay_within_their_bounds_after_rounding(dtype):
    step = torch.finfo(dtype).eps
    for low, high in ((0, 1), (0.1, 0.3), (1 + step / 3, 1 + 4 * step), (-1 - 3.3 * step, -1)):
        drawn = torch.empty(20_000, dtype=dtype).uniform_(low, high)
        assert low <= drawn.double().numpy().min() < drawn.double().numpy().max() < high
    assert torch.empty(3, dtype=dtype).uniform_(2, 2).tolist() == [2, 2, 2]


def test_the_most_extreme_words_give_finite_numbers_far_out_in_the_tails():
    words = torch.tensor([0, -1, 2**31 - 1, -(2**31), 0x7F800001], dtype=torch.int32).view(torch.float32)
    exponential = elementwise.apply(formulas.exponential, words, 1, 0).tolist()
    expected = [33 * math.log(2), 2**-33, math.log(2), math.log(2), -math.log(0x7F800001 / 2**32)]
    assert exponential == pytest.approx(expected, rel=3e-7, abs=0)
    normal = elementwise.apply(formulas.normal, words[:1].expand(2).clone(), words[2:4], 0, 1).tolist()
    assert normal == pytest.approx([6.7637, -6.7637], abs=1e-4)


def test_rejection_ends_for_any_parameter():
    odd = torch.tensor([0, math.inf, math.nan, -1, 1e30, 1e-30])
    assert torch._standard_gamma(odd)[[0, 4]].tolist() == [torch.finfo().tiny, odd[4]]
    assert torch.poisson(odd[[0, 1, 4, 5]]).tolist() == [0, math.inf, odd[4], 0]
    counts = torch.binomial(odd[:, None], torch.tensor([0, 1, 0.5, math.nan]))
    assert counts[4, :3].tolist() == [0, odd[4], odd[4] / 2] and not counts[0].any()
