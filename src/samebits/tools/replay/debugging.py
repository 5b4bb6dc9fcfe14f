"""`samebits replay --pdb`."""

import builtins
import pdb
import sys
from types import FrameType

from torch import Tensor

from samebits.tools.record import places


def stop(thread: int, message: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """In the innermost frame of the script or of a library. A GPU's backward ops run on a thread that has neither."""
    frame: FrameType | None = sys._current_frames()[thread]
    while frame is not None and not (places.is_users_frame(frame) or places.is_librarys_frame(frame)):
        frame = frame.f_back
    vars(builtins).update(op_inputs=inputs, op_outputs=outputs)
    print(f"samebits: {message}", flush=True)
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    debugger.interaction(frame or sys._getframe(), None)
