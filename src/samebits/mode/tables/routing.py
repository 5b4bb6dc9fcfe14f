"""A router's top-k. PyTorch's repeats as it is: ours is quicker, and says which of equals it takes."""

from samebits.mode.adapters import with_outputs
from samebits.mode.tables.entry import Override
from samebits.ops.routing import is_short, topk

ENTRIES = (
    Override("topk", "topk", topk, replay=False, only_if=is_short),
    Override("topk", "topk.values", with_outputs(topk), replay=False, only_if=lambda *args, **_: is_short(*args)),
)
