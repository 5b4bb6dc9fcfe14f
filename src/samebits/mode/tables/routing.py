"""A router's top-k. PyTorch's repeats as it is: ours is quicker, and says which of equals it takes."""

from samebits.mode.adapters import with_outputs
from samebits.mode.tables.entry import Override, always
from samebits.ops.moe.routing import is_short, topk

ENTRIES = tuple(
    Override("topk", schema, adapter, replay=False, only_if=only_if, native_repeats=always)
    for schema, adapter, only_if in (
        ("topk", topk, is_short),
        ("topk.values", with_outputs(topk), lambda *args, **_: is_short(*args)),
    )
)
