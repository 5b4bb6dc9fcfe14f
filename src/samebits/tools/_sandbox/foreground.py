"""One run in the user's terminal, for a command that cuts the script short."""

import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from samebits.tools._sandbox import files, processes
from samebits.tools._sandbox.running import Sandbox


def run(argv: Sequence[str], environ: Mapping[str, str], passing: str, quiet: bool = False) -> int:
    """The command's exit status. Signals go to the command, and only its writes in the folder `passing` last."""
    folder = tempfile.mkdtemp(prefix="samebits-")
    try:
        with processes.interruptible(), Sandbox(folder, [passing], quiet=quiet) as sandbox:
            for sentence in sandbox.unprotected:
                print(f"samebits: {sentence}", file=sys.stderr)

            def pass_on(number: int, _: object) -> None:
                # The terminal sends Ctrl-C to the command too.
                if number != signal.SIGINT or processes.foreground_group() != os.getpgrp():
                    sandbox.send_signal(number)

            with processes.handling(pass_on):
                status, written = sandbox.run(argv, environ, None, Path(folder, "files"))
    finally:
        files.remove_tree(folder)
    if written:
        count = "1 file" if len(written) == 1 else f"{len(written):,} files"
        print(f"samebits: --stop-after leaves files as they were, so changes to {count} were undone.", file=sys.stderr)
    return status
