"""Keeps PyTorch's cuBLAS workspaces as large as it believes them to be."""

import os

import torch


def _reads_on_every_call() -> bool:
    return not hasattr(torch.backends.cuda, "cublas_workspace_size")


def drop_small_workspaces() -> None:
    """Call after setting CUBLAS_WORKSPACE_CONFIG=:4096:8 where it was unset.

    torch 2.11 reads the variable on every call, and hands cuBLAS the new size with the buffer that it allocated for the
    old one. Only on Hopper is the default as large. Releases that can resize the workspace do so by themselves.
    """
    if not torch.cuda.is_initialized() or not _reads_on_every_call():
        return
    if any(torch.cuda.get_device_capability(device)[0] != 9 for device in range(torch.cuda.device_count())):
        torch._C._cuda_clearCublasWorkspaces()


def kept_another_size() -> bool:
    """Call at the same time. Later releases read the variable once, and by now may have settled on their default."""
    if not torch.cuda.is_initialized() or _reads_on_every_call() or torch.version.hip:
        return False
    return bool(torch.backends.cuda.cublas_workspace_size() != 4096 * 1024 * 8)  # type: ignore[attr-defined]


def hide_hoppers_default() -> None:
    """For a machine whose GPUs are all Hopper, where :4096:8 is the size that PyTorch takes unasked.

    torch 2.11 compiles a regular expression at every matmul while the variable is set, which slows a step that the
    host bounds by a fifth. `os.environ` keeps the value, and assigning to it shows it to PyTorch again.
    """
    if _reads_on_every_call() and os.environ.get("CUBLAS_WORKSPACE_CONFIG") == ":4096:8":
        os.unsetenv("CUBLAS_WORKSPACE_CONFIG")
