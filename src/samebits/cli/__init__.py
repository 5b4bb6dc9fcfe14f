"""The `samebits` command. Each subcommand has a file, and imports torch only once it runs."""

import os

import click

from samebits.cli.bench import bench
from samebits.cli.catalog import catalog
from samebits.cli.check import check
from samebits.cli.conventions import Commands
from samebits.cli.diff import diff
from samebits.cli.doctor import doctor
from samebits.cli.precision import precision
from samebits.cli.probe import probe
from samebits.cli.record import record
from samebits.cli.run import run
from samebits.version import __version__


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="samebits")
def main() -> None:
    """Make PyTorch runs repeat bit for bit, at full speed."""
    if os.name == "posix":
        from samebits.tools._sandbox.recovery import recover

        recover()


for command in (bench, catalog, check, diff, doctor, precision, probe, record, run):
    main.add_command(command)
