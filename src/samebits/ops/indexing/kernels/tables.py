"""The gradient of an embedding's table, by the kernels that sort and add segments."""

from samebits.ops._core.backend import kernel_for
from samebits.ops.indexing.reference.tables import add_rows

# It picks each step's kernel itself.
kernel_for(add_rows)(add_rows)
