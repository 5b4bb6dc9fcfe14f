"""An activation, by its definition in `elementary/functions.py`, computed in float32 and rounded once."""

from torch import Tensor

from samebits.ops._core.elementary.functions import FUNCTIONS
from samebits.ops._core.reference.elementary import evaluate


def activate(out: Tensor, x: Tensor, factor: Tensor | None, name: str, parameters: tuple[float, ...]) -> None:
    """out = function(x) * factor. The tensors are dense, with the same strides, and `out` may be `x`."""
    wide = x.float()
    result = evaluate(FUNCTIONS[name], wide, *(wide.new_tensor(each) for each in parameters))
    out.copy_(result if factor is None else result * factor.float())
