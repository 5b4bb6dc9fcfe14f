"""The places where Python, PyTorch and the GPU's compilers keep what they build, which holds no results."""

import getpass
import os
import tempfile
from functools import cache

_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
_DEFAULTS = ("~/.triton", "~/.nv", "~/.cache/torch_extensions", "~/.cache/torch/kernels", "/proc", "/sys")


@cache
def _folders() -> tuple[str, ...]:
    inductor = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    folders = [inductor, *map(os.path.expanduser, _DEFAULTS), *filter(None, map(os.environ.get, _VARIABLES))]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


def is_cache(path: str) -> bool:
    return path.startswith(_folders()) or f"{os.sep}__pycache__{os.sep}" in path
