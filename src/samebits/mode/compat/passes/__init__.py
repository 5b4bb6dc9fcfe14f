"""What the mode rewrites in the graphs that Inductor compiles. Importing this package imports the compiler."""

from contextlib import AbstractContextManager
from typing import Any

from samebits.mode.compat.passes.flex import serve_captured_gradients
from samebits.mode.compat.passes.messages import fuse_message_passing
from samebits.ops.attention import captured
from samebits.ops.indexing import messages as message_ops
from samebits.runtime import passes, scalar_functions


def added() -> AbstractContextManager[Any]:
    return passes.added([fuse_message_passing, serve_captured_gradients], [message_ops, captured, scalar_functions])
