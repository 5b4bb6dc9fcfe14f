"""The schema of a report. docs/reference/formats.md describes the fields."""

from typing import Any, TypedDict

import msgspec

from samebits.formats.schemas import Text, checked
from samebits.formats.variables import RECORDED

# A test holds these equal to what the mode records.
TF32_FIELDS = (
    *("float32_matmul_precision", "cudnn_allow_tf32", "generic.all"),
    *(f"{backend}.{op}" for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
    *("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction", "allow_fp16_accumulation"),
)
_Tf32 = TypedDict("_Tf32", dict.fromkeys(TF32_FIELDS, Any), total=False)  # type: ignore[misc]
_Environment = TypedDict("_Environment", dict.fromkeys(RECORDED, Text), total=False)  # type: ignore[misc]


class _AtStart(msgspec.Struct):
    threads: int
    tf32: _Tf32
    environment: _Environment
    across: Text = "runs"


class Fields(msgspec.Struct, kw_only=True):
    format: str
    format_version: int
    samebits_version: str
    numerics_version: int
    timestamp_utc: str
    seed: int
    deterministic: bool
    across: Text = "runs"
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
