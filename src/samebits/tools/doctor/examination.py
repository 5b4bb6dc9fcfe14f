"""`samebits.doctor`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from samebits.mode import environment, machine
from samebits.runtime import tf32
from samebits.tools.doctor import hardware
from samebits.tools.doctor.experiments import EXPERIMENTS
from samebits.tools.doctor.result import DoctorFinding, DoctorResult, Experiment
from samebits.version import NUMERICS_VERSION, TESTED_TORCH, __version__

_REPORT_IT = "Use a tested release of torch, and report this with the output of `samebits doctor --json`."


def doctor() -> DoctorResult:
    """Describe this machine, hold its environment against the mode's rules, and run short experiments.

    They run on the current GPU where there is one, which starts CUDA. Generators and settings are left as they were.
    """
    findings, fingerprint = list(_findings()), _fingerprint()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    experiments = []
    with _without_faults(), warnings.catch_warnings(action="ignore"), torch.autocast(device.type, enabled=False):
        for name, experiment in EXPERIMENTS.items():
            try:
                outcome = experiment(device)
            except Exception as error:
                problem = f"The experiment {name!r} could not run: {type(error).__name__}: {error}"
                fix = f"If the GPU is full, free it. Otherwise: {_REPORT_IT}"
                findings.append(DoctorFinding("failure", name, problem, fix))
                continue
            experiments.append(Experiment(name, outcome.summary, outcome.values))
            if outcome.fault is not None:
                findings.append(DoctorFinding("error", name, f"The experiment {name!r} {outcome.fault}.", _REPORT_IT))
    levels = {finding.level for finding in findings}
    return DoctorResult(
        verdict="unhealthy" if "error" in levels else "inconclusive" if "failure" in levels else "healthy",
        fingerprint=fingerprint,
        findings=tuple(findings),
        device=fingerprint["device_name"] if device.type == "cuda" else "the CPU",
        experiments=tuple(experiments),
    )


def _fingerprint() -> dict[str, Any]:
    return {
        "samebits_version": __version__,
        "numerics_version": NUMERICS_VERSION,
        **machine.software(),
        **machine.gpus(),
        "hash_seed": environment.hash_seed(),
        "tf32_allowed_for": ", ".join(filter(tf32.allowed, tf32.KINDS)) or "nothing",
        **machine.changeable(),
        **machine.packages(),
    }


def _findings() -> Iterator[DoctorFinding]:
    for found in environment.findings(os.environ):
        yield DoctorFinding("error" if found.breaks_determinism else "warning", found.name, found.problem, found.fix)
    if ".".join(str(torch.__version__).split(".")[:2]) not in TESTED_TORCH:
        problem = f"samebits has not been tested with torch {torch.__version__}."
        yield DoctorFinding("warning", "torch", problem, f"Upgrade samebits, or use torch {' or '.join(TESTED_TORCH)}.")
    yield from hardware.findings()
    if torch.backends.cudnn.benchmark:
        problem = "torch.backends.cudnn.benchmark is on, so convolutions are chosen by timing."
        yield DoctorFinding("warning", "cudnn.benchmark", problem, "Enter the mode afterwards, which switches it off.")
    if environment.hash_seed() is None:
        problem = "The hash seed is random, so sets of strings change their order from run to run."
        yield DoctorFinding("note", "PYTHONHASHSEED", problem, "Use `samebits run`, or set PYTHONHASHSEED=0.")


@contextmanager
def _without_faults() -> Iterator[None]:
    """The mode refuses to start with these variables, and the experiments should run all the same."""
    faulty = [found.name for found in environment.findings(os.environ) if found.breaks_determinism]
    removed = {name: os.environ.pop(name) for name in faulty}
    try:
        yield
    finally:
        os.environ.update(removed)
