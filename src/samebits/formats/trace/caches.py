"""The places where Python, PyTorch, samebits and the GPU's compilers keep what they build, which holds no results."""

import os
import tempfile
from functools import cache

_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
_DEFAULTS = ("~/.triton", "~/.nv", "~/.cache/torch_extensions", "~/.cache/torch/kernels", "/proc", "/sys")
# No compiler writes these. A variable may name a folder that holds results too, such as a cluster's scratch space.
_RESULTS = (".npy", ".npz", ".pt", ".pth", ".ckpt", ".safetensors", ".csv", ".jsonl", ".parquet", ".h5", ".db")


def build_caches() -> list[str]:
    """Where samebits keeps the libraries that it compiles, best first."""
    user = getattr(os, "geteuid", int)()
    homes = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    kept = [os.path.join(home, "samebits", f"built-{user}") for home in homes if os.path.isabs(home)]
    return [*kept[:1], os.path.join(os.environ.get("TMPDIR") or "/tmp", f"samebits-built-{user}")]


@cache
def _prefixes(working: str) -> tuple[str, ...]:
    folders = [*build_caches(), *map(os.path.expanduser, _DEFAULTS), *filter(None, map(os.environ.get, _VARIABLES))]
    prefixes = [os.path.join(os.path.realpath(folder), "") for folder in folders]
    prefixes.append(os.path.join(os.path.realpath(tempfile.gettempdir()), "torchinductor_"))
    return tuple(prefix for prefix in prefixes if not os.path.join(working, "").startswith(prefix))


def is_cache(path: str) -> bool:
    if f"{os.sep}__pycache__{os.sep}" in path:
        return True
    working = os.getcwd() if os.stat(".").st_nlink else ""
    return path.startswith(_prefixes(working)) and not path.endswith(_RESULTS)
