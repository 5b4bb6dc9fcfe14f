"""What our kernels need at run time. Where Triton launches them, it builds its bindings and launchers from C."""

import os
import shutil
import sysconfig

import torch
import triton
from triton.runtime.cache import get_cache_manager

from samebits.runtime import driver


def fault() -> str | None:
    """Why Triton can't launch kernels here, with the remedy. It may also raise."""
    if torch.version.hip is None:
        driver.library()
        get_cache_manager("00")
        return None
    # Triton's cache may hold what the first kernels need and not the next, so the tools are looked for first.
    if not (triton.knobs.build.impl or triton.knobs.runtime.interpret):
        named = os.environ.get("CC")
        if named is not None and not shutil.which(named):
            return f"CC names {named!r}, which is not a program; set it to a C compiler"
        if named is None and not (shutil.which("gcc") or shutil.which("clang")):
            return "Triton finds no C compiler; install gcc or clang, or set CC"
        if not any(os.path.exists(os.path.join(folder, "Python.h")) for folder in _include_folders()):
            return "Triton finds no Python.h; install Python's headers, as the package python3-dev has them"
    triton.runtime.driver.active.get_current_target()
    return None


def _include_folders() -> list[str]:
    # Debian's own scheme points away from the headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    searched = (os.environ.get(name, "").split(os.pathsep) for name in ("CPATH", "C_INCLUDE_PATH"))
    return [sysconfig.get_path("include", scheme), *(folder for folders in searched for folder in folders if folder)]
