"""`samebits record`."""

import os

import click

from samebits.cli.conventions import ScriptCommand, refusing


@click.command(cls=ScriptCommand, short_help="Run a script and write its trace, for `samebits diff`.")
@click.option("-o", "--output", required=True, metavar="TRACE", help="The trace's folder. An old trace is replaced.")
@click.option("--level", type=click.Choice(["op", "step"]), help="Every op (the default), or only each step's outline.")
@click.option("--steps", metavar="A:B", help="Record ops from step A to before step B, and the rest at step level.")
@click.option("--stop-after", type=click.IntRange(min=1), metavar="N", help="End the script after N steps.")
@click.option("--reproducible", is_flag=True, help="Run the script as `samebits run` does.")
@click.pass_context
def record(
    ctx: click.Context, output: str, level: str | None, steps: str | None, stop_after: int | None, reproducible: bool
) -> None:
    """Run a script as written, and record digests of what it computes in all its processes.

    The exit status is the script's own, or 2 if the script could not be started.

    \b
    Examples:
      samebits record -o a train.py --epochs 3
      samebits record -o a --level step -- torchrun --nproc-per-node 8 train.py
    """
    from samebits.mode.launch import command
    from samebits.mode.launch import plan as launch_plan
    from samebits.recorder import plan
    from samebits.recorder.folder import prepare_folder

    with refusing():
        target = command.resolve(ctx.args)
        first, last = plan.window(level, steps)
        environ = launch_plan.make(target, {}, None).environ if reproducible else os.environ
        wanted = plan.Plan(prepare_folder(output), first, last, stop_after=stop_after)
        command.become(target, wanted.environ(environ))
