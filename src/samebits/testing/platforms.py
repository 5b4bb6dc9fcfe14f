"""Names the platform that a golden digest holds for."""

import platform

import torch

from samebits.mode import machine
from samebits.version import NUMERICS_VERSION


def platform_key() -> str:
    """All that is known to change bits."""
    software, gpu = machine.software(), machine.gpus()["device_name"]
    hardware = [software["cpu_model"], software["cpu_instruction_set"], f"{torch.get_num_threads()} threads", gpu]
    versions = [f"torch {torch.__version__}", f"numerics {NUMERICS_VERSION}"]
    return ", ".join(filter(None, [f"{platform.system()} {platform.machine()}", *hardware, *versions]))
