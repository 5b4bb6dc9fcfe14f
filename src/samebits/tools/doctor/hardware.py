"""What samebits does differently on this machine's devices, and what it refuses."""

from collections.abc import Iterator

import torch

from samebits.mode.compat import devices
from samebits.ops._core import backend
from samebits.runtime import cudnn
from samebits.runtime.plans import launcher
from samebits.tools.doctor.result import DoctorFinding

_CHECK_IT = "Run `samebits check` on your script before you rely on it."


def findings() -> Iterator[DoctorFinding]:
    for name in devices.unvouched():
        problem = f"Ops on the {name} device may vary with no error, so the mode raises when it is used."
        yield DoctorFinding("warning", name, problem, devices.REMEDY)
    if torch.cuda.is_available():
        if fault := launcher.failure():
            problem = f"The native launcher can't be built, so each small call takes some 50 µs longer: {fault[:300]}"
            yield DoctorFinding("warning", "launcher", problem, "Install GCC 11 or later, or name a compiler in CXX.")
        found = (_of_gpu(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
        yield from dict.fromkeys(finding for each in found for finding in each)


def _of_gpu(device: torch.device) -> Iterator[DoctorFinding]:
    if fault := backend.triton_fault(device.index):
        problem = (
            "samebits' GPU kernels can't run. The mode takes PyTorch's deterministic kernels where there are any, "
            "and far slower plain-torch ones elsewhere."
        )
        yield DoctorFinding("warning", "triton", problem, f"{fault}.")
    if torch.version.hip:
        problem = "samebits' kernels are compiled for ROCm in its tests, but have never run on it."
        yield DoctorFinding("warning", "rocm", problem, _CHECK_IT)
        return
    major, minor = torch.cuda.get_device_capability(device)
    name = f"sm_{major}{minor}"
    if backend.before_ampere(device):
        problem = f"On {name}, grouped products and recurrences take plain-torch paths, which are slower."
        yield DoctorFinding("note", name, problem, "For speed, use a GPU of compute capability 8.0 or later.")
    if major == 10:
        problem = f"On {name}, Triton's tcgen05 products can race. samebits' kernels avoid them; others' may not."
        yield DoctorFinding("note", name, problem, "If another package's Triton kernel varies, set DISABLE_MMA_V5=1.")
    if major != 9:
        yield DoctorFinding("note", name, f"samebits' kernels have run on Hopper only, and not on {name}.", _CHECK_IT)
    if cudnn.generation(device) is not None and (cudnn.frontend_release() or ()) < cudnn.LEAST_FRONTEND:
        problem = f"{cudnn.PACKAGE} is missing or too old, so attention's backward pass is slower and has other bits."
        yield DoctorFinding("warning", cudnn.PACKAGE, problem, f"pip install --upgrade {cudnn.PACKAGE}")
