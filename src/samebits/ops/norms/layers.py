"""The normalisation layers. Each takes ATen's arguments, and leaves the statistics that PyTorch's backward expects."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.layouts import suggests_channels_last
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.norms.reference import layers as reference
from samebits.ops.norms.reference.running import update
from samebits.ops.reductions.rows import BOTH, length, moments, total
from samebits.runtime import level
from samebits.runtime.level import Level

_Optional = Tensor | None
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _suit(x: Tensor, count: int, mixed: bool, *parameters: _Optional) -> bool:
    """Whether there is work that PyTorch would accept. `mixed` allows float32 parameters with half inputs."""
    dtypes = x.dtype, accumulator(x.dtype) if mixed else x.dtype
    given = [each for each in parameters if each is not None]
    fit = all(each.numel() == count and each.dtype in dtypes and each.device == x.device for each in given)
    return fit and x.dtype in FLOATS and x.numel() > 0


def _may_mix(x: Tensor) -> bool:
    """Only PyTorch's CPU kernels take float32 parameters with half inputs. Across hardware, devices must agree."""
    return x.is_cpu or level.current is Level.HARDWARE


def _widest(x: Tensor, *parameters: _Optional) -> torch.dtype:
    """The dtype in which a CPU keeps statistics. Across hardware the backward pass is ours, and takes them whole."""
    if level.current is Level.HARDWARE:
        return accumulator(x.dtype)
    return next((each.dtype for each in parameters if each is not None and each.dtype != x.dtype), x.dtype)


def _dense(*tensors: _Optional) -> list[_Optional]:
    return [None if each is None else each.contiguous() for each in tensors]


def _seems_channels_last(x: Tensor, *_: object) -> bool:
    return x.dim() in _CHANNELS_LAST and suggests_channels_last(x)


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and _seems_channels_last(x)


def in_format_of(x: Tensor, result: Tensor) -> Tensor:
    """From a contiguous result."""
    return result.contiguous(memory_format=_CHANNELS_LAST[x.dim()]) if _is_channels_last(x) else result


def _affine(y: Tensor, weight: _Optional, bias: _Optional, shape: Sequence[int]) -> Tensor:
    y = y if weight is None else y * weight.view(shape)
    return y if bias is None else y + bias.view(shape)


@implements("native_layer_norm", name="layer_norm", across="batches", devices=BOTH)
def layer_norm(x: Tensor, shape: Sequence[int], weight: _Optional, bias: _Optional, eps: float) -> Served:
    found = normalised(x, shape, weight, bias, eps, True)
    return None if found is None else (found, "fixed_point")


@implements("_fused_rms_norm", name="rms_norm", across="batches")
def rms_norm(x: Tensor, shape: Sequence[int], weight: _Optional, eps: float | None) -> Served:
    """On a CPU, PyTorch makes it of a mean."""
    eps = torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps if eps is None else eps
    found = normalised(x, shape, weight, None, eps, False)
    return None if found is None else ((found[0], found[2]), "fixed_point")


@implements("rms_norm", across="batches", composite=True, only_if=_seems_channels_last, planned=False)
def rms_norm_in_one_format(x: Tensor, *args: Any) -> Served:
    """PyTorch takes another formula for channels-last images, and a lone one can seem to have either format."""
    result = torch.rms_norm(x.clone(memory_format=torch.contiguous_format), *args)
    return result.contiguous(memory_format=_CHANNELS_LAST[x.dim()]), "fixed_point"


def normalised(
    x: Tensor, shape: Sequence[int], weight: _Optional, bias: _Optional, eps: float, centred: bool
) -> tuple[Tensor, _Optional, Tensor] | None:
    first, width, shape = x.dim() - len(shape), prod(shape), tuple(shape)
    if not shape or first < 0 or x.shape[first:] != shape or not _suit(x, width, _may_mix(x), weight, bias):
        return None
    if any(each is not None and each.shape != shape for each in (weight, bias)):
        return None
    x, (weight, bias), dims = x.contiguous(), _dense(weight, bias), range(first, x.dim())
    if x.dtype == torch.float64:
        spread, mean = (
            moments(x, dims, True, x.dtype) if centred else (total(x, dims, True, None, "square", width), None)
        )
        scale = (spread + eps).rsqrt()
        return _affine((x if mean is None else x - mean) * scale, weight, bias, shape), mean, scale
    kept = _widest(x, weight, bias) if x.is_cpu and centred else torch.float32
    out, scale = x.new_empty(x.shape), x.new_empty((*x.shape[:first], *[1] * len(shape)), dtype=kept)
    mean = torch.empty_like(scale) if centred else None
    backend.pick(reference.normalise, x)(out, mean, scale, x.view(-1, width), weight, bias, eps)
    return out, mean, scale


def _standardise(
    out: Tensor, means: _Optional, scales: _Optional, x: Tensor, mean: Tensor, variance: Tensor,
    weight: _Optional, bias: _Optional, eps: float, group: int,
) -> None:  # fmt: skip
    """`reference.standardise`, and float64 too."""
    mean, variance, (weight, bias) = mean.contiguous(), variance.contiguous(), _dense(weight, bias)
    if x.dtype != torch.float64:
        backend.pick(reference.standardise, x)(out, means, scales, x, mean, variance, weight, bias, eps, group)
        return
    scale = (variance + eps).rsqrt()
    if means is not None and scales is not None:
        means.copy_(mean)
        scales.copy_(scale)
    centre, factor = (each.repeat_interleave(group or 1).view(-1, x.size(1), 1) for each in (mean, scale))
    out.view(x.shape).copy_(_affine((x - centre) * factor, weight, bias, (-1, 1)))


@implements("native_group_norm", name="group_norm", across="batches", devices=BOTH)
def group_norm(
    x: Tensor, weight: _Optional, bias: _Optional, samples: int, channels: int, places: int, groups: int, eps: float
) -> Served:
    if groups < 1 or channels % groups or x.numel() != samples * channels * places:
        return None
    if not _suit(x, channels, _may_mix(x), weight, bias):
        return None
    dense = x.contiguous().view(samples, channels, places)
    grouped = dense.view(samples, groups, -1)
    variance, mean = moments(grouped, [2], False, accumulator(x.dtype))
    out, (means, scales) = x.new_empty(x.shape), _statistics(x, (samples, groups), _widest(x, weight, bias))
    _standardise(out, means, scales, dense, mean, variance, weight, bias, eps, channels // groups)
    return (in_format_of(x, out), means, scales), "fixed_point"


def _statistics(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)


def keeps_rows_apart(
    x: Tensor, weight: _Optional, bias: _Optional, mean: _Optional, variance: _Optional, training: bool,
    *_: object, **__: object,
) -> bool:  # fmt: skip
    """Training mixes samples by definition. But instance norm arrives as training on one sample with many channels."""
    return not training or (x.dim() > 2 and x.size(0) == 1 and x.is_contiguous())


@implements("native_batch_norm", name="batch_norm", across="batches", devices=BOTH, only_if=keeps_rows_apart)
@implements(
    "_native_batch_norm_legit", name="batch_norm", across="batches", devices=BOTH, only_if=keeps_rows_apart,
    all_forms=False,
)  # fmt: skip
def batch_norm(
    x: Tensor, weight: _Optional, bias: _Optional, running_mean: _Optional, running_var: _Optional,
    training: bool, momentum: float, eps: float, *, saves: bool = True,
) -> Served:  # fmt: skip
    parameters = weight, bias, running_mean, running_var
    if x.dim() < 2 or not _suit(x, x.size(1), True, *parameters) or (running_mean is None) != (running_var is None):
        return None
    channels, kept = x.size(1), _widest(x, *parameters) if x.is_cpu else accumulator(x.dtype)
    if _is_channels_last(x):
        x = x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
        dense = x.movedim(1, -1).view(-1, channels, 1)
    else:
        x = x.contiguous()
        dense = x.view(x.size(0), channels, -1)
    if training:
        variance, mean = moments(dense, [0, 2], False, accumulator(x.dtype))
        count = length(dense, [0, 2])
        if running_mean is not None and running_var is not None:
            _update(running_mean, running_var, mean, variance, count, momentum)
    elif running_mean is None or running_var is None:
        return None
    else:
        mean, variance = running_mean.view(-1), running_var.view(-1)
    saves = training or (saves and not x.is_cpu)
    out, saved = torch.empty_like(x), _statistics(x, (channels * saves,), kept)
    means, scales = saved if saves else (None, None)
    # As the input lies in memory.
    _standardise(
        out.as_strided(dense.shape, dense.stride()), means, scales, dense, mean, variance, weight, bias, eps, 0
    )
    return (out, *saved), "fixed_point"


def _update(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, count: int, momentum: float
) -> None:
    if level.current is not Level.HARDWARE:
        for running, new in (running_mean, mean), (running_var, variance * count / (count - 1)):
            running.copy_(running.to(new.dtype) * (1 - momentum) + new * momentum)
        return
    dense = running_mean.contiguous(), running_var.contiguous()
    backend.pick(update, mean)(dense[0].view(-1), dense[1].view(-1), mean, variance, count, momentum)
    for running, copy in zip((running_mean, running_var), dense, strict=True):
        if copy is not running:
            running.copy_(copy)


def _with_reserve(served: Served) -> Served:
    if served is None:
        return None
    return (*served[0], served[0][0].new_empty(0, dtype=torch.uint8)), served[1]


@implements("cudnn_batch_norm", name="batch_norm", across="batches", only_if=keeps_rows_apart, all_forms=False)
def cudnn_batch_norm(
    x: Tensor, weight: Tensor, bias: _Optional, running_mean: _Optional, running_var: _Optional,
    training: bool, momentum: float, eps: float,
) -> Served:  # fmt: skip
    return _with_reserve(batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps, saves=False))


@implements("_batch_norm_no_update", name="batch_norm", across="batches", devices=BOTH)
def batch_norm_no_update(
    x: Tensor, weight: _Optional, bias: _Optional, running_mean: _Optional, running_var: _Optional,
    momentum: float, eps: float,
) -> Served:  # fmt: skip
    return _with_reserve(batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps))


def _is_one_sample(x: Tensor, weight: _Optional, bias: _Optional, training: bool, *_: object, **__: object) -> bool:
    return keeps_rows_apart(x, weight, bias, None, None, training)


@implements(
    "_native_batch_norm_legit.no_stats", name="batch_norm", across="batches", devices=BOTH, only_if=_is_one_sample
)
def batch_norm_no_stats(
    x: Tensor, weight: _Optional, bias: _Optional, training: bool, momentum: float, eps: float
) -> Served:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


@implements("_weight_norm_interface", name="weight_norm", across="batches", devices=BOTH, planned=False)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Served:
    if not v.dim() or dim not in (0, v.dim() - 1) or not _suit(v, v.size(dim), False, g):
        return None
    wide, others = accumulator(v.dtype), [each for each in range(v.dim()) if each != dim]
    norms = total(v, others, True, wide, "square", root=True)
    return ((v * (g.reshape(norms.shape) / norms)).to(v.dtype).contiguous(), norms.view(g.shape)), "fixed_point"
