"""The `samebits` command. Each subcommand has a file, and imports torch only once it runs."""

import os
from collections import UserDict
from importlib import import_module

import click

from samebits.cli.conventions import Commands
from samebits.version import __version__

_NAMES = ("bench", "catalog", "check", "diff", "doctor", "precision", "probe", "record", "replay", "run")


class _Subcommands(UserDict[str, click.Command]):
    """Imports only those that are asked for. The others would add a quarter to the time a command takes to start."""

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = super().__getitem__(name) or getattr(import_module(f"{__name__}.{name}"), name)
        return command


@click.group(
    cls=Commands, commands=_Subcommands.fromkeys(_NAMES), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="samebits")
def main() -> None:
    """Make PyTorch runs repeat bit for bit, at full speed."""
    if os.name == "posix":
        from samebits.tools._sandbox.recovery import recover

        recover()
