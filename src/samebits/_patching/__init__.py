"""The one way to replace a name of another package. It imports no torch.

A `Patcher` carries an owner and a reason, and each patch that it makes is listed in `inventory()`:

    _patch = Patcher("launcher", "give each thread a seed of its own")
    _patch.wrap(threading.Thread, "start", start)               # start(original, *args, **kwargs)
    _patch.wrap("multiprocessing.pool", "Pool.imap", imap)      # a module's name waits for its import
    _patch.wrap_builtin(os, "listdir", listdir)                 # still binds, compares and pickles as a built-in
    _patch.replace(torch.Generator, "seed", make)               # make(original) gives any new value
    _patch.set(SomeClass, "name", property(get))                # with no use for the original, or no original
    _patch.rebind(time, ["time"], where)                        # names that `from time import time` has bound
    _patch.when_imported("optuna", action)                      # action(module) makes several patches

`wrap` and `wrap_builtin` put exactly one frame, of `samebits._patching.wrapping`, between the caller and the
replacement. `replace` and `set` put none. Patches last for the life of the process.

Order. On one Python name the owners stack as in `OWNERS`, whichever came first. A call passes through

    audit -> recorder -> mode -> launcher -> sandbox -> the original

so a tool sees what the program asked for, and the sandbox sees what is finally done. One owner's later patch goes
outside its earlier one. If other code has replaced the name in between, its replacement counts as the original.

At the dispatcher, the recorder is a dispatch mode. It sees an op after any kernel at an autograd key, and before any
at a device's key. Kernels from `samebits.runtime.dispatch.override` stack on one op and key in the same order.
"""

from samebits._patching.patcher import OWNERS, Patch, Patcher, ignore, inventory
from samebits._patching.wrapping import Function

__all__ = ["OWNERS", "Function", "Patch", "Patcher", "ignore", "inventory"]
