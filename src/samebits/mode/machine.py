"""The facts about this machine, its software and the user's code that a report holds. None of them starts CUDA."""

import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from samebits.mode import environment, nvml
from samebits.runtime import libraries, tf32


def software() -> dict[str, Any]:
    return {
        "python_version": platform.python_version(),
        "pytorch_version": str(torch.__version__),
        "platform": platform.platform(),
        "cpu_model": _cpu_model(),
        "cpu_count": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "cpu_instruction_set": torch.backends.cpu.get_cpu_capability(),
    }


def gpus() -> dict[str, Any]:
    count = torch.cuda.device_count()
    return {
        "cuda_available": count > 0,
        "cuda_version": torch.version.cuda,
        "cudnn_version": libraries.cudnn_version(),
        "driver_version": nvml.driver().version,
        "device_count": count,
        "device_name": _device_name() if count else None,
    }


def changeable() -> dict[str, Any]:
    """The settings that a script may change as it runs."""
    return {
        "threads": torch.get_num_threads(),
        "tf32": tf32.settings(),
        "environment": environment.recorded(),
    }


def packages() -> dict[str, Any]:
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # `distribution.metadata` would parse every header and the long description, which is many times slower.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or distribution.read_text("")
        headers = (text or "").partition("\n\n")[0]
        name, version = (re.search(rf"(?im)^{field}:[ \t]*(.*)", headers) for field in ("Name", "Version"))
        if name and version:
            # The first on the path is the one that gets imported.
            versions.setdefault(re.sub(r"[-_.]+", "-", name[1]).lower(), version[1])
    versions = dict(sorted(versions.items()))
    listing = "".join(f"{name}=={version}\n" for name, version in versions.items())
    return {"package_hash": hashlib.sha256(listing.encode()).hexdigest(), "packages": versions}


def commit(script: str | None = None) -> dict[str, Any]:
    """The commit of the repository that holds the script, or else the working directory."""
    script = script or getattr(sys.modules.get("__main__"), "__file__", None)
    folders = [os.path.dirname(os.path.abspath(script))] if script else []
    for folder in [*folders, "."]:
        if head := _git(folder, "rev-parse", "--verify", "HEAD"):
            changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
            return {"git_commit": head, "git_dirty": None if changes is None else bool(changes)}
    return {"git_commit": None, "git_dirty": None}


def _git(folder: str, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def _cpu_model() -> str | None:
    try:
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE)
    except OSError:
        found = None
    return found[1] if found else platform.processor() or None


def _device_name() -> str | None:
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name(0)
    known = nvml.driver().gpus
    index = libraries.physical_gpu_index()
    if index is not None and index < len(known):
        return known[index].name or None
    return None
