"""Records and replays scripts in forks of a process that has imported torch."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from samebits.cli import main
from samebits.formats import snapshot
from samebits.launcher import handover
from tests.tools.check.forking import Forks

SCRIPTS = Path(__file__).parent / "scripts"
LOOP = SCRIPTS / "loop.py"
PRELOADED = ("torch._dynamo", "samebits.tools.record.snapshots.keeper", "samebits.tools.replay.player")
_VARIABLES = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}


class Tools(Forks):
    def record(self, *words, trace="trace", **variables):
        """Returns what the script printed on stderr."""
        log = Path.cwd().with_suffix(".log")

        def become(command, environ):
            self.status = self.run(command.argv, environ, log)
            raise SystemExit(0)

        with mock.patch("samebits.launcher.command.become", become):
            self._invoke(["record", "-o", trace, *words], variables)
        return log.with_suffix(".err").read_text()

    def run_alone(self, script, *words):
        """With no command of ours around it."""
        log = Path.cwd().with_suffix(".log")
        environ = {**os.environ, **_VARIABLES, "PYTHONPATH": handover.python_path(os.environ)}
        assert self.run([sys.executable, str(script), *words], environ, log) == 0, log.with_suffix(".err").read_text()

    def replay(self, *words, **variables):
        with mock.patch("samebits.tools._sandbox.running.Sandbox", self._sandbox):
            return self._invoke(["replay", *words], variables)

    def replayed(self, *words, **variables):
        """The JSON document."""
        done = self.replay("--json", *words, **variables)
        assert done.exit_code < 2, done.output
        found = json.loads(done.stdout)
        assert done.exit_code == (found["verdict"] != "identical")
        return found

    def both(self, when, *words, script=LOOP, options=("--level", "step"), **variables):
        said = self.record(*options, "--snapshot", when, script, *words, **variables)
        assert saved(), said
        return self.replayed("trace", script, *words)

    def _invoke(self, words, variables):
        return CliRunner().invoke(main, [*map(str, words)], env=_VARIABLES | variables, catch_exceptions=False)


def saved(folder="trace"):
    """The step and the reason of each snapshot."""
    return [(step, snapshot.read(path).reason) for step, path in snapshot.files_in(Path(folder))]


def command(*words, check=True, stdin="", **variables):
    """The real thing, with its sandbox."""
    argv = [sys.executable, "-m", "samebits", *map(str, words)]
    source = {"PYTHONPATH": str(Path(__file__).parents[3] / "src"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(argv, env=os.environ | source | variables, input=stdin, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
