"""The fused ops behind `scaled_dot_product_attention`."""

from samebits.mode.tables.entry import Override
from samebits.ops.attention import ops as attention

ENTRIES = tuple(
    Override("attention", f"_scaled_dot_product_{name}", adapter, on_cpu="never", replay=False, only_if=only_if)
    for name, adapter, only_if in (
        ("flash_attention", attention.flash, None),
        ("flash_attention_backward", attention.flash_backward, None),
        ("efficient_attention", attention.efficient, attention.in_halves),
        ("efficient_attention_backward", attention.efficient_backward, attention.in_halves),
        ("cudnn_attention_backward", attention.cudnn_backward, None),
    )
)
