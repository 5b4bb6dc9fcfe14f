"""What a script saves and loads."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer

from samebits._patching import Function, Patcher
from samebits.formats.trace.model import LINK
from samebits.tools.record import current, hooks, nests, places, state
from samebits.tools.record.watch import files
from samebits.values.contents import Contents
from samebits.values.copies import tensors_in

_patch = Patcher("recorder", "record what a script saves and loads")
# How the contents of a value name the Mersenne Twister's words, as each library hands them out.
_STATES = {"tuple of 625": "random", "list of 625": "random", "ndarray uint32 (624,)": "numpy", "list of 624": "numpy"}


def install() -> None:
    _patch.wrap(torch, "save", partial(_save, "torch.save", ("obj", "f")))
    _patch.wrap(torch, "load", _load)
    _patch.wrap_builtin(os, "symlink", _link)
    _patch.when_imported("safetensors.torch", _watch_safetensors)
    for kind, part in ((nn.Module, "model"), (Optimizer, "optimizer"), (LRScheduler, "scheduler")):
        for name in ("state_dict", "load_state_dict"):
            _patch.wrap(kind, name, partial(_noted, name, part))


def _watch_safetensors(module: Any) -> None:
    _patch.wrap(module, "save_file", partial(_save, "safetensors.save", ("tensors", "filename")))
    _patch.wrap(module, "load_file", _load)
    _patch.rebind(module, ["save_file", "load_file"])


def _save(name: str, parameters: tuple[str, str], original: Function, /, *args: Any, **kwargs: Any) -> Any:
    value, path = map((dict(zip(parameters, args, strict=False)) | kwargs).get, parameters)
    if isinstance(path, str | os.PathLike):
        files.writing(path)
        files.saving_in(os.path.dirname(path))
    if (recorder := current.active()) is not None:
        memory = recorder.log().memory
        with state.unwatched():
            contents = memory.contents(value)
            readings, generators = nests.read_saved(recorder.session, memory, contents), set(_generators_in(contents))
        hooks.note("save", hooks.users_line(), "", ",".join(sorted(generators)))
        recorder.result(name, readings)
    with state.unwatched():
        return original(*args, **kwargs)


def _link(original: Function, /, src: Any, *args: Any, **kwargs: Any) -> None:
    """A link such as `best.pt` is a result that no file's contents show."""
    original(src, *args, **kwargs)
    if (recorder := current.active()) is not None and places.users_call(through="pathlib"):
        recorder.result(LINK, nests.read_text(recorder.session, "text", ascii(os.fsdecode(src))))


def _generators_in(contents: Contents) -> Iterator[str]:
    """The generators whose state a checkpoint holds."""
    yield from (_STATES[label] for label in contents.labels.values() if label in _STATES)
    now = torch.default_generator.get_state()
    for tensor in contents.tensors.values():
        if (tensor.dtype, tensor.shape, tensor.device) == (now.dtype, now.shape, now.device):
            # A state begins with its seed.
            yield "torch" if torch.equal(tensor[:8], now[:8]) else "torch generator"


def _load(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    recorder = current.active()
    if recorder is not None:
        files.reading(args[0] if args else None)
        hooks.note("load", hooks.users_line())
    loaded = original(*args, **kwargs)
    if recorder is not None and recorder.with_ops:
        memory, place = recorder.log().memory, places.here()
        for tensor in tensors_in(loaded):
            if (block := memory.block(tensor)) is not None and block.origin == "outside":
                block.set("loaded", place)
    return loaded


def _noted(kind: str, part: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    # torch's own calls are those of a module on its children.
    if current.active() is not None and not places.called_internally(2):
        hooks.note(kind, hooks.users_line(), part)
    return original(*args, **kwargs)
