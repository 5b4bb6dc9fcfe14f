"""What passes from the launcher to each process under it, in environment variables."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from samebits.errors import SettingError
from samebits.mode.settings import Settings

# The run's settings, the same for all its processes.
RUN = "SAMEBITS_RUN"
# What a process gets from the Python, or the launcher, above it.
LINEAGE = "SAMEBITS_LINEAGE"
# What `samebits record` and `samebits check` ask each process to record.
RECORD = "SAMEBITS_RECORD"
# What `samebits precision` asks of each process.
AUDIT = "SAMEBITS_AUDIT"
BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


class Run(NamedTuple):
    settings: Settings
    tf32: dict[str, Any] | None = None
    # Installed packages whose unseeded generators get seeds, as the script's own do.
    own_packages: tuple[str, ...] = ()
    # Where the run was started, and the file in which processes that a shell starts count themselves.
    folder: str = ""
    register: str = ""

    def dump(self) -> str:
        return json.dumps(self._asdict() | {"settings": self.settings._asdict()})

    @classmethod
    def load(cls, text: str) -> "Run":
        fields = json.loads(text)
        settings, own_packages = Settings(**fields["settings"]).checked(), tuple(fields["own_packages"])
        return cls(**fields | {"settings": settings, "own_packages": own_packages})


def python_path(environ: Mapping[str, str]) -> str:
    """The environment's PYTHONPATH with our start-up folder first."""
    entries = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return os.pathsep.join([BOOT, *(entry for entry in entries if entry != BOOT)])


def require_bootable(what: str, otherwise: str = "") -> None:
    if os.name != "posix":
        raise SettingError(f"{what} needs Linux or macOS. {otherwise}".strip())
    if os.pathsep in BOOT:
        raise SettingError(f"PYTHONPATH can't hold {BOOT!r}. Install samebits in a path with no {os.pathsep!r}.")
