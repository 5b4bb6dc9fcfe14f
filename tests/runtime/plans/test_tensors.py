"""Symbolic sizes against Python's integers, and symbolic tensors against PyTorch's, through the launcher itself."""

import itertools
import operator
import random
from math import prod

import pytest
import torch

from tests.runtime.plans.ops import as_op

ARITHMETIC = [
    *(
        getattr(operator, name)
        for name in ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lt", "le", "gt", "ge", "eq", "ne"]
    ),
    *(min, max),
    lambda a, b: a << b % 40,
    lambda a, b: a >> b % 80,
    lambda a, b: abs(a) + (-b).bit_length(),
    lambda a, b: 7 // (a or 1) - 100 % (b or 3),
    lambda a, b: (3, 4, 5)[a % 3] + int(b / 4),
]


@pytest.mark.parametrize("seed", range(40))
def test_sizes_compute_as_integers_do(seed, plans):
    pick = random.Random(seed)
    f, g, h = (ARITHMETIC[(seed + pick.randrange(99) * at) % len(ARITHMETIC)] for at in range(3))

    def function(x, a, b, c):
        return (0 + h(0 + f(a, b), 0 + g(c, 3))) % 1009

    op, real = as_op(function, "(Tensor x, SymInt a, SymInt b, SymInt c) -> int")
    x, numbers = torch.empty(0), [0, 1, -1, 2, -7, 64, 2**31, 2**62, -(2**62)]
    for _ in range(3):
        real.clear()
        for given in itertools.product(numbers, numbers, [0, 5]):
            try:
                expected = function(x, *given)
            except ZeroDivisionError:
                with pytest.raises(ZeroDivisionError):
                    op(x, *given)
                real.pop()
            else:
                assert op(x, *given) == expected
    # Python keeps the calls that overflow.
    assert all(max(map(abs, given[1:])) > 64 for given in real)
    assert all(why is None or "int64" in why for _, why in plans)


VIEWS = {
    "reshape": lambda x: x.reshape(x.size(0), -1),
    "reshape with ones": lambda x: x.reshape(1, x.size(0) * x.size(1), 1, x.size(2), x.size(3), 1),
    "view": lambda x: x.view(-1, x.size(3)),
    "flatten": lambda x: x.flatten(1, 2),
    "unflatten": lambda x: x.unflatten(1, (-1, 1)),
    "expand": lambda x: x[:, :1].expand(1, 2, -1, 3, *x.shape[2:]),
    "permute": lambda x: x.permute(2, 0, -1, 1).movedim(1, -1).transpose(0, 2).mT,
    "unsqueeze": lambda x: x.unsqueeze(1).unsqueeze(-1).squeeze(0),
    "narrow": lambda x: x.narrow(2, 1, x.size(2) - 1),
    "split": lambda x: x.split(3)[-1],
    "index": lambda x: x[-1, None, 1:, ..., :-1],
    "select": lambda x: x.select(1, 1).select(0, 0).T,
    "contiguous": lambda x: x.contiguous(),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "clone": lambda x: x.clone(),
    "cast": lambda x: x.to(torch.float64),
    "bits": lambda x: x.view(torch.int32),
    "like": lambda x: torch.zeros_like(x, memory_format=torch.contiguous_format),
    "full": lambda x: x.new_full(x.shape[1:], 2.5),
}


def any_layout(pick):
    shape = [pick.choice([1, 1, 2, 3, 4]) for _ in range(4)]
    order, room = pick.choice([[0, 1, 2, 3], [0, 2, 3, 1], pick.sample(range(4), 4)]), [0] * 4
    if pick.random() < 0.3:
        room[pick.randrange(4)] = 1
    x = torch.arange(3.0 + prod(map(operator.add, shape, room)))[3:].view([shape[dim] + room[dim] for dim in order])
    x = x.permute([order.index(dim) for dim in range(4)])[tuple(map(slice, shape))]
    return x[:, :, :1].expand(shape) if pick.random() < 0.15 else x


@pytest.mark.parametrize("name", VIEWS)
def test_views_and_copies_have_pytorchs_strides_and_values(name, plans):
    def function(x):
        found = VIEWS[name](x)
        return found.new_empty(found.shape).copy_(found), *(found.stride() + (0,) * 6)[:6]

    op, real = as_op(function, f"(Tensor x) -> (Tensor{', int' * 6})")
    for _ in range(2):
        real.clear()
        pick, calls = random.Random(name), 0
        for x in (any_layout(pick) for _ in range(150)):
            try:
                expected = function(x)
            except (RuntimeError, IndexError) as error:
                with pytest.raises(type(error)):
                    op(x)
                real.pop()
            else:
                calls += 1
                torch.testing.assert_close(op(x), expected, rtol=0, atol=0, check_stride=True)
    assert len(real) <= calls // 10 and {why for _, why in plans} == {None}
