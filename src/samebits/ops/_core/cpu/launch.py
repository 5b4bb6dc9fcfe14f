"""Builds and launches C kernels. `kernel.h` says how to write one."""

import ctypes
import inspect
import re
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samebits.ops._core.cpu.elementary import header, in_c
from samebits.ops._core.elementary.terms import Formula
from samebits.runtime import building
from samebits.runtime.building import Build, BuildError
from samebits.runtime.plans import recording
from samebits.runtime.plans.tensors import Dense

_TYPES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}
# Fusing a * b + c would change bits. Neither errno nor the exception flags are ever read.
_FLAGS = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-trapping-math", "-fno-strict-aliasing", "-fwrapv", "-Werror=implicit-function-declaration", "-lm"),
)
_AVX2 = "-mavx2", "-mfma", "-mf16c"
# By PyTorch's name for the CPU, which ATEN_CPU_CAPABILITY lowers.
_INSTRUCTIONS = {
    "AVX2": (*_AVX2, "-mtune=haswell"),
    "AVX512": (
        *_AVX2,
        "-mavx512f",
        "-mavx512bw",
        "-mavx512vl",
        "-mavx512dq",
        "-mtune=skylake-avx512",
        "-mprefer-vector-width=512",
    ),
}

# Runs work on PyTorch's own OpenMP threads, so there is no second pool and the compiler needs no OpenMP. GCC's, LLVM's
# and Intel's runtimes all have it. Kernels read it at every launch, and use one thread if it is null.
_pool = ctypes.cast(getattr(ctypes.CDLL(inspect.getfile(torch._C)), "GOMP_parallel", 0), ctypes.c_void_p)

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_Key = tuple[Any, ...]


class Variant(NamedTuple):
    """`void f(int64_t programs, int64_t threads, const int64_t *args)`, which stays loaded for good.

    `args` holds the addresses of the tensors that are not None, and then the sizes.
    """

    address: int
    call: Callable[[int, int, bytes], None]


class CpuKernel:
    """A C function `name(int64_t program, pointers..., sizes...)`, in the .c file beside the module `beside`.

    Call it with the number of programs, the tensors (or None), the sizes, and the values of `constants`. A `double`
    among the sizes is given as `float_bits(x)`. A variant is built for each mix of dtypes and constants.
    The code may call `formulas` beside the elementary functions, as `elementary.in_c` writes them.
    """

    def __init__(self, beside: str, name: str, constants: Sequence[str] = (), formulas: Sequence[Formula] = ()) -> None:
        self.formulas = formulas
        self.source, self.name, self.constants = Path(beside).with_suffix(".c"), name, tuple(constants)
        found = re.search(rf"\bvoid\s+{name}\s*\(\s*int64_t\s+\w+\s*,([^)]*)\)", self.source.read_text())
        assert found, f"{self.source} lacks `void {name}(int64_t program, ...)`"
        self._parameters = [parameter.strip() for parameter in found[1].split(",")]
        self.tensors, self.variables = sum("*" in each for each in self._parameters), len(self._parameters)
        self._loaded: dict[_Key, Variant | str] = {}

    def __call__(self, programs: int, *args: Any) -> None:
        if any(type(x) is Dense for x in args[: self.tensors]):
            address = self.variant(recording.with_constants(args, self.variables)).address
            recording.current().launch([address], programs, args[: self.tensors], args[self.tensors : self.variables])
            return
        values = [x.data_ptr() for x in args[: self.tensors] if x is not None]
        values += args[self.tensors : self.variables]
        variant = self.variant(args)
        recording.note_launch([variant.address], programs, args[self.tensors : self.variables])
        variant.call(programs, torch.get_num_threads(), struct.pack(f"{len(values)}q", *values))

    def variant(self, args: Sequence[Any]) -> Variant:
        """Looks at dtypes and constants only. Raises BuildError, which `backend.pick` answers with the reference."""
        key = (*[x if x is None else x.dtype for x in args[: self.tensors]], *args[self.variables :])
        if (found := self._loaded.get(key)) is None:
            try:
                found = load(self.build(key[: self.tensors], key[self.tensors :]))
            except BuildError as error:
                found = str(error)
            self._loaded[key] = found
        if isinstance(found, str):
            raise BuildError(found)
        return found

    def build(self, dtypes: Sequence[torch.dtype | None], constants: Sequence[Any]) -> Build:
        macros = {f"BUILD_{self.name}": "1", "WIDE": str(int(torch.float64 in dtypes))}
        for name, dtype in zip(self._names, dtypes, strict=False):
            macros[f"{name}_type"] = _TYPES[dtype or next(filter(None, dtypes))]
            macros[f"HAS_{name}"] = str(int(dtype is not None))
        for name, value in zip(self.constants, constants, strict=True):
            macros[name] = _in_c(value)
            if isinstance(value, str):
                macros[f"{name}_{value}"] = "1"
        macros["KERNEL"], macros["ARGUMENTS"] = self.name, ",".join(self._arguments(dtypes))
        wide = macros["WIDE"] == "1"
        return build_of(self.source, macros, header(wide) + "".join(in_c(each, wide) for each in self.formulas))

    @cached_property
    def _names(self) -> list[str]:
        return [re.split(r"\W", parameter)[-1] for parameter in self._parameters]

    def _arguments(self, dtypes: Sequence[torch.dtype | None]) -> list[str]:
        places = iter(range(self.variables))
        pointers = ["0" if dtype is None else f"(void*)args[{next(places)}]" for dtype in dtypes]
        kinds = ["double_of" if each.startswith("double") else "" for each in self._parameters[self.tensors :]]
        return pointers + [f"{kind}(args[{next(places)}])" for kind in kinds]


def build_of(source: Path, macros: dict[str, str], formulas: str) -> Build:
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())
    flags = *_FLAGS, *instructions, *(f"-D{name}={value}" for name, value in macros.items())
    return Build(str(source), flags, generated=(("elementary.h", formulas),))


def _in_c(constant: int | float | str | torch.dtype) -> str:
    if isinstance(constant, torch.dtype):
        return _TYPES[constant]
    if isinstance(constant, float):
        return constant.hex()
    return constant if isinstance(constant, str) else str(int(constant))


def load(build: Build) -> Variant:
    library = building.load(build)
    ctypes.c_void_p.in_dll(library, "samebits_pool").value = ctypes.addressof(_pool)
    address = ctypes.cast(library.samebits_entry, ctypes.c_void_p).value
    assert address is not None
    return Variant(address, _Entry(address))


def forget_threads() -> None:
    """For a forked child. The pool's threads are gone there, and GCC's OpenMP would wait for them for ever."""
    _pool.value = None
