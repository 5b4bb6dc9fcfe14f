"""Saves the inputs of one suspect op, replays it with `probe`, and writes a script that does the same alone."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.errors import SamebitsError
from samebits.mode.settings import current_rank
from samebits.runtime import inspection, tf32, watching
from samebits.tools.probe.probing import probe
from samebits.tools.record import state
from samebits.tools.record.places import Place
from samebits.tools.record.schemas import schema_of
from samebits.tools.record.session import Session

RUNS = 50

_SCRIPT = '''\
"""Calls one op on inputs saved from a real run, and counts its distinct outputs. Needs only torch and safetensors."""

import hashlib
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

RUNS = {runs}
saved = load_file(Path(__file__).with_name("inputs.safetensors"))
torch.set_num_threads({threads})
torch.use_deterministic_algorithms({deterministic}, warn_only=True)
torch.set_float32_matmul_precision({precision!r})
torch.backends.cudnn.benchmark = {benchmark}
inf, nan = float("inf"), float("nan")


def tensor(name, dtype, shape, strides, device):
    return saved[name].to(device, copy=True).view(dtype).as_strided(shape, strides)


def tensors(value):
    if isinstance(value, torch.Tensor):
        return [value if value.layout == torch.strided else value.to_dense()]
    return [x for item in value for x in tensors(item)] if isinstance(value, (list, tuple)) else []


def call():
    args = [{args}
    ]
    kwargs = {{{kwargs}
    }}
    torch.manual_seed(0)
    # An op from an extension exists only once its library is imported: add that import above.
    result = torch.ops.{op}(*args, **kwargs)
    return tensors({results}) + tensors([args, list(kwargs.values())])


outputs = set()
for _ in range(RUNS):
    data = [x.cpu().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes() for x in call()]
    outputs.add(hashlib.sha256(b"".join(data)).digest())
print(f"{{len(outputs)}} distinct outputs in {{RUNS}} runs")
sys.exit(len(outputs) > 1)
'''


class Capture:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._target: dict[str, Any] = session.plan.capture or {}
        self._seen = 0
        self._saved: dict[str, Tensor] = {}

    def offer(
        self, name: str, place: Place | None, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Called before each op runs."""
        target = self._target
        where = [None, None] if place is None else [place.file, place.line]
        if [name, self._session.step, *where] != [target[key] for key in ("name", "step", "file", "line")]:
            return
        self._seen += 1
        if self._seen - 1 != target["number"] or current_rank() != target["rank"]:
            return
        folder = Path(target["folder"])
        found: dict[str, Any] = {}
        with state.unwatched(), torch.no_grad():
            args, kwargs = inspection.map_tensors(Tensor.detach, (args, kwargs))
            results = schema_of(call).results if watching.is_plain_op(call) else None

            def results_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
                outputs = call(*args, **kwargs)
                return outputs[:results] if isinstance(outputs, tuple) else outputs

            try:
                folder.mkdir(parents=True, exist_ok=True)
                found["reproducer"] = self._save(folder, call, args, kwargs, results)
                result = probe(results_of, args, kwargs, runs=RUNS, cpu_control=False)
                found |= dataclasses.asdict(result) | {"summary": str(result).splitlines()[0]}
            except (SamebitsError, OSError, RuntimeError) as error:
                found["raised"] = str(error)
        Path(target["answer"]).write_text(json.dumps(found))

    def _save(self, folder: Path, call: Any, args: Any, kwargs: dict[str, Any], results: int | None) -> str | None:
        """Returns the script's path, if the op can be called by name."""
        from safetensors.torch import save_file

        listed = "".join(f"\n        {self._source(value)}," for value in args)
        named = "".join(f"\n        {key!r}: {self._source(value)}," for key, value in kwargs.items())
        save_file(self._saved, folder / "inputs.safetensors")
        if not watching.is_plain_op(call):
            return None
        script = _SCRIPT.format(
            runs=RUNS,
            threads=torch.get_num_threads(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            precision=tf32.settings()["float32_matmul_precision"] or "highest",
            benchmark=torch.backends.cudnn.benchmark,
            args=listed,
            kwargs=named,
            op=call,
            results="result" if results is None else f"tensors(result)[:{results}]",
        )
        (folder / "reproduce.py").write_text(script, encoding="utf-8")
        return str(folder / "reproduce.py")

    def _source(self, value: Any) -> str:
        """An expression that rebuilds a value."""
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._source, value))}]"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if not isinstance(value, Tensor):
            plain = bool | int | float | complex | str | torch.dtype | torch.layout | torch.memory_format
            return repr(value) if isinstance(value, plain) else "None"
        if inspection.is_sparse(value):
            parts = ", ".join(map(self._source, inspection.stored_arrays(value)))
            if value.layout == torch.sparse_coo:
                return f"torch.sparse_coo_tensor({parts}, {list(value.shape)}, is_coalesced={value.is_coalesced()})"
            return f"torch.sparse_compressed_tensor({parts}, {list(value.shape)}, layout={value.layout})"
        # With its strides, which may choose the kernel.
        value = value.resolve_conj().resolve_neg()
        span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        name = str(len(self._saved))
        flat = value.as_strided((span if value.numel() else 0,), (1,))
        self._saved[name] = flat.to("cpu", copy=True).view(torch.uint8)
        return f"tensor({name!r}, {value.dtype}, {list(value.shape)}, {list(value.stride())}, {str(value.device)!r})"
