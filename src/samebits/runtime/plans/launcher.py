"""Builds launcher.cpp on first use, and puts it in front of our kernels at the dispatcher.

Until it is built, and where it can't be, Python serves every call, with the same bits.
"""

import atexit
import ctypes
import itertools
import os
import threading
from collections import Counter
from ctypes import c_char_p, c_int64, c_void_p
from functools import cache
from typing import Any

import torch

from samebits.runtime import building, driver, level, usage
from samebits.runtime.level import Level
from samebits.runtime.numbers import accepting
from samebits.runtime.plans.recording import Compose, Recording

# A short script is not worth a build, and looking for one is a system call.
_CALLS_BETWEEN_LOOKS = 128
_COUNTERS = 4096
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "start": (c_void_p,),
    "use_driver": (None, c_void_p, c_void_p, c_void_p, c_void_p),
    "abi": (c_char_p,),
    "kernel_type": (c_void_p,),
    "type_of_types": (c_void_p,),
    "dtype_name": (c_char_p, c_int64),
    "attach": (c_void_p, c_char_p, c_char_p, c_char_p, c_void_p, c_int64, c_void_p),
    "new_table": (c_void_p,),
    "detach": (None, c_void_p),
    "take_request": (c_void_p,),
    "numbers_of": (ctypes.POINTER(c_int64), c_void_p),
    "add_plan": (None, c_void_p, c_void_p, c_int64, c_char_p),
    "take_count": (c_int64, c_int64),
}
_has_function_mode = torch._C._is_torch_function_mode_enabled
_wrap = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_name_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_unwrap = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_void_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Shared(ctypes.Structure):
    _fields_ = (("level", c_int64), ("other_settings", c_int64), ("enabled", c_int64))


class _Library:
    def __init__(self, path: str) -> None:
        # Its functions are short, and holding the GIL makes each of them atomic.
        self.c: Any = ctypes.PyDLL(path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.c, name)
            function.restype, function.argtypes = result, arguments
        self.shared = _Shared.from_address(self.c.start())
        names = itertools.takewhile(bool, map(self.c.dtype_name, itertools.count()))
        self.dtypes: dict[Any, int] = {getattr(torch, name.decode(), None): at for at, name in enumerate(names)}
        self.counters: dict[tuple[tuple[str, str], ...], int] = {}
        self.era = 0

    def mirror(self) -> None:
        self.shared.level, self.shared.other_settings = level.current, 2 * self.era + level.all_on_cpu

    def count(self) -> None:
        for served, at in [*self.counters.items()]:
            if calls := self.c.take_count(at):
                for op, mechanism in served:
                    usage.count(op, mechanism, calls)

    def object_in(self, kernel: Any) -> int | None:
        """The C++ object in what `torch.library.get_kernel` returns, by pybind11's protocol between extensions."""
        wanted = _wrap(self.c.kernel_type(), self.c.type_of_types(), None)
        found = kernel._pybind11_conduit_v1_(self.c.abi(), wanted, b"raw_pointer_ephemeral")
        return None if found is None else int(_unwrap(found, _name_of(found)))

    @cache  # noqa: B019
    def find_driver(self) -> None:
        streams = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda.so"))
        cuda = driver.library()
        stream = streams.aoti_torch_get_current_cuda_stream
        self.c.use_driver(cuda.cuLaunchKernel, cuda.cuCtxGetCurrent, stream, cuda.cuTensorMapEncodeTiled)


_library: _Library | None = None
_enabled, _started, _calls, _fault = True, False, 0, None
_lock = threading.RLock()
_fronts: dict[tuple[str, str], "Front"] = {}
# The plans made so far, by op and by why Python still serves the call. None stands for those that C++ serves.
made: Counter[tuple[str, str | None]] = Counter()


class Front:
    """The launcher's place before one op's kernel at one dispatch key.

    `compose` builds that kernel on top of PyTorch's, or of what stands for it. Below `least` it only passes calls on.
    """

    def __init__(self, op: str, key: str, pytorchs: Any, least: Level, compose: Compose) -> None:
        self.op, self.key, self.pytorchs, self.least, self.compose = op, key, pytorchs, least, compose
        self.handle: int | None = None
        self.table: int | None = None
        self.origin, self.inlined = "", False
        self.threads: set[int] = set()
        self.bottom = accepting(op, pytorchs.call_boxed)
        self.below = compose(self.bottom)

    def __call__(self, keys: Any, /, *args: Any, **options: Any) -> Any:
        if _has_function_mode():
            # As over TorchScript. It would see our own calls, which a plan doesn't make.
            with torch._C.DisableTorchFunction():  # type: ignore[attr-defined]
                return self(keys, *args, **options)
        if self.handle is None:
            self._wait()
        elif _library is not None and (request := _library.c.take_request()):
            return self._learn(_library, request, keys, args, options)
        return self.below(keys, *args, **options)

    def registered(self) -> None:
        """This is now the op's kernel at the dispatcher."""
        with _lock:
            _fronts[self.op, self.key], self.origin = self, self._origin()
            self._attach()

    def _origin(self) -> str:
        """Where the kernel that now serves the op was registered."""
        return repr(torch.library.get_kernel(self.op, torch._C._dispatch_key_parse(self.key)))

    def _wait(self) -> None:
        global _calls
        self.threads.add(threading.get_ident())
        _calls += 1
        if _library is None and _enabled and not _calls % _CALLS_BETWEEN_LOOKS:
            _look()
        # Changing an op's kernel can crash another thread that is calling it.
        if _library is not None and len(self.threads) == 1:
            self._attach()

    def _attach(self) -> None:
        global _fault
        with _lock:
            if _library is None or _fault or self.handle is not None or _fronts.get((self.op, self.key)) is not self:
                return
            if self._origin() != self.origin:
                return  # Another library has put its own kernel on top, which a plan would skip.
            if (address := _library.object_in(self.pytorchs)) is None:
                _fault = "torch was built for another C++ library than the compiler's; name a matching one in CXX"
                return
            name, _, overload = self.op.partition(".")
            self.table, names = self.table or _library.c.new_table(), map(str.encode, (name, overload, self.key))
            self.handle = _library.c.attach(*names, address, self.least, self.table)

    def _learn(self, library: _Library, request: int, keys: Any, args: Any, options: Any) -> Any:
        """The real call comes first: it compiles the kernels, and a call that fails gets no plan."""
        name, _, overload = self.op.partition(".")
        schema, numbers = torch._C._get_schema(name, overload), library.c.numbers_of(request)
        count = len(schema.arguments)
        values = numbers[count + 1 : count + 1 + numbers[count]]
        recording = Recording(schema, numbers[:count], values, library.dtypes, args, options)
        try:
            result = recording.watch(self.compose, self.bottom, keys, args, options)
            plan = recording.plan(self.compose, keys, result, "Autograd" in self.key)
        finally:
            recording.given.clear()  # The rest waits for the garbage collector.
        with _lock:
            counter = library.counters.setdefault(plan.served, len(library.counters))
        if counter < _COUNTERS:
            if recording.context:
                library.find_driver()
            words = (c_int64 * (len(plan.words) + 1))(counter, *plan.words)
            library.c.add_plan(request, words, len(words), "".join(f"{op}\0" for op in plan.ops).encode())
            made[self.op, plan.left_to_python] += 1
        return result


def remove(op: str, key: str) -> None:
    """Before another kernel is registered there."""
    with _lock:
        front = _fronts.pop((op, key), None)
        if front is not None and front.inlined:
            _drop_plans()
        if front is not None and front.handle is not None and _library is not None:
            _library.c.detach(front.handle)
            front.handle = None


def may_inline(op: str, key: str) -> bool:
    """Whether another op's plan may stand in for a call of this one. It is dropped if this one gets a new layer."""
    if (front := _fronts.get((op, key))) is not None:
        front.inlined = True
    return front is not None


@atexit.register
def remove_all() -> None:
    """Before our Python kernels go, as they do at exit."""
    for place in [*_fronts]:
        remove(*place)


def _build() -> building.Build:
    folder, abi = os.path.dirname(torch.__file__), int(torch.compiled_with_cxx11_abi())
    flags = "-std=c++20", "-O2", "-DNDEBUG", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"
    paths = f"-I{folder}/include", f"-L{folder}/lib", "-ltorch_cpu", "-lc10"
    source = os.path.join(os.path.dirname(__file__), "launcher.cpp")
    return building.Build(source, (*flags, *paths), (torch.__version__, torch.version.git_version))


@cache
def _background() -> building.Background:
    return building.Background(_build())


def _look() -> None:
    global _started
    if (path := _background().ready()) is not None:
        _load(path)
    elif _enabled and not _started:
        _started = True
        _background().start()


def _load(path: str) -> None:
    global _library, _fault
    with _lock:
        if _library is not None or _fault:
            return
        try:
            library = _Library(path)
        except OSError as error:
            _fault = str(error)
            return
        level.watchers.append(library.mirror)
        usage.sources.append(library.count)
        library.mirror()
        library.shared.enabled, _library = _enabled, library


def attach_all(*, build: bool = False) -> str | None:
    """Use the launcher from now on, or say why not. If it is yet to be built, `build` waits for that.

    Without `build`, an op that another thread has called is left as it is, since that thread may be calling it now.
    """
    try:
        if _library is None:
            _load(building.load(_build())._name) if build else _look()
    except building.BuildError as error:
        return str(error)
    for front in [*_fronts.values()]:
        if build or front.threads <= {threading.get_ident()}:
            front._attach()
    return failure() or (None if _library else "it is being built")


def failure() -> str | None:
    """Why Python will go on serving every call, as far as is known."""
    return _fault or (None if _library else _background().failure())


def reset(*, enabled: bool) -> None:
    """For tests, which replace what plans take to be constant."""
    global _enabled
    _enabled = enabled
    made.clear()
    _drop_plans()


def _drop_plans() -> None:
    if _library is not None:
        _library.era += 1
        _library.shared.enabled = _enabled
        _library.mirror()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
