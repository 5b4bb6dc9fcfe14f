"""The schema of a report. docs/reference/formats.md describes the fields."""

from typing import Any, TypedDict

import msgspec

from samebits.formats.schemas import Text, checked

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
_Tf32 = TypedDict("_Tf32", dict.fromkeys(TF32_FIELDS, Any), total=False)  # type: ignore[misc]
_Environment = TypedDict("_Environment", dict.fromkeys(VARIABLES, Text), total=False)  # type: ignore[misc]


class _AtStart(msgspec.Struct):
    threads: int
    tf32: _Tf32
    environment: _Environment


class Fields(msgspec.Struct, kw_only=True):
    format: str
    format_version: int
    samebits_version: str
    numerics_version: int
    timestamp_utc: str
    seed: int
    deterministic: bool
    warn_only: bool
    fill_memory: bool
    launcher: bool
    reductions: str | None = None
    mode_entered: bool = True
    seeded_packages: list[Text] = []
    rank: int
    hash_seed: int | None
    python_version: str
    pytorch_version: str
    platform: str
    cpu_model: str | None
    cpu_count: int | None
    cpu_instruction_set: str
    cuda_available: bool
    cuda_version: str | None
    cudnn_version: int | None
    driver_version: str | None
    device_count: int
    device_name: str | None
    git_commit: str | None
    git_dirty: bool | None
    threads: int
    tf32: _Tf32
    environment: _Environment
    at_start: _AtStart
    tuning_table: str | None = None
    tuning_hash: str | None = None
    kernels: list[Text]
    triton_configs: list[Text] = []
    nondeterministic_ops: list[Text]
    warnings: list[Text]
    package_hash: str
    packages: dict[str, Text]

    def __post_init__(self) -> None:
        if self.reductions not in (None, "exact", "native"):
            raise ValueError(f"reductions is {self.reductions!r:.40}; expected 'exact' or 'native', or null.")


def known_fields(found: dict[str, Any]) -> dict[str, Any]:
    return dict(msgspec.to_builtins(checked(found, Fields)))
