"""Keeps PyTorch's cuBLAS workspaces as large as it believes them to be."""

import torch


def drop_small_workspaces() -> None:
    """Call after setting CUBLAS_WORKSPACE_CONFIG=:4096:8 where it was unset.

    torch 2.11 reads the variable on every call, and hands cuBLAS the new size with the buffer that it allocated for the
    old one. Only on Hopper is the default as large. Releases that can resize the workspace do so by themselves.
    """
    if not torch.cuda.is_initialized() or hasattr(torch.backends.cuda, "cublas_workspace_size"):
        return
    if any(torch.cuda.get_device_capability(device)[0] != 9 for device in range(torch.cuda.device_count())):
        torch._C._cuda_clearCublasWorkspaces()
