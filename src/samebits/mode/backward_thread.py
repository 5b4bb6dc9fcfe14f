"""Keeps backward passes on the thread that calls them.

Autograd has a thread for each device, and adds a tensor's gradients in the order in which they arrive. So a graph that
spans the CPU and a GPU, or two GPUs, varies with timing. One thread also spares each pass two handovers, and runs our
Python kernels on a warm core.
"""

import threading

import torch


class _Thread(threading.local):
    was_threaded: bool | None = None  # None while the switch is not ours


_thread = _Thread()


def keep(wanted: bool) -> None:
    """PyTorch's switch belongs to a thread, so this acts on the calling one alone."""
    if wanted:
        if _thread.was_threaded is None:
            _thread.was_threaded = torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)
    elif _thread.was_threaded is not None:
        torch.autograd.set_multithreading_enabled(_thread.was_threaded)
        _thread.was_threaded = None
