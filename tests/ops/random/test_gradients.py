"""The gradients of gamma and Dirichlet samples across hardware, against their distribution functions in mpmath."""

import mpmath
import torch
from torch.testing import assert_close

import samebits


def doubles(rows):
    return torch.tensor(rows, dtype=torch.float64)


def test_a_sample_keeps_its_quantile():
    def of_gamma(a, x):
        slope = mpmath.diff(lambda a: mpmath.gammainc(a, 0, x, regularized=True), a)
        return float(-slope * mpmath.gamma(a) * mpmath.exp(x) / mpmath.power(x, a - 1))

    def of_beta(x, a, total):
        slope = mpmath.diff(lambda t: mpmath.betainc(t, total - a, 0, x, regularized=True), a)
        return float(-slope * mpmath.beta(a, total - a) / x ** (a - 1) / (1 - x) ** (total - a))

    gammas = [(2**-15, 1e-30), (0.3, 0.1), (0.3, 4), (1, 2), (7.5, 8.6), (40, 31)]
    betas = [(1e-9, 0.01, 2), (0.2, 1, 2), (0.9, 1, 2), (0.999, 3, 3.1), (0.3, 20, 80)]
    with samebits.reproducible(across="hardware"):
        found = torch._standard_gamma_grad(*doubles(gammas).T), torch._dirichlet_grad(*doubles(betas).T)
    assert_close(found[0], doubles([of_gamma(*each) for each in gammas]), rtol=1e-6, atol=0)
    assert_close(found[1], doubles([of_beta(*each) for each in betas]), rtol=1e-6, atol=0)


def test_huge_parameters_take_the_limit():
    def work():
        a = doubles([1e5, 1e8, 1e8])
        x = a + a.sqrt() * doubles([-2, 0, 3])
        return torch._standard_gamma_grad(a, x), torch._dirichlet_grad(x / (a * 3), a, a * 3)

    with samebits.reproducible(across="hardware"):
        found = work()
    assert_close(found, work(), rtol=1e-3, atol=0)
