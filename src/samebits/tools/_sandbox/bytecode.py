"""Keeps the modules that Python compiled in one run, so that the next need not compile them again."""

import os
import re
from collections.abc import Container
from contextlib import suppress

from samebits.tools._sandbox import files

_COMPILED = re.compile(r"(.*)/__pycache__/([^/]+?)\.[^./]+(\.opt-\d)?\.pyc")
_INSTALLED = re.compile(r"/(site-packages|dist-packages|lib/python3[.\dt]*)/")


class Bytecode:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        # The user's compiled modules, by real path, with where each is kept. Later runs start with these in place.
        self.carried: dict[str, str | None] = {}

    def take(self, path: str, file: str | None, changed: Container[str]) -> None:
        """Keep the `file` that a run wrote at `path`, if it is bytecode whose source the run left unchanged."""
        match = _COMPILED.fullmatch(path)
        if not (file and match) or (source := f"{match[1]}/{match[2]}.py") in changed or not os.path.isfile(source):
            return
        with suppress(OSError):
            if _INSTALLED.search(path):
                # Written to the real folder, as any import does. Otherwise each check would compile all of torch again.
                files.link_or_copy(file, part := f"{path}.{os.getpid()}")
                os.replace(part, path)
            else:
                os.makedirs(os.path.dirname(kept := self.folder + path), exist_ok=True)
                os.replace(file, kept)
                self.carried[path] = kept
