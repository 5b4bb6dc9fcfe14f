"""Runs first in the tests' child processes, where collecting garbage took a quarter of the time.

Importing torch makes half a million objects that stay to the end.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
