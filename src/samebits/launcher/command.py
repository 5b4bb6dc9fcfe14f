"""Turns what the user typed into a command and an environment, and becomes that command."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from samebits.errors import SettingError
from samebits.launcher import handover, lineage, notebook, siblings
from samebits.mode import environment

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
# How a compiled program begins on Linux and macOS. Python can run other binary files, such as zip archives.
_PROGRAMS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


class Command(NamedTuple):
    argv: list[str]
    # The user's file, where the command names one.
    script: str | None = None


def resolve(words: Sequence[str]) -> Command:
    """`words` is `-m module ARGS`, `-- program ARGS`, or `file ARGS` with a Python or shell script or a notebook."""
    if not words or list(words) in (["--"], ["-m"]):
        raise SettingError("Nothing to run. Give a script, `-m MODULE`, or `-- PROGRAM`.")
    if words[0] == "-m":
        return Command([sys.executable, *words])
    if words[0] != "--":
        if not os.path.exists(words[0]):
            hint = f"To run the program of that name, write `-- {words[0]} ...`." if _find(words[0]) else ""
            raise SettingError(f"There is no script {words[0]!r} in {os.getcwd()}. {hint}".strip())
        if _first_line(words[0]).startswith(_PROGRAMS):
            raise SettingError(f"{words[0]!r} is a program and no Python script. Write `-- {words[0]} ...`.")
        return Command([*_interpreter(words[0]), *words], words[0])
    name, *arguments = words[1:]
    program = _find(name)
    if program is None and name.endswith(".py") and os.path.isfile(name):
        return Command([sys.executable, "--", name, *arguments], name)
    if program is None:
        raise SettingError(f"There is no program {name!r} on PATH, or it isn't executable.")
    if re.fullmatch(r"python[\d.t]*", os.path.basename(name)):
        _refuse_isolation(arguments)
    return Command([program, *arguments], next((word for word in arguments if word.endswith(".py")), None))


def _interpreter(path: str) -> list[str]:
    """The words that run a file."""
    if path.endswith(".ipynb"):
        notebook.check(path)
        return [sys.executable, "-m", notebook.__name__]
    first = "" if path.endswith(".py") else os.fsdecode(_first_line(path))
    named = first[2:].split() if first.startswith("#!") else ["bash"] if path.endswith((".sh", ".bash")) else []
    if not any(os.path.basename(word) in _SHELLS for word in named):
        return [sys.executable]
    if os.path.basename(named[0]) == "env":
        named = [word for word in named[1:] if word != "-S"]
    program = shutil.which(named[0])
    if program is None:
        raise SettingError(f"{path!r} needs {named[0]!r}, which isn't here. Name a shell that is in its first line.")
    return [program, *named[1:]]


def _first_line(path: str) -> bytes:
    """Empty for a folder, a pipe or an unreadable file, which Python will run or complain of."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as file:
        return file.readline(4096)


def _find(name: str) -> str | None:
    # The second place serves a virtual environment that isn't activated.
    return shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))


def _refuse_isolation(arguments: Sequence[str]) -> None:
    words = iter(arguments)
    for word in words:
        option = re.match(r"-([^-cmWX]*)([cmWX]?)(.*)", word)
        if option is None:
            return
        if set(option[1]) & set("IES"):
            raise SettingError(f"Python's option {word} would keep the mode from starting. Leave out -I, -E and -S.")
        if option[2] in ("c", "m"):
            return
        if option[2] and not option[3]:
            next(words, None)


def prepare(run: handover.Run, environ: Mapping[str, str], argv: Sequence[str]) -> dict[str, str]:
    """The environment in which every Python process starts under the mode. It serves one run only."""
    handover.require_bootable("samebits run", "Here, set PYTHONHASHSEED=0 and call samebits.set_seed().")
    prepared = {**environ, **environment.defaults(environ)}
    prepared[handover.LINEAGE] = lineage.of(None, argv).dump()
    if environment.parse_hash_seed(prepared.get("PYTHONHASHSEED")) is None:
        prepared["PYTHONHASHSEED"] = "0"
    prepared["PYTHONPATH"] = handover.python_path(environ)
    prepared[handover.RUN] = run._replace(folder=os.getcwd(), register=siblings.new_register()).dump()
    return prepared


def become(command: Command, environ: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that the command has its pid, terminal, signals and exit status."""
    sys.stdout.flush()
    sys.stderr.flush()
    # Python ignores these, and a program that isn't Python would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    # Under another `samebits run`, os.execve would make this run a child of that one.
    execve = getattr(os.execve, "__wrapped__", os.execve)
    try:
        execve(command.argv[0], command.argv, environ)
    except OSError as error:
        raise SettingError(f"Can't start {command.argv[0]!r}: {error.strerror}.") from error
    raise AssertionError("execve returned")
