"""Dropout in one launch, which saves a byte for each element.

PyTorch goes to `native_dropout` on a GPU only. Its channel and alpha dropouts are made of `bernoulli_` everywhere.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend, elementwise
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.elementary.terms import Term
from samebits.ops._core.registry import Served, implements
from samebits.ops.random import drawing
from samebits.ops.random.keys import draw_key
from samebits.ops.random.reference import words as reference
from samebits.ops.random.reference.philox import threshold

_DROPOUT: dict[str, Any] = drawing.RANDOM | {"name": "dropout"}
_WITHOUT_DRAWS: dict[str, Any] = _DROPOUT | {"planned": True}


def _drops(x: Tensor, p: float, train: bool) -> bool:
    """Otherwise PyTorch returns its input, or raises."""
    return train and 0 < p <= 1 and x.numel() > 0


def _scaled(x: Term, kept: Term, scale: Term) -> Term:
    return x * (kept * scale)


@implements("dropout", **_DROPOUT, composite=True, only_if=_drops)
def dropout(x: Tensor, p: float, train: bool) -> Served:
    return torch.native_dropout(x, p, True)[0], None


@implements("dropout_", **_DROPOUT, composite=True, only_if=_drops)
def dropout_(x: Tensor, p: float, train: bool) -> Served:
    return x.copy_(torch.native_dropout(x, p, True)[0]), None


@implements("native_dropout", **_DROPOUT)
def native_dropout(x: Tensor, p: float, train: bool | None) -> Served:
    if train is False or not x.numel():
        return (x.clone(), torch.ones_like(x, dtype=torch.bool)), "philox"
    if x.dtype not in FLOATS or not 0 <= p <= 1:
        return None
    key, scale = draw_key(x.device), 0.0 if p == 1 else 1 / (1 - p)
    if not x.is_contiguous():
        kept = drawing.kept(key, x, p)
        return (elementwise.apply(_scaled, x, kept, scale, out=torch.empty_like(x)), kept), "philox"
    out, kept = torch.empty_like(x), x.new_empty(x.shape, dtype=torch.bool)
    backend.pick(reference.drop, x)(out, kept, x, key, threshold(p), scale)
    return (out, kept), "philox"


@implements("native_dropout_backward", **_WITHOUT_DRAWS)
def native_dropout_backward(upstream: Tensor, kept: Tensor, scale: float) -> Served:
    return elementwise.serve(_scaled, upstream, kept, scale) if upstream.dtype in FLOATS else None
