"""`samebits record`."""

import os
import tempfile
from pathlib import Path

import click

from samebits.cli.conventions import ScriptCommand, across_option


@click.command(cls=ScriptCommand, short_help="Run a script and write its trace, for `samebits diff`.")
@click.option("-o", "--output", required=True, metavar="TRACE", help="The trace's folder. An old one is moved aside.")
@click.option("--level", type=click.Choice(["op", "step"]), help="Every op (the default), or only each step's outline.")
@click.option("--steps", metavar="A:B", help="Record ops from step A to before step B, and the rest at step level.")
@click.option(
    "--stop-after",
    type=click.IntRange(min=1),
    metavar="N",
    help="End the script after N steps, and undo its changes to files.",
)
@click.option(
    "--snapshot",
    metavar="WHEN,...",
    help="Save what these steps began with, for `samebits replay`: nonfinite, spike, or a step's number. "
    "Snapshots hold your weights and data.",
)
@click.option("--max-snapshots", type=int, metavar="N", help="How many each rank may save.  [default: 3]")
@click.option("--reproducible", is_flag=True, help="Run the script as `samebits run` does.")
@across_option("As --reproducible, at this level.")
@click.pass_context
def record(
    ctx: click.Context,
    output: str,
    level: str | None,
    steps: str | None,
    stop_after: int | None,
    snapshot: str | None,
    max_snapshots: int | None,
    reproducible: bool,
    across: str | None,
) -> None:
    """Run a script as written, and record digests of what it computes in all its processes.

    The exit status is the script's own, or 2 if the script could not be started.

    \b
    Examples:
      samebits record -o a train.py --epochs 3
      samebits record -o a --level step -- torchrun --nproc-per-node 8 train.py
      samebits record -o a --level step --snapshot nonfinite,spike,4000 train.py
    """
    from samebits.launcher import command
    from samebits.launcher import plan as launch_plan
    from samebits.tools.record import plan
    from samebits.tools.record.folder import claim_for_command
    from samebits.tools.record.snapshots import triggers

    target = command.resolve(ctx.args)
    first, last = plan.window(level, steps)
    snapshots, most = triggers.checked(snapshot, max_snapshots)
    environ = launch_plan.make(target, {"across": across}, None).environ if reproducible or across else os.environ
    wanted = plan.Plan(claim_for_command(output, target.argv), first, last, stop_after=stop_after)
    wanted = wanted._replace(snapshots=snapshots, most_snapshots=most)
    if stop_after is None:
        command.become(target, wanted.environ(environ))
    from samebits.tools._sandbox import foreground

    # The trace's folder may hold the user's files too, so only a new one inside it is left unprotected.
    inner = Path(tempfile.mkdtemp(prefix="unfinished-", dir=wanted.path))
    try:
        status = foreground.run(target.argv, wanted._replace(path=str(inner)).environ(environ), str(inner))
    finally:
        for stream in list(inner.iterdir()):
            stream.rename(inner.parent / stream.name)
        inner.rmdir()
    ctx.exit(status if status >= 0 else 128 - status)
