"""Reading and writing `reproducibility_report.json`. It needs no torch. docs/reference/formats.md has the fields."""

import json
import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import NoneType
from typing import Any

from samebits.errors import FormatError

FORMAT = "samebits-report"
FORMAT_VERSION = 1
MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16

Report = dict[str, Any]

_TEXT, _NUMBER = (str, NoneType), (int, NoneType)
FIELDS: dict[str, tuple[type, ...]] = {
    "format": (str,),
    "format_version": (int,),
    "samebits_version": (str,),
    "numerics_version": (int,),
    "timestamp_utc": (str,),
    "seed": (int,),
    "deterministic": (bool,),
    "warn_only": (bool,),
    "fill_memory": (bool,),
    "launcher": (bool,),
    "mode_entered": (bool,),
    "seeded_packages": (list,),
    "reductions": _TEXT,
    "rank": (int,),
    "hash_seed": _NUMBER,
    "python_version": (str,),
    "pytorch_version": (str,),
    "platform": (str,),
    "cpu_model": _TEXT,
    "cpu_count": _NUMBER,
    "cpu_instruction_set": (str,),
    "cuda_available": (bool,),
    "cuda_version": _TEXT,
    "cudnn_version": _NUMBER,
    "driver_version": _TEXT,
    "device_count": (int,),
    "device_name": _TEXT,
    "git_commit": _TEXT,
    "git_dirty": (bool, NoneType),
    "threads": (int,),
    "tf32": (dict,),
    "environment": (dict,),
    "at_start": (dict,),
    "tuning_table": _TEXT,
    "tuning_hash": _TEXT,
    "kernels": (list,),
    "triton_configs": (list,),
    "nondeterministic_ops": (list,),
    "warnings": (list,),
    "package_hash": (str,),
    "packages": (dict,),
}
# What a run adds to as it goes. Each is a sorted list of distinct strings, so that processes can merge theirs.
FINDINGS = ("kernels", "triton_configs", "nondeterministic_ops", "warnings")
_AT_START = {name: FIELDS[name] for name in ("threads", "tf32", "environment")}
# The fields of `tf32` and of `environment`. A test holds them equal to what the mode records.
TF32_FIELDS = (
    *("float32_matmul_precision", "cudnn_allow_tf32", "generic.all"),
    *(f"{backend}.{op}" for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
    *("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction", "allow_fp16_accumulation"),
)
VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "NCCL_ALGO",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
    "FLASH_ATTENTION_DETERMINISTIC",
    "MAMBA_DETERMINISTIC",
    "CAUSAL_CONV1D_DETERMINISTIC",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "CUBLASLT_WORKSPACE_SIZE",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_F32_DEFAULT",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "ATEN_CPU_CAPABILITY",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "PYTHONHASHSEED",
    "WORLD_SIZE",
    *("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "SGE_TASK_ID", "LSB_JOBINDEX"),
    *("AWS_BATCH_JOB_ARRAY_INDEX", "JOB_COMPLETION_INDEX"),
)
# No variable can hold these. The other surrogates stand for bytes that aren't UTF-8.
_NO_TEXT = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


def file_name(rank: int = 0) -> str:
    return f"reproducibility_report.rank{rank}.json" if rank else "reproducibility_report.json"


def read(path: str | os.PathLike[str]) -> Report:
    """Load and check a report, given its file or its run directory."""
    path = Path(path)
    if path.is_dir():
        path /= file_name()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FormatError(f"Can't read the report {path}: {error.strerror}. A run with a run_dir writes one.") from None
    try:
        return _checked(parse(data))
    except ValueError as error:
        raise FormatError(f"Can't use {path} as a report: {error}") from None


def is_foreign(path: Path) -> bool:
    """Whether a file is there that is no report, not even a damaged one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # An editor may have saved it as UTF-16.
        data = file.read(MAX_BYTES).replace(b"\0", b"")
    return FORMAT.encode() not in data and not f'{{\n  "format": "{FORMAT}'.encode().startswith(data)


def parse(data: bytes) -> object:
    if len(data) > MAX_BYTES:
        wide = json.detect_encoding(data).startswith("utf-16")
        hint = " It is UTF-16, which doubles its size: save it again as UTF-8." if wide else ""
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB.{hint}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError("it isn't UTF-8 or UTF-16 text. If an editor saved it, save it again as UTF-8.") from None
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])', text):
        depth += (0, 1, -1)[token.lastindex or 0]
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is cut short or isn't JSON ({error}).") from None


def _checked(report: object) -> Report:
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}". Give the {file_name()} that a run wrote.')
    check_version(report, FORMAT_VERSION)
    # Earlier releases wrote version 1 without these.
    for name, absent in (("tuning_table", None), ("tuning_hash", None), ("triton_configs", [])):
        report.setdefault(name, absent)
    report.setdefault("mode_entered", True)
    report.setdefault("seeded_packages", [])
    if report.setdefault("reductions", None) not in (None, "exact", "native"):
        raise ValueError(f'reductions is {report["reductions"]!r:.40}; expected "exact", "native" or null.')
    check_fields(report, FIELDS, "")
    check_fields(report["at_start"], _AT_START, "at_start.")
    # A later release may add fields at any level. No reader gets to see them.
    report = _known(report, FIELDS) | {"at_start": _known(report["at_start"], _AT_START)}
    for part in (report, report["at_start"]):
        part |= {"tf32": _known(part["tf32"], TF32_FIELDS), "environment": _known(part["environment"], VARIABLES)}
    strings = {name: report[name] for name in FINDINGS} | {
        "seeded_packages": report["seeded_packages"],
        "packages": report["packages"].values(),
        "environment": report["environment"].values(),
        "at_start.environment": report["at_start"]["environment"].values(),
    }
    for name, values in strings.items():
        for value in values:
            if not isinstance(value, str) or _NO_TEXT.search(value):
                raise ValueError(f"{name} holds {value!r:.40}, where only text belongs.")
    return report


def _known(found: Report, names: Container[str]) -> Report:
    return {name: value for name, value in found.items() if name in names}


def check_version(found: Report, newest: int) -> None:
    version = found.get("format_version")
    if type(version) is not int or not 1 <= version <= newest:
        raise ValueError(
            f"its format_version is {version!r:.40}, and this samebits reads up to {newest}. Upgrade samebits."
        )


def check_fields(found: Report, fields: dict[str, tuple[type, ...]], prefix: str) -> None:
    for name, types in fields.items():
        if name not in found:
            raise ValueError(f"the field {prefix}{name} is missing.")
        if type(found[name]) not in types:
            expected = " or ".join("null" if kind is NoneType else kind.__name__ for kind in types)
            raise ValueError(f"{prefix}{name} is {found[name]!r:.40}; expected {expected}.")


def write(path: Path, report: Report) -> None:
    """Write a report so that a reader, or a crash, finds the old one or the new one, whole."""
    scratch = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with scratch.open("x", encoding="ascii", newline="\n") as file:
            json.dump(report, file, indent=2)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keep other processes from changing a directory's reports, where the file system has locks."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # A child forked meanwhile shares the lock, so closing alone would not release it.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
