"""The fused ops behind `scaled_dot_product_attention`."""

from samebits.mode.tables.entry import Override
from samebits.ops import attention

ENTRIES = tuple(
    Override(op, f"_scaled_dot_product_{name}", adapter, on_cpu="never", replay=False)
    for op, name, adapter in (
        ("attention", "flash_attention", attention.flash),
        ("attention", "flash_attention_backward", attention.flash_backward),
        ("attention", "efficient_attention", attention.efficient),
        ("attention", "efficient_attention_backward", attention.efficient_backward),
        ("attention", "cudnn_attention_backward", attention.cudnn_backward),
    )
)
