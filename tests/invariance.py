"""Runs a call's rows alone, in other company, padded and laid out differently, and says what changed their bits."""

from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

from tests.harness import canonical


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _each(value, count):
    return (*value, *[None] * count)[:count] if isinstance(value, tuple) else (value,) * count


def _along(values, dims, change):
    return [x if dim is None else change(x, dim) for x, dim in zip(values, _each(dims, len(values)), strict=True)]


def _floats(args, change):
    dense = [isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_floating_point() for x in args]
    return [change(x) if wanted else x for x, wanted in zip(args, dense, strict=True)]


def _misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _reversed_strides(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def _padded(x, dim, fill, left, right):
    sides = [x.new_full((*x.shape[: dim % x.dim()], n, *x.shape[dim % x.dim() + 1 :]), fill) for n in (left, right)]
    return torch.cat([sides[0], x, sides[1]], dim)


def _length(args, axis):
    return next(x.size(dim) for x, dim in zip(args, axis.args, strict=False) if dim is not None)


def differences(call):
    """The changes that move a row's bits, by name. The call's `rows` and `padded` say which can be made."""

    def run(args):
        return [x.detach() for x in tree_leaves(call.fn(*args)) if x is not None]

    args = _floats(call.args, torch.Tensor.detach)
    with torch.no_grad(), threads(1):
        whole = run(args)
        found = {"misaligned": (run(_floats(args, _misaligned)), whole)}
        found["other strides"] = run(_floats(args, _reversed_strides)), whole
        if call.rows:
            count = _length(args, call.rows)
            every = torch.arange(count, device=whole[0].device)
            parts = {"first row": every[:1], "last row": every[-1:], "three rows": every[1:4], "half": every[::2]}
            for name, rows in (parts | {"reversed": every.flip(0), "three times": every.repeat(3)}).items():

                def pick(x, dim, rows=rows):
                    return x.movedim(dim, 0)[rows].movedim(0, dim).contiguous()

                found[name] = run(_along(args, call.rows.args, pick)), _along(whole, call.rows.results, pick)
        for left, right in ((0, 1), (0, 131), (1, 0), (70, 0), (259, 5)) if call.padded else ():
            axis, count = call.padded, _length(args, call.padded)
            places = zip(args, _each(axis.args, len(args)), _each(axis.fill, len(args)), strict=True)
            results = run([x if dim is None else _padded(x, dim, fill, left, right) for x, dim, fill in places])
            real = _along(results, axis.results, lambda x, dim, left=left, count=count: x.narrow(dim, left, count))
            found[f"padded by {left} and {right}"] = real, whole
    with threads(1):
        found["with gradients"] = run(_floats(args, lambda x: x.detach().requires_grad_(x is args[0]))), whole
    with torch.no_grad(), threads(3):
        found["three threads"] = run(args), whole
    return [name for name, pair in found.items() if not all(map(_same, *pair))]


def _same(a, b):
    return a.shape == b.shape and torch.equal(canonical(a), canonical(b))
