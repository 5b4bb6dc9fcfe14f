"""Runs a notebook's cells from top to bottom in this process, with IPython's syntax. The file is only read.

The code of the notebook's cell N has the file name `PATH#cellN`, under which `linecache` holds its lines.
"""

import json
import linecache
import os
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn

from samebits.errors import SettingError


class Cell(NamedTuple):
    name: str
    source: str
    tags: list[str]


def read(path: str) -> list[Cell]:
    """The code cells, numbered among all cells as an editor shows them."""
    try:
        with open(path, "rb") as file:
            notebook = json.load(file)
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower()
        cells = [
            Cell(
                f"{os.path.abspath(path)}#cell{number}",
                "".join(cell["source"]),
                [*cell.get("metadata", {}).get("tags", ())],
            )
            for number, cell in enumerate(notebook["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SettingError(
            f"Can't read {path!r} as a notebook ({type(error).__name__}: {error}). Save it again from Jupyter."
        ) from None
    if not language.startswith("python"):
        raise SettingError(f"{path!r} is a notebook in {language!r}. samebits runs only Python.")
    for cell in cells:
        # With no time stamp, linecache never drops the entry.
        linecache.cache[cell.name] = (len(cell.source), None, f"{cell.source}\n".splitlines(True), cell.name)
    return cells


def check(path: str) -> None:
    """Fail before the run starts. From here on, this process can show the cells' lines too."""
    read(path)
    if find_spec("IPython") is None:
        raise SettingError(f"Running {path!r} needs IPython. Install it: pip install ipython")


def run(path: str) -> None:
    import tempfile

    from IPython.core.compilerop import CachingCompiler
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    pending: list[Cell] = []
    errors: list[BaseException | None] = []

    class Compiler(CachingCompiler):
        def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
            # A magic such as %%time compiles more code, which is not the cell.
            return pending.pop().name if pending else super().cache(transformed_code, number, raw_code)

    class Shell(InteractiveShell):
        def enable_gui(self, gui: Any = None) -> None:
            """`%matplotlib` asks for an event loop, and there are no windows."""

        def showtraceback(self, *args: Any, **kwargs: Any) -> None:
            # Also for an error inside a magic such as %%capture, which IPython only shows.
            errors.append(sys.exception())

        showsyntaxerror = showtraceback

    cells = read(path)
    # As Jupyter starts a kernel.
    os.chdir(os.path.dirname(os.path.abspath(path)))
    sys.path[0] = os.getcwd()
    os.environ.setdefault("MPLBACKEND", "agg")
    with tempfile.TemporaryDirectory(prefix="samebits-") as profile:
        config = Config(HistoryManager={"enabled": False})
        shell = Shell.instance(config=config, ipython_dir=profile, compiler_class=Compiler, colors="nocolor")
        # IPython would drop a cell's first lines if they are blank, and so shift the numbers of the others.
        shell.input_transformer_manager.cleanup_transforms[0] = _keep_line_numbers
        for cell in cells:
            if "skip-execution" in cell.tags:
                continue
            pending[:], errors[:] = [cell], []
            result = shell.run_cell(cell.source, store_history=True)
            error = next(filter(None, (*errors, result.error_before_exec, result.error_in_exec)), None)
            if error is not None and "raises-exception" not in cell.tags:
                _fail(error)


def _fail(error: BaseException) -> NoReturn:
    import traceback

    if isinstance(error, SystemExit | KeyboardInterrupt):
        raise error
    if "torch" in sys.modules:
        from samebits.mode import alerts

        alerts.add_remedy(error)
    # Python's own display reads no lines from linecache. The first frame is IPython's.
    traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    sys.exit(1)


def _keep_line_numbers(lines: list[str]) -> list[str]:
    blank = next((at for at, line in enumerate(lines) if line.strip()), 0)
    # A cell magic must come first.
    return lines[blank:] if lines[blank].startswith("%%") else lines


if __name__ == "__main__":
    # IPython replaces `__main__`, and this module's frames must not pass for the user's.
    from samebits.launcher import notebook

    del sys.argv[0]
    notebook.run(sys.argv[0])
