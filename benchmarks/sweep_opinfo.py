"""PyTorch's OpInfo samples, enlarged until threads can race.

A tensor grows by repeating itself. Indices so keep their few values and collide, and the rest stay in the op's domain.
Which axes may grow together is found by trial.
"""

import itertools
import math
import random
import re
import time
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from samebits.ops._core.calls import Call

# Their results are memory that nothing has written.
UNINITIALISED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
# Their integers are offsets or pivots, which are invalid once repeated, and which the kernels trust. sweep_extra.py has
# large calls of those that add.
NOT_ENLARGED = ("_segment_reduce", "_attention_forward", "lu_solve", "lu_unpack", "ldl_solve")
# The first kernels trust that the weights have as many channels as the input. The last takes minutes on a large matrix.
BATCH_ONLY = ("native_batch_norm", "_batch_norm_with_update", "matrix_exp")
MOST_OUTPUTS = 512  # tensors, of which splitting a long axis makes millions
LIKELY = re.compile("nn.functional|index|scatter|gather|put|take|cum|sparse|sample|median|value|mode|topk|hist|count")
MOST_SAMPLES = 400
TOO_SLOW_SECONDS = 0.25  # to probe
SLOW_SECONDS = 0.02  # The next stage may take hundreds of times as long.


def tasks(options, device):
    """Name, dtype, calls and share of the time for each op. The likeliest to vary come first, in case time runs out."""
    if find_spec("expecttest") is None:
        raise ValueError("PyTorch's OpInfo database needs expecttest: pip install expecttest")
    names = options.dtypes.split(",")
    for name in names:
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise ValueError(f"--dtypes has {name!r}; give names such as float32, bfloat16 or complex64")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

    wanted, found = [getattr(torch, name) for name in names], []
    for position, dtype in enumerate(wanted):
        for op in {op.full_name: op for op in op_db}.values():
            supported, chosen = op.supported_dtypes(device.type), dtype
            if position == 0 and not set(wanted) & supported:
                # An op that takes none of them is probed in one that it does take.
                chosen = min(supported, key=lambda each: (each.itemsize != 8, str(each)), default=dtype)
            elif dtype not in supported:
                continue
            elementwise = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)
            weight = (0.3 if elementwise else 4 if LIKELY.search(op.full_name) else 1) * (0.5 if position else 1)
            found.append((op.full_name, str(chosen)[6:], partial(calls, op, chosen, device, options.elements), weight))
    return sorted(found, key=lambda task: -task[3])


def calls(op, dtype, device, elements, record):
    """Each sample enlarged in one way, then each in another, so that a short time still covers many options."""
    torch.manual_seed(0)
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device.type)
    found = op.sample_inputs(device.type, dtype, requires_grad=grad)
    samples = [((each.input, *each.args), each.kwargs) for each in itertools.islice(found, MOST_SAMPLES)]
    random.Random(0).shuffle(samples)
    samples.sort(key=lambda sample: largest(sample) < 2)
    streams = [variants(op, sample, elements, number) for number, sample in enumerate(samples)]
    tried = set()
    while streams:
        for stream in list(streams):
            tried.add(stream)
            record.opinfo_samples = f"{len(tried)}/{len(samples)}"
            if (variant := next(stream, None)) is None:
                streams.remove(stream)
            else:
                yield variant


def variants(op, sample, elements, number):
    def call(args, kwargs):
        result = op(*args, **kwargs)
        # After the output and its statistics comes dropout's state, which is left unwritten when there is no dropout.
        return result[:2] if "_attention_forward" in op.full_name else result

    if op.full_name == "repeat_interleave":
        sample[1].pop("output_size", None)  # which the kernel would assert on
    if "_attention_forward" in op.full_name and (ends := sample[1].get("cu_seqlens_k")) is not None:
        # Keys that belong to no sequence get a gradient that nothing has written.
        ends[-1] = sample[0][1].size(1)
        sample[1]["max_seqlen_k"] = int(ends.diff().max())

    def probe_of(sample, output):
        return Call(call, sample, backward=output is not None and output.differentiable)

    if any(part in op.full_name for part in BATCH_ONLY):
        ways = [partial(along, lambda x: [0] if x.dim() > 1 else [])]
    else:
        ways = [] if any(part in op.full_name for part in NOT_ENLARGED) else list(plans(op.full_name, sample))
    start, enlarged = number % max(len(ways), 1), False
    for plan in ways[start:] + ways[:start]:
        if (found := grow_while_it_works(call, sample, plan, elements)) is not None:
            enlarged = True
            yield probe_of(*found), True
    if not enlarged:
        yield probe_of(sample, attempt(call, sample)), False


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def largest(value):
    return max((x.numel() if x.layout == torch.strided else x._nnz() for x in tensors_in(value)), default=0)


class Attempt(NamedTuple):
    elements: int  # of the largest output
    differentiable: bool


def attempt(call, sample):
    """Runs forward and backward in stock PyTorch. None if the op rejects the sample."""
    copy = tree_map_only(Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), sample)
    found = None
    with suppress(Exception):
        output = call(*copy)
        if len(tensors_in(output)) > MOST_OUTPUTS:
            return None
        found = Attempt(largest(output), False)
        outputs, leaves = ([x for x in tensors_in(each) if x.requires_grad] for each in (output, copy))
        torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs], allow_unused=True)
        found = found._replace(differentiable=bool(outputs))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Raises if the op has broken the device.
    return found


def grow_while_it_works(call, sample, plan, elements):
    """In stages, since an output or the time can grow far faster than the input."""
    best, last = None, math.inf
    for size in (elements // 256, elements // 16, elements):
        grown = plan(sample, size)
        began = time.monotonic()
        if (output := attempt(call, grown)) is None:
            break
        if best is not None and time.monotonic() - began > TOO_SLOW_SECONDS and stays_slow(call, grown):
            break
        if max(largest(grown), output.elements) >= elements // 512:
            best = grown, output
        now = max(output.elements, 1)
        if size == elements or now > elements or now * now / last > 4 * elements:
            break
        last = now
        if time.monotonic() - began > SLOW_SECONDS and stays_slow(call, grown):
            break
    return best


def stays_slow(call, sample):
    """A first call may have loaded a kernel, and any may have waited for another worker."""
    for _ in range(2):
        began = time.monotonic()
        attempt(call, sample)
        if time.monotonic() - began <= SLOW_SECONDS:
            return False
    return True


def plans(name, sample):
    """Ways to enlarge a sample. Each takes it and a number of elements."""
    tensors = [x for x in tensors_in(sample) if x.numel()]
    if not tensors or not (lead := next((x for x in tensors if x.dim()), tensors[0])).dim():
        return
    rank, seen = lead.dim(), set()
    rules = [
        *(partial(from_front, axis, lead.size(axis)) for axis in range(rank)),
        *(partial(of_length, length) for length in dict.fromkeys(n for x in tensors for n in x.shape)),
        lambda x: range(x.dim()),
        lambda x: range(2, x.dim()),
    ]
    for rule in rules:
        axes = tuple(tuple(rule(x)) for x in tensors)
        if any(axes) and axes not in seen:
            seen.add(axes)
            yield partial(along, rule)
    if {"size", "output_size"} & set(sample[1]):
        yield larger_output
    # Scans and reductions of one long row have kernels of their own. Shrinking an axis would put indices out of range,
    # those too that max pooling gives to a window that lies wholly in the padding.
    plain = all(x.layout == torch.strided and (x.is_floating_point() or x.is_complex()) for x in tensors_in(sample))
    if plain and "max_pool" not in name:
        yield from (partial(one_row, axis) for axis in range(rank) if rank > 1)


def from_front(axis, length, x):
    return [axis] if axis < x.dim() and x.size(axis) == length else []


def of_length(length, x):
    return [axis for axis in range(x.dim()) if x.size(axis) == length]


def along(rule, sample, elements):
    growing = [(x.numel(), len(rule(x))) for x in tensors_in(sample) if x.numel() and rule(x)]
    # Odd, since sizes that divide evenly hide the ragged ends of blocks and windows.
    times = max(math.floor(min(((elements / count) ** (1 / axes) for count, axes in growing), default=1)), 1) | 1

    def grow(x):
        return repeated(x, [times if axis in rule(x) else 1 for axis in range(x.dim())])

    args, kwargs = sample
    fixed = {name: value for name, value in kwargs.items() if name == "offsets"}
    return tree_map_only(Tensor, grow, args), tree_map_only(Tensor, grow, kwargs) | fixed


def one_row(axis, sample, elements):
    def thin(x):
        return x[tuple(slice(None if i == axis else 1) for i in range(x.dim()))] if x.dim() else x

    thinned = tree_map_only(Tensor, thin, sample)
    return along(lambda x: [axis] if axis < x.dim() else [], thinned, elements)


def larger_output(sample, elements):
    """Many outputs for each input, as in upsampling."""
    args, kwargs = sample
    times = math.ceil((elements / largest(sample)) ** (1 / max(tensors_in(sample)[0].dim() - 2, 1)) / 2)
    sizes = {name: value for name, value in kwargs.items() if name in ("size", "output_size")}
    return args, kwargs | tree_map(lambda n: n * times if type(n) is int else n, sizes)


def repeated(x, times):
    if not x.dim():
        return x
    dense = x.detach().to_dense().repeat(times)
    if dense.is_floating_point() or dense.is_complex():
        # Equal terms add up alike in any order. A quarter stay as they were, to make ties.
        shrink = (torch.rand(dense.shape, device=dense.device) / 8 - 1 / 32).relu()
        dense = ((dense.float() if x.itemsize == 1 else dense) * (1 - shrink)).to(x.dtype)
    if x.layout != torch.strided:
        block = x.values().shape[-2:] if x.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
        dense = dense.to_sparse(layout=x.layout, blocksize=block)
    elif x.dim() == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        dense = dense.contiguous(memory_format=torch.channels_last)
    return dense.requires_grad_(x.requires_grad)
