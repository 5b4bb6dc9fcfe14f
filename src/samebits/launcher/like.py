"""`samebits run --like`: what can be taken over from an earlier report, and what still differs."""

import itertools
import os
import re
from collections.abc import Mapping

from samebits.errors import FormatError, SettingError
from samebits.formats.report import Report, file_name
from samebits.formats.variables import ARRAY_VARIABLES, PORTABLE
from samebits.mode import environment
from samebits.mode.settings import Settings, checked_integer, rank_from_environment

_COMPARED = (
    "seed",
    "deterministic",
    "warn_only",
    "fill_memory",
    "seeded_packages",
    "samebits_version",
    "numerics_version",
    "python_version",
    "pytorch_version",
    "platform",
    "cpu_model",
    "cpu_count",
    "cpu_instruction_set",
    "cuda_version",
    "cudnn_version",
    "driver_version",
    "device_count",
    "device_name",
    "git_commit",
    "tuning_hash",
)
# What the bits don't depend on across hardware. Python, the system and other packages still compute outside torch.
_OF_THE_MACHINE = re.compile(
    r"(pytorch_version|cpu_\w+|cuda_version|cudnn_version|driver_version|device_name|tuning_hash|threads|tf32 .*"
    r"|package (torch|triton|nvidia-.*|cuda-.*)): "
)
# Each can run the ones before it.
_INSTRUCTION_SETS = ("DEFAULT", "AVX2", "AVX512")
_MOST_PACKAGES_NAMED = 20
_REPORT_NAME = r"reproducibility_report(\.rank\d+)?\.json"


def settings(earlier: Report) -> Settings:
    try:
        if earlier["hash_seed"] is not None:
            checked_integer("hash_seed", earlier["hash_seed"], 0, 2**32 - 1)
        threads = earlier["at_start"]["threads"]
        # A table that is gone shows among the differences.
        table = earlier["tuning_table"] if os.path.isfile(earlier["tuning_table"] or "") else None
        taken = Settings(earlier["seed"], True, earlier["warn_only"], earlier["fill_memory"], threads, tuning=table)
        return taken._replace(across=earlier["at_start"]["across"]).checked()
    except SettingError as error:
        raise FormatError(f"The report is damaged: {error}") from None


def is_portable(run: Report) -> bool:
    """Whether it kept the promise across hardware from its start to its end."""
    return run["at_start"]["across"] == run["across"] == "hardware" and not run["nondeterministic_ops"]


def run_dir_beside(path: str, run_dir: str) -> str:
    """`run_dir`, or a new folder inside it if the reports there are the earlier run's only record."""
    folder = path if os.path.isdir(path) else os.path.dirname(os.path.realpath(path))
    is_kept_there = os.path.isdir(path) or re.fullmatch(_REPORT_NAME, os.path.basename(os.path.realpath(path)))
    if not (is_kept_there and os.path.isdir(run_dir) and os.path.samefile(folder, run_dir)):
        return run_dir
    # Where each rank has a launcher of its own, they all choose the same folder.
    name = file_name(rank_from_environment())
    folders = (os.path.join(run_dir, f"repeat{number}") for number in itertools.count(1))
    return next(each for each in folders if not os.path.lexists(os.path.join(each, name)))


def variables(earlier: Report, environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` with the earlier run's values. Only listed names are taken, whatever else the file holds."""
    recorded = {name: value for name, value in earlier["at_start"]["environment"].items() if value.isprintable()}
    taken = {name: value for name, value in environ.items() if name not in PORTABLE}
    for name in PORTABLE:
        # A value that the mode refuses here gives way to the default, and shows among the differences.
        if name in recorded and not environment.faults({name: recorded[name]}):
            taken[name] = recorded[name]
    # The tasks of an array that are all given one report must still differ from each other.
    if not any(name in environ for name in ARRAY_VARIABLES):
        taken |= {name: recorded[name] for name in ARRAY_VARIABLES if name in recorded}
    if earlier["hash_seed"] is not None:
        taken["PYTHONHASHSEED"] = str(earlier["hash_seed"])
    taken.pop("ATEN_CPU_CAPABILITY", None)
    return taken


def can_lower(native: str, wanted: str) -> bool:
    """Whether torch can be told to use `wanted` on a CPU that has `native`. A higher set would crash it."""
    known = {native, wanted} <= set(_INSTRUCTION_SETS)
    return known and _INSTRUCTION_SETS.index(wanted) < _INSTRUCTION_SETS.index(native)


def differences(earlier: Report, now: Report) -> list[str]:
    """A line for each thing that may give this run other bits than the earlier one."""
    # A run that never imported torch had no use for the mode.
    compared = [name for name in _COMPARED if name != "deterministic" or earlier["mode_entered"]]
    lines = _changed({name: earlier[name] for name in compared}, {name: now[name] for name in compared})
    before, after = (
        {
            "across": start["across"],
            "threads": start["threads"],
            **{f"tf32 {name}": value for name, value in start["tf32"].items()},
            **{name: start["environment"].get(name) for name in PORTABLE + ARRAY_VARIABLES},
        }
        for start in (earlier["at_start"], now["at_start"])
    )
    lines += _changed(before, after)
    if earlier["launcher"]:
        lines += _changed(*({"reductions": run["reductions"] or "exact"} for run in (earlier, now)))
    packages = [f"package {line}" for line in _changed(earlier["packages"], now["packages"])]
    if is_portable(earlier) and is_portable(now):
        # A script may split its batch among several GPUs.
        one_device = max(earlier["device_count"], now["device_count"]) <= 1
        lines = [line for line in lines if not (one_device and line.startswith("device_count"))]
        lines, packages = ([line for line in each if not _OF_THE_MACHINE.match(line)] for each in (lines, packages))
    lines += packages[:_MOST_PACKAGES_NAMED]
    if len(packages) > _MOST_PACKAGES_NAMED:
        lines.append(f"and {len(packages) - _MOST_PACKAGES_NAMED} more packages")
    if earlier["hash_seed"] is None:
        lines.append("hash_seed: it was random, and can't be recovered")
    if not earlier["launcher"]:
        lines.append("launcher: that run had none, so its unseeded generators and directory order can't be recovered")
    for run, which in ((earlier, "that run"), (now, "this run")):
        if run["git_dirty"]:
            lines.append(f"git_dirty: the code of {which} has uncommitted changes")
    if earlier["nondeterministic_ops"]:
        lines.append(f"nondeterministic_ops: that run used {earlier['nondeterministic_ops']!r}")
    return lines


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    # repr keeps a file's control characters away from the terminal.
    return [
        f"{repr(name)[1:-1]}: was {before.get(name)!r}, is {after.get(name)!r}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
