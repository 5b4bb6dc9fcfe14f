"""Starts the mode, a recording or an audit in each Python process that has this folder first on PYTHONPATH.

Any Python may run this file, so it keeps to old syntax and loads samebits by its location.
"""

import os
import sys

_BOOT = os.path.dirname(os.path.abspath(__file__))
_STARTERS = (
    ("SAMEBITS_SANDBOX_SOCKET", "samebits.tools._sandbox.hooks"),
    ("SAMEBITS_RUN", "samebits.launcher.start"),
    ("SAMEBITS_RECORD", "samebits.tools.record.start"),
    ("SAMEBITS_AUDIT", "samebits.tools.precision.start"),
)


def _start() -> None:
    import importlib.util

    if "samebits" not in sys.modules:
        package = os.path.dirname(os.path.dirname(_BOOT))
        spec = importlib.util.spec_from_file_location("samebits", os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["samebits"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    for variable, starter in _STARTERS:
        if variable in os.environ:
            importlib.import_module(starter).start()


def _run_the_hidden_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _BOOT]
if any(variable in os.environ for variable, _ in _STARTERS):
    if sys.hexversion < 0x030B0000:
        sys.stderr.write("samebits: " + sys.executable + " is older than Python 3.11, and runs without the mode.\n")
    else:
        try:
            _start()
        except Exception:
            # Python would print one line and run the script anyway, as if it were going to repeat.
            sys.excepthook(*sys.exc_info())
            sys.stderr.write("samebits: the mode could not start, so the script was not run.\n")
            sys.stderr.flush()
            os._exit(2)
_run_the_hidden_sitecustomize()
