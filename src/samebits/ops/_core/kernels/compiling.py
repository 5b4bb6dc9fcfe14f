"""Compiles one variant of a kernel, or finds it on disk."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.runtime.driver import Binary, TensorMap

# Fusing a * b + c would change bits. `debug` keeps the assertions that make a bad index an error.
OPTIONS = {"enable_fp_fusion": False, "debug": True, "sanitize_overflow": False}
UNALIGNED = "index"
_FILE = "samebits.bin"


def options_for(warps: int, rocm: bool) -> dict[str, Any]:
    """A block has at most 1,024 threads, and a warp of AMD's has up to 64. Capping them moves no bit."""
    return {"num_warps": min(warps, 16) if rocm else warps, **OPTIONS}


def source_of(jit: Any, args: Sequence[Any], tensors: int, variables: int) -> ASTSource:
    """The variant for these arguments: it depends on dtypes, alignment and constants, and never on sizes."""
    signature, constants, aligned = {}, {}, {}
    for at, (name, value) in enumerate(zip(jit.arg_names, args, strict=True)):
        if at >= variables or value is None:
            signature[name], constants[name] = "constexpr", value
        elif at >= tensors:
            signature[name] = "i64"
        else:
            signature[name] = mangle_type(value)
            if name != UNALIGNED and type(value) is not TensorDescriptor and value.data_ptr() % 16 == 0:
                aligned[at,] = [["tt.divisibility", 16]]
    return ASTSource(jit, signature, constants, aligned)


def maps_of(source: ASTSource, metadata: Any) -> tuple[TensorMap, ...]:
    """A matrix's descriptor becomes five arguments: its map, its sizes and its strides."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    kinds = [kind for kind in source.signature.values() if kind != "constexpr"]
    places = [at for at, kind in enumerate(kinds) if kind.startswith("tensordesc")]
    return tuple(
        TensorMap(at + 4 * i, TMA_DTYPE_DEVICE_TO_HOST[x["elem_type"]], x["swizzle"], x["elem_size"], *x["block_size"])
        for i, (at, x) in enumerate(zip(places, metadata.tensordesc_meta or (), strict=True))
    )


def binary_of(source: ASTSource, warps: int, device: int, registers: int | None = None) -> Binary:
    """Triton's cache is keyed by a hash of its whole library, which takes most of a second in every process."""
    major, minor = torch.cuda.get_device_capability(device)
    target, options, library = GPUTarget("cuda", 10 * major + minor, 32), options_for(warps, False), libtriton.__file__
    options["maxnreg"] = registers
    compiler = triton.__version__, library, os.path.getmtime(library), os.environ.get("TRITON_PTXAS_PATH")
    variables = sorted(libtriton.get_cache_invalidating_env_vars().items())
    key = source.hash(), target, options, compiler, variables, Binary._fields
    cache = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest())
    if (path := cache.get_file(_FILE)) and (stored := _read(path)):
        return stored
    compiled = triton.compile(source, target=target, options=options)
    found = compiled.metadata
    assert not (found.global_scratch_size or found.profile_scratch_size), f"{found.name} asks for scratch memory"
    binary = Binary(found.name, 32 * found.num_warps, found.shared, compiled.kernel, maps_of(source, found))
    content = json.dumps([*binary[:3], binary.maps]).encode() + b"\n" + binary.code
    cache.put(hashlib.sha256(content).digest() + content, _FILE)
    return binary


def _read(path: str) -> Binary | None:
    """None for a damaged file. The driver isn't told the code's length, and would read past the end of a short one."""
    try:
        with open(path, "rb") as file:
            checksum, content = file.read(32), file.read()
    except OSError:
        return None
    if hashlib.sha256(content).digest() != checksum:
        return None
    header, _, code = content.partition(b"\n")
    name, threads, shared, maps = json.loads(header)
    return Binary(name, threads, shared, code, tuple(map(TensorMap._make, maps)))
