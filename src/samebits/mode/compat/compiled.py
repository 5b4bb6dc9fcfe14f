"""Code that runs without the dispatcher, at `across="batches"`: it is made to call our overrides, or is refused.

That is what `torch.compile`, AOTInductor and TorchScript's fusers generate, and what a CUDA graph replays.
"""

import functools
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.mode.compat import patches
from samebits.ops._core.refusing import refuse
from samebits.runtime import inductor, level, private, scripts, usage
from samebits.runtime.level import Level

_BACKENDS = ("torch._dynamo.output_graph", "OutputGraph.call_user_compiler OutputGraph.compiler_fn OutputGraph.export")
_TRACING = ("torch._dynamo.convert_frame", "_compile config.enable_dynamo_decompositions")
_INDUCTORS_CODE = ("torch._inductor.output_code", "CompiledFxGraph.__call__")
_AHEAD_OF_TIME = ("torch._inductor.compile_fx", "compile_fx_aot")
_RUNNERS = ("AOTIModelContainerRunnerCpu", "AOTIModelContainerRunnerCuda", "AOTIModelPackageLoader")
_COMPILE_HERE = "Give the model itself to torch.compile, with the default backend, or run it uncompiled."


class _Thread(threading.local):
    # The graph that Dynamo is handing to a backend of someone else's, and what we made of it if Inductor then got it.
    graph: Any = None
    unfused: Any = None


_thread = _Thread()


@functools.cache
def install() -> None:
    """Once for the life of the process. Below the level, each patch passes its calls on."""
    patches.patch_compiler("run compiled graphs unfused", *_BACKENDS, _replace_backends)
    patches.patch_compiler("trace the program's own calls", *_TRACING, _keep_calls)
    patches.patch_compiler("refuse code that Inductor made", *_INDUCTORS_CODE, _refuse_inductors_code)
    patches.patch_compiler("run compiled graphs unfused", *inductor.ENTRY, _replace_inductor)
    patches.patch("refuse to compile ahead of time", *_AHEAD_OF_TIME, _refuse_compiling_ahead)
    _refuse_runners(Patcher("mode", "refuse code that AOTInductor made"))
    _guard_cuda_graphs(Patcher("mode", "refuse a CUDA graph that was captured at a lower level"))
    consequence = "a row's result in a TorchScript model may depend on its batch"
    patches.patch_or_warn("run TorchScript unfused", "torch._C", scripts.NAMES, _run_scripts_plain, consequence)


def _in_force() -> bool:
    return level.current >= Level.BATCHES


def _refusing(what: str, remedy: str) -> Callable[..., Any]:
    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        refuse(what, remedy=remedy)
        return original(*args, **kwargs)

    return call


@functools.cache
def _unfused() -> Any:
    """It imports the compiler."""
    private.require("torch.compile across batches", private.UNFUSED)
    return import_module("samebits.runtime.unfused")


def _replace_backends(patch: Patcher, output_graph: Any) -> None:
    def call_backend(original: Callable[..., Any], self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        backend = self.compiler_fn
        if not _in_force() or self.export or _unfused().is_eager(backend):
            return original(self, graph, *args, **kwargs)
        self.compiler_fn = functools.wraps(backend)(lambda graph, inputs: _compile(backend, graph, inputs))
        try:
            return original(self, graph, *args, **kwargs)
        finally:
            self.compiler_fn = backend

    patch.wrap(output_graph.OutputGraph, "call_user_compiler", call_backend)


def _compile(backend: Any, graph: Any, inputs: Any) -> Any:
    usage.count("compiled", "unfused")
    if (options := _unfused().options_of(backend)) is not None:
        return _unfused().compiled(graph, options)
    _thread.graph = graph
    try:
        made = backend(graph, inputs)
        if _thread.unfused is not None and made is _thread.unfused:
            return made
    finally:
        _thread.graph = _thread.unfused = None
    if getattr(made, "__self__", made) is graph:
        return _unfused().compiled(graph, {"triton.cudagraphs": False})
    name = getattr(backend, "__name__", type(backend).__name__)
    # At run time, since Dynamo would bury the error in one of its own.
    return (
        functools.partial(_refusing(f"torch.compile's backend {name}", _COMPILE_HERE), made) if callable(made) else made
    )


def _replace_inductor(patch: Patcher, compiler: Any) -> None:
    """For a backend that passes Dynamo's graph on to Inductor."""

    def compile_fx(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if graph is not _thread.graph:
            return original(graph, *args, **kwargs)
        _thread.unfused = _unfused().compiled(graph, kwargs.get("config_patches") or {})
        return _thread.unfused

    patch.wrap(compiler, inductor.ENTRY[1], compile_fx)


def _keep_calls(patch: Patcher, convert_frame: Any) -> None:
    """Dynamo would write `addcmul_` and its kin as several ops, which round otherwise."""

    def trace(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _in_force():
            return original(*args, **kwargs)
        with convert_frame.config.patch(enable_dynamo_decompositions=False):
            return original(*args, **kwargs)

    patch.wrap(convert_frame, "_compile", trace)


def _refuse_inductors_code(patch: Patcher, output_code: Any) -> None:
    """Whatever has got past Dynamo's guard on the level: stored code, or that of `torch._inductor.compile`."""
    patch.wrap(output_code.CompiledFxGraph, "__call__", _refusing("Code that Inductor generated", _COMPILE_HERE))


def _refuse_compiling_ahead(patch: Patcher, compiler: Any) -> None:
    remedy = "Run the exported program's `.module()` instead."
    patch.wrap(compiler, "compile_fx_aot", _refusing("Code that AOTInductor generates", remedy))


def _refuse_runners(patch: Patcher) -> None:
    refusing = _refusing("A model that AOTInductor compiled", "Run the exported program's `.module()` instead.")
    for runner in filter(None, (getattr(getattr(torch._C, "_aoti", None), name, None) for name in _RUNNERS)):
        for method in {"run", "boxed_run"} & set(vars(runner)):
            patch.wrap(runner, method, refusing)


def _guard_cuda_graphs(patch: Patcher) -> None:
    def begin(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        graph._samebits_level = level.current
        return original(graph, *args, **kwargs)

    def end(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        graph._samebits_level = min(_captured_at(graph), level.current)
        return original(graph, *args, **kwargs)

    def replay(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _captured_at(graph) < level.current:
            remedy = "Enter the level first, and capture the graph again."
            refuse("A CUDA graph that was captured at a lower level", remedy=remedy)
        return original(graph, *args, **kwargs)

    for name, replacement in (("capture_begin", begin), ("capture_end", end), ("replay", replay)):
        patch.wrap(torch.cuda.CUDAGraph, name, replacement)


def _captured_at(graph: Any) -> Level:
    return getattr(graph, "_samebits_level", Level.OFF)


def _run_scripts_plain(patch: Patcher, bindings: Any) -> None:
    def call(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not scripts.has_graph(function):
            return original(function, *args, **kwargs)
        if not _in_force():
            scripts.note_optimised(function)
            return original(function, *args, **kwargs)
        if (node := scripts.opaque_node(function)) is not None:
            refuse(f"TorchScript's {node}", remedy="Leave out torch.jit.optimize_for_inference and torch.jit.fork.")
        return scripts.call_plain(function, functools.partial(original, function, *args, **kwargs))

    for kind in (bindings.ScriptFunction, bindings.ScriptMethod):
        patch.wrap(kind, "__call__", call)
