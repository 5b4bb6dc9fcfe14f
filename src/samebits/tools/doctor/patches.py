"""`samebits doctor --patches`. Patches can't be undone, so a child process makes them all and reports its inventory."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from itertools import groupby
from pathlib import Path

from samebits._patching import OWNERS, Patch, inventory
from samebits.errors import SamebitsError
from samebits.launcher import command, handover
from samebits.mode import environment
from samebits.mode.settings import Settings
from samebits.tools._text import printable
from samebits.tools.record.plan import Plan

_LEGEND = (
    "A waiting patch is placed when its module is imported; --import MODULE shows the outcome. One with no place does "
    "not fit this release.\nA few more are made on demand, such as those of `check`'s experiments."
)


def collect(modules: Sequence[str] = ()) -> list[Patch]:
    """Those of a process under the launcher, a recording and an audit, once it has imported torch and `modules`."""
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        found = Path(folder, "patches.json")
        argv = [sys.executable, "-m", __name__, str(found), *modules]
        # The launcher would refuse to start with these.
        faulty = {each.name for each in environment.findings(os.environ)}
        environ = {name: value for name, value in os.environ.items() if name not in faulty}
        environ = command.prepare(handover.Run(Settings()), environ, argv)
        environ = Plan(folder, last=0, thorough=True, rewrite=True, files=None).environ(environ)
        done = subprocess.run(argv, env=environ, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if not found.exists():
            last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise SamebitsError(f"The process that lists the patches failed: {printable(last)}")
        patches = [Patch(*fields) for fields in json.loads(found.read_bytes())]
    return sorted(dict.fromkeys(patches), key=lambda each: (OWNERS.index(each.owner), each.reason, each.name))


def as_text(patches: Sequence[Patch]) -> str:
    lines = []
    for (owner, reason), group in groupby(patches, lambda each: (each.owner, each.reason)):
        lines += [f"{owner}: {reason}", *(f"  {each.state:8}  {each.name}" for each in group)]
    counts = ", ".join(f"{count} {state}" for state, count in Counter(each.state for each in patches).most_common())
    order = f"On one Python name a call passes through: {', '.join(reversed(OWNERS))}, the original."
    return "\n".join([*lines, "", f"{counts}.", order, _LEGEND])


def _in_this_process(modules: Sequence[str]) -> list[Patch]:
    from samebits.mode.precision.scope import precision
    from samebits.mode.rng import passes
    from samebits.runtime import dispatch
    from samebits.tools._sandbox import hooks
    from samebits.tools.precision.start import audit_precision

    passes.install()
    for module in modules:
        import_module(module)
    with precision("ieee"), audit_precision():
        pass
    # Last, since there is no supervisor for them to tell.
    hooks.watch_writers("")
    return [*inventory(), *dispatch.inventory()]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_in_this_process(sys.argv[2:])))
