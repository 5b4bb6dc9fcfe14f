"""The mode's open scopes: one for each `reproducible` block, `set_seed` or launch.

The top one's settings are in force; each knows how to undo itself.
"""

import atexit
import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from samebits.errors import SettingError
from samebits.mode import alerts, backward_thread, environment, findings, inheritance, nvml, overrides, undermining
from samebits.mode.compat import autotuning, compiled, devices, holding, mapped, nccl, packages, patches
from samebits.mode.precision import stack as precision_stack
from samebits.mode.reporting import Reporter
from samebits.mode.rng import one_stream, rnn, seeding, streams
from samebits.mode.settings import Settings
from samebits.ops._core import refusing
from samebits.runtime import cublas, generators, level, tf32
from samebits.runtime.flags import INDUCTOR_VARIABLE, Flags
from samebits.runtime.level import Level

_VARIABLES = (INDUCTOR_VARIABLE, *(rule.name for rule in environment.RULES))
_OTHER_WORKSPACE = (
    "CUBLAS_WORKSPACE_CONFIG comes too late to act: cuBLAS already has workspaces of another size. This run repeats, "
    "but may differ from one that enters the mode before its first matrix product, as `samebits run` does."
)


class _Before:
    """Everything that the mode changes, as it was."""

    def __init__(self) -> None:
        self.flags = Flags.current()
        self.level = level.current
        self.chooser = autotuning.current
        self.threads = torch.get_num_threads()
        self.variables = {name: os.environ.get(name) for name in _VARIABLES}
        self.generators: list[Callable[[], None]] = [seeding.save_cpu(), generators.save_gpu_generators()]

    def restore(self) -> None:
        level.current = self.level
        autotuning.current = self.chooser
        self.flags.apply()
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if level.current:
            _spare_matmuls()
        for restore in self.generators:
            restore()


def _spare_matmuls() -> None:
    if {gpu.capability[0] for gpu in nvml.driver().gpus} == {9}:
        cublas.hide_hoppers_default()


@dataclass(eq=False)
class Scope:
    settings: Settings
    # Made by `set_seed` or the launcher: it ends only with the block around it, or with the process.
    lasting: bool
    before: _Before
    reporter: Reporter | None = None
    warned_ops: set[str] = field(default_factory=set)
    precision: precision_stack.Held | None = None
    block: streams.Block | None = None
    # How many of each kind of SeededDataset have taken its seed.
    datasets: Counter[object] = field(default_factory=Counter)
    thread: int = field(default_factory=threading.get_ident)


_scopes: list[Scope] = []
_lock = threading.RLock()


def settings() -> Settings | None:
    return next((scope.settings for scope in _scopes[-1:]), None)


def count_dataset(kind: object) -> int:
    """How many of this kind took the mode's seed before."""
    _scopes[-1].datasets[kind] += 1
    return _scopes[-1].datasets[kind] - 1


def enter(settings: Settings, *, lasting: bool = False, seed: bool = True, owns_report: bool = True) -> Scope:
    with _lock:
        if settings.across is None:
            settings = settings._replace(across=_scopes[-1].settings.across if _scopes else "runs")
        _protect_other_threads(settings)
        if _level_of(settings) is Level.HARDWARE and undermining.flushes_subnormals():
            raise SettingError(undermining.FLUSHED)
        added = environment.defaults(os.environ) if settings.deterministic else {}
        in_force = any(scope.settings.deterministic for scope in _scopes)
        late = undermining.late_settings(in_force) if settings.deterministic else []
        scope = Scope(settings, lasting, _Before())
        _scopes.append(scope)
        try:
            os.environ.update(added)
            if "CUBLAS_WORKSPACE_CONFIG" in added:
                cublas.drop_small_workspaces()
                late += [_OTHER_WORKSPACE] if cublas.kept_another_size() else []
            autotuning.current = autotuning.current.within(settings.tuning, settings.save_tuning)
            _apply(settings)
            _place_backward()
            if settings.precision is not None:
                scope.precision = precision_stack.hold(dict.fromkeys(tf32.KINDS, settings.precision))
            if settings.run_dir is not None:
                scope.reporter = Reporter(settings, owns_report)
            for message in late + (patches.gaps if settings.deterministic else []):
                findings.warn_once(message)
            # Last, since the imports above may draw random numbers the first time only.
            if seed:
                seeding.seed_all(settings.seed)
                seeding.use_whole_seed(torch.default_generator)
                scope.block = streams.enter_mode(settings.seed, lasting)
        except BaseException:
            _remove(scope)
            raise
        if lasting and len(_scopes) > 1 and _scopes[-2].lasting and _scopes[-2].reporter is None:
            # Calling set_seed in a loop must not grow the stack.
            below = _scopes.pop(-2)
            scope.before, scope.warned_ops, scope.precision = below.before, below.warned_ops, below.precision
        return scope


def leave(scope: Scope) -> None:
    with _lock:
        try:
            # What `set_seed` put on top ends with this block.
            if all(above.lasting for above in _scopes[_scopes.index(scope) + 1 :]):
                undermining.check_undisturbed(_scopes[-1].settings)
        finally:
            _remove(scope)


def suspend(scope: Scope) -> Callable[[], None]:
    """Undo a scope and the scopes that are open inside it. Returns a function that puts them in force again."""
    with _lock:
        start = _scopes.index(scope)
        others = (
            at for at in range(start, len(_scopes)) if _scopes[at].thread != scope.thread and not _scopes[at].lasting
        )
        end = next(others, len(_scopes))
        own, inside = _scopes[start:end], _Before()
        hold_precision = precision_stack.suspend([each.precision for each in own if each.precision is not None])
        _take_off(start, end)

    def resume() -> None:
        with _lock:
            _protect_other_threads(own[-1].settings)
            scope.before = _Before()
            for each in own:
                each.thread = threading.get_ident()
                if each.block is not None:
                    each.block.resume()
            _scopes.extend(own)
            inside.restore()
            hold_precision()
            _place_backward()
            if any(each.settings.deterministic for each in own):
                alerts.watch(_on_varying_op)

    return resume


def flush() -> None:
    """Bring the open reports up to date, in a process that may end with no exit handlers."""
    for scope in tuple(_scopes):
        if scope.reporter is not None:
            scope.reporter.flush()


def _level_of(settings: Settings) -> Level:
    return Level[str(settings.across).upper()] if settings.deterministic else Level.OFF


def _protect_other_threads(wanted: Settings) -> None:
    """The level is global, so lowering it would break the promise of a block that another thread is running."""
    last = next((scope for scope in reversed(_scopes) if not scope.lasting), None)
    if last is not None and last.thread != threading.get_ident() and level.current > max(_level_of(wanted), Level.RUNS):
        asked = f'across="{wanted.across}"' if wanted.deterministic else "deterministic=False"
        raise SettingError(
            f'{asked} would lower the level of another thread, whose block with across="{level.current.name.lower()}" '
            "is still open. The level belongs to the process: use one for all threads, or let that block end first."
        )


def _apply(settings: Settings) -> None:
    if settings.threads is not None and settings.threads != torch.get_num_threads():
        torch.set_num_threads(settings.threads)
    if settings.deterministic:
        holding.install()
        overrides.install(entered := _level_of(settings))
        if entered > Level.RUNS:
            _install_for_batches()
        if entered is Level.HARDWARE:
            one_stream.install()
        autotuning.install()
        packages.install()
        nccl.install()
        devices.install()
        if torch.backends.cuda.is_built():
            rnn.install()
            _spare_matmuls()
        alerts.watch(_on_varying_op)
        level.current = entered
        Flags(
            deterministic=True,
            warn_only=settings.warn_only,
            inductor_deterministic=True,
            fill_memory=settings.fill_memory,
            cudnn_deterministic=True,
            cudnn_benchmark=False,
            cudnn_attention=False,
            gemm_tuning=False,
            fused_layers=entered < Level.BATCHES and torch.backends.mha.get_fastpath_enabled(),
        ).apply()
    elif len(_scopes) > 1 and _scopes[-2].settings.deterministic:
        level.current = _scopes[0].before.level
        _scopes[0].before.flags.apply()
        findings.note("warnings", "The mode was suspended by deterministic=False, so the run may not repeat.")


def _install_for_batches() -> None:
    inheritance.install(settings)
    compiled.install()
    mapped.install()


def _place_backward() -> None:
    own = [scope for scope in _scopes if scope.thread == threading.get_ident()]
    backward_thread.keep(bool(own) and own[-1].settings.deterministic)


def _remove(scope: Scope) -> None:
    start = _scopes.index(scope)
    end = next((i for i in range(start + 1, len(_scopes)) if not _scopes[i].lasting), len(_scopes))
    if scope.settings.deterministic:
        undermining.note_read_in_time()
    try:
        if scope.reporter is not None:
            scope.reporter.close()
    finally:
        for each in reversed(_scopes[start:end]):
            if each.precision is not None:
                precision_stack.release(each.precision)
        _take_off(start, end)


def _take_off(start: int, end: int) -> None:
    before = _scopes[start].before
    for each in reversed(_scopes[start:end]):
        if each.block is not None:
            each.block.suspend()
    del _scopes[start:end]
    if start < len(_scopes):
        # Another thread's block is still open. It stays in force, and takes over the undoing.
        _scopes[start].before = before
    else:
        before.restore()
    _place_backward()
    if not _scopes:
        alerts.watch(None)


def _on_varying_op(op: str) -> bool:
    scopes = tuple(_scopes)
    if not scopes or not scopes[-1].settings.deterministic:
        return False
    findings.note("nondeterministic_ops", op)
    if not scopes[-1].settings.warn_only:
        # Native code set PyTorch's warn_only, and expects PyTorch's warning.
        return False
    _warn_once(
        op,
        f"{op} does not have a deterministic implementation and ran because of warn_only, so this run may not "
        "repeat. Use another op, or run this one on the CPU if it is a GPU op.",
    )
    return True


def _on_refused_op(op: str) -> None:
    findings.note("nondeterministic_ops", listed := f"{op} (across {level.across()})")
    risk = "a row's result may depend on its batch"
    if level.current is Level.HARDWARE:
        risk = "this run may give other bits on other hardware"
    _warn_once(listed, f"{op} ran because of warn_only, so {risk}.")


def _warn_once(op: str, message: str) -> None:
    scopes = tuple(_scopes)
    if not any(op in scope.warned_ops for scope in scopes):
        for scope in scopes:
            scope.warned_ops.add(op)
        findings.warn(message)


refusing.listeners.append(_on_refused_op)


@atexit.register
def _finish() -> None:
    if _scopes:
        alerts.print_remedy_at_exit()
        undermining.check_undisturbed(_scopes[-1].settings)
    for scope in reversed(_scopes):
        if scope.reporter is not None:
            scope.reporter.close()
            scope.reporter = None


if hasattr(os, "register_at_fork"):
    # The thread that holds the lock may not exist in the child. `logging` resets its locks in the same way.
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
