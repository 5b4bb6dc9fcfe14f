"""Runs first in the tests' child processes, where collecting garbage took a quarter of the time.

Importing torch makes half a million objects that stay to the end.
"""

import atexit
import gc
import sys

gc.set_threshold(1_000_000)


@atexit.register
def skip_the_last_collection():
    # From 3.9, Triton reports what is left as leaks.
    if tuple(map(int, getattr(sys.modules.get("triton"), "__version__", "0").split(".")[:2])) < (3, 9):
        gc.freeze()
