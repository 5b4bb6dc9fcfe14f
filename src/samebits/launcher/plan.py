"""Everything that `samebits run` settles before the command starts."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samebits.errors import FormatError, SettingError
from samebits.formats import report, tuning
from samebits.formats.variables import RECORDED, THREAD_VARIABLES
from samebits.launcher import command, libraries, like, progress
from samebits.launcher.handover import Run
from samebits.mode.settings import Settings


class Plan(NamedTuple):
    environ: dict[str, str]
    # What differs from the report given to `--like`.
    unmatched: list[str]
    run_dir: str | None


def make(
    target: command.Command, options: Mapping[str, Any], like_path: str | None, packages: Sequence[str] = ()
) -> Plan:
    """`options` holds the fields of `Settings` that the user gave, which win over the report's."""
    earlier = None if like_path is None else report.read(like_path)
    settings = (Settings() if earlier is None else like.settings(earlier))._replace(**options).checked()
    same_machine = earlier is not None and not (like.is_portable(earlier) and settings.across == "hardware")
    if not same_machine:
        settings = settings._replace(threads=options.get("threads") and settings.threads)
    if settings.reductions is None:
        settings = settings._replace(reductions=(earlier and earlier["reductions"]) or "exact")
    if settings.run_dir is not None:
        run_dir = os.path.abspath(settings.run_dir)
        settings = settings._replace(run_dir=run_dir if like_path is None else like.run_dir_beside(like_path, run_dir))
    if settings.tuning is not None:
        settings = settings._replace(tuning=_table(settings.tuning, settings.save_tuning))
    environ = dict(os.environ) if earlier is None else like.variables(earlier, os.environ)
    if "threads" in options:
        # NumPy's BLAS has a thread pool of its own.
        environ |= dict.fromkeys(THREAD_VARIABLES, str(settings.threads))
    own = _own_packages(target, packages or (() if earlier is None else earlier["seeded_packages"]))
    run = Run(settings, None if earlier is None else earlier["at_start"]["tf32"], own)
    environ = command.prepare(run, environ, target.argv)
    if earlier is None and settings.run_dir is None:
        return Plan(environ, [], None)

    now = _foresee(run, environ, target)
    if (
        earlier is not None
        and same_machine
        and like.can_lower(now["cpu_instruction_set"], earlier["cpu_instruction_set"])
    ):
        now["cpu_instruction_set"] = earlier["cpu_instruction_set"]
        environ["ATEN_CPU_CAPABILITY"] = earlier["cpu_instruction_set"].lower()
    if settings.run_dir is not None:
        from samebits.mode import reporting

        # It stands until a process imports torch, and writes its own.
        reporting.write_first(Path(settings.run_dir, report.file_name(now["rank"])), progress.not_started(now))
    return Plan(environ, [] if earlier is None else like.differences(earlier, now), settings.run_dir)


def _own_packages(target: command.Command, named: Sequence[str]) -> tuple[str, ...]:
    """A package that is run with -m is the user's program, even if it is installed."""
    for name in named:
        if not name.isidentifier():
            raise SettingError(f"{name!r} is not the import name of a package. Give one such as `monai`.")
    # What follows a script is its own, where -m may as well name a model.
    words = itertools.takewhile(lambda word: word != target.script, target.argv)
    modules = [word for option, word in itertools.pairwise(words) if option == "-m"]
    launched = {module.partition(".")[0] for module in modules} - {*libraries.LIBRARIES, "samebits"}
    return tuple(sorted({*named, *filter(str.isidentifier, launched)}))


def _table(path: str, save: bool) -> str:
    """Fail before the script starts."""
    folder = os.path.dirname(os.path.realpath(path))
    if not save or os.path.exists(path):
        tuning.read(path)
    if save and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise SettingError(f"Can't save the tuning table in {folder!r}. Choose a folder that exists and is writable.")
    return os.path.abspath(path)


def _foresee(run: Run, environ: Mapping[str, str], target: command.Command) -> report.Report:
    """The report that the command would write. This process is about to be replaced, so it can take on its settings."""
    for name in RECORDED:
        os.environ.pop(name, None)
        if name in environ:
            os.environ[name] = environ[name]

    import torch

    from samebits.mode import reporting
    from samebits.mode.compat import autotuning
    from samebits.runtime import tf32

    if run.settings.threads is not None:
        torch.set_num_threads(run.settings.threads)
    if run.tf32 is not None:
        try:
            tf32.apply(run.tf32)
        except (RuntimeError, TypeError) as error:
            raise FormatError(f"The report's tf32 settings can't be applied: {error}") from None
    if run.settings.precision is not None:
        tf32.choose(dict.fromkeys(tf32.KINDS, run.settings.precision), tf32.State.current())
    # With no script, the commit is the working directory's, and not that of this process's `__main__`.
    described = reporting.describe(run.settings, target.script or os.path.join(os.curdir, "command"))
    described |= autotuning.Chooser(run.settings.tuning, run.settings.save_tuning).described()
    described["seeded_packages"] = list(run.own_packages)
    return described | {"launcher": True, "hash_seed": int(environ["PYTHONHASHSEED"])}
