"""One element's step of Adam and of SGD. Every operation rounds, and none is fused."""

from samebits.ops._core.elementary.terms import Term, maximum, sqrt, where


def adam(
    weight: Term, gradient: Term, mean: Term, square: Term, largest: Term, size: Term, shrink: Term, root: Term,
    sign: Term, decay: Term, beta1: Term, rest1: Term, beta2: Term, rest2: Term, eps: Term,
) -> tuple[Term, ...]:  # fmt: skip
    """`rest` is 1 - beta. Without AMSGrad, `largest` is 0 in every step."""
    slope = _slope(weight, gradient, sign, decay)
    mean = beta1 * mean + rest1 * slope
    square = beta2 * square + rest2 * slope * slope
    largest = maximum(square, largest)
    return weight * shrink - size * (mean / (sqrt(largest) / root + eps)), mean, square, largest


def adam_rates(step: Term, lr: Term, decay: Term, beta1: Term, beta2: Term) -> tuple[Term, ...]:
    """Adam's `size`, `shrink` and `root` for one tensor, in float64. `decay` is AdamW's."""
    return lr / (1 - _power(beta1, step)), 1 - lr * decay, sqrt(1 - _power(beta2, step))


def sgd(
    weight: Term, gradient: Term, velocity: Term, lr: Term,
    sign: Term, decay: Term, momentum: Term, undamped: Term, fresh: Term, nesterov: Term,
) -> tuple[Term, ...]:  # fmt: skip
    """`fresh` is 1 where there is no velocity yet, and in every step without momentum."""
    slope = _slope(weight, gradient, sign, decay)
    velocity = where(fresh > 0, slope, momentum * velocity + undamped * slope)
    return weight - lr * where(nesterov > 0, slope + momentum * velocity, velocity), velocity


def _slope(weight: Term, gradient: Term, sign: Term, decay: Term) -> Term:
    signed = gradient * sign
    return where(decay.equals(0), signed, signed + decay * weight)


def _power(base: Term, count: Term) -> Term:
    """By squaring, for a whole count below 2 ** 32, which the sum leaves in its lowest bits."""
    bits, result = (count + 2.0**52).bits(), base.constant(1)
    for place in range(32):
        result, base = where((bits & (1 << place)).equals(0), result, result * base), base * base
    return result
