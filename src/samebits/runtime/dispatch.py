"""The private torch APIs that replacing ATen kernels and launching our own rely on."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Dropping a Library removes its kernels, which can crash a thread that is running one.
_libraries: list[torch.library.Library] = []

shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def override(name: str, key: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the kernel of `aten::name` at a dispatch key, for good, with `wrap(the kernel that was there)`.

    Both kernels take the dispatch key set as their first argument.
    """
    kernel = wrap(torch.library.get_kernel(f"aten::{name}", key).call_boxed)
    if not _libraries:
        _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        _libraries[0].impl(name, torch._disable_dynamo(kernel), key, with_keyset=True, allow_override=True)


def stored_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values as they are stored, duplicates included."""
    return matrix._indices(), matrix._values()


def expand_offsets(offsets: Tensor, plain: Tensor) -> Tensor:
    """For each entry of a compressed tensor, its position along the compressed dimension."""
    small = offsets.size(0) < 2**31
    return torch._convert_indices_from_csr_to_coo(offsets, plain, out_int32=small)[0]
