"""What passes from the launcher to each process under it, in environment variables."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from samebits.errors import SettingError
from samebits.mode.settings import Settings

# The run's settings, the same for all its processes.
RUN = "SAMEBITS_RUN"
# The key that a process gets from its parent, and the parent's rank. The first process has none.
LINEAGE = "SAMEBITS_LINEAGE"
# What `samebits record` and `samebits check` ask each process to record.
RECORD = "SAMEBITS_RECORD"
# What `samebits precision` asks of each process.
AUDIT = "SAMEBITS_AUDIT"
BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


class Run(NamedTuple):
    settings: Settings
    tf32: dict[str, Any] | None = None

    def dump(self) -> str:
        return json.dumps({"settings": self.settings._asdict(), "tf32": self.tf32})

    @classmethod
    def load(cls, text: str) -> "Run":
        fields = json.loads(text)
        return cls(Settings(**fields["settings"]).checked(), fields["tf32"])


def python_path(environ: Mapping[str, str]) -> str:
    """The environment's PYTHONPATH with our start-up folder first."""
    entries = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return os.pathsep.join([BOOT, *(entry for entry in entries if entry != BOOT)])


def require_bootable(what: str, otherwise: str = "") -> None:
    if os.name != "posix":
        raise SettingError(f"{what} needs Linux or macOS. {otherwise}".strip())
    if os.pathsep in BOOT:
        raise SettingError(f"PYTHONPATH can't hold {BOOT!r}. Install samebits in a path with no {os.pathsep!r}.")
