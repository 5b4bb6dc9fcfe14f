"""`samebits run`."""

from typing import Any

import click

from samebits.errors import SamebitsError


class ScriptCommand(click.Command):
    """Options come before the script. The script and all after it, `-m` or `--` included, arrive as `ctx.args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("-m", "--"):
            end += 2 if args[end] in valued else 1
        super().parse_args(ctx, args[:end])
        ctx.args = args[end:]
        return ctx.args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | -m MODULE | -- PROGRAM)", "[ARGS]..."]


@click.command(cls=ScriptCommand, short_help="Run a script so that it repeats, with no edit to it.")
@click.option("--seed", type=int, metavar="N", help="The run's seed.  [default: 0]")
@click.option("--run-dir", metavar="DIR", help="Write reproducibility_report.json there.")
@click.option("--like", metavar="REPORT", help="Take over an earlier run's settings, and list what still differs.")
@click.option("--threads", type=int, metavar="N", help="CPU threads, which some CPU results depend on.")
@click.option("--warn-only", is_flag=True, default=None, help="Let ops with no deterministic path run, and list them.")
@click.option("--fill-memory", is_flag=True, default=None, help="Fill uninitialised tensors with NaN.")
@click.pass_context
def run(ctx: click.Context, /, like: str | None, **options: Any) -> None:
    """Run a script under the reproducible mode, with all the processes that it starts.

    It also fixes the hash seed, seeds generators that are made with no seed, and sorts directory listings.
    The exit status is the script's own, or 2 if the script could not be started.

    \b
    Examples:
      samebits run --seed 42 train.py --epochs 3
      samebits run --run-dir out -m package.train
      samebits run -- torchrun --nproc-per-node 8 train.py
    """
    from samebits.mode.launch import command, plan

    try:
        target = command.resolve(ctx.args)
        environ, unmatched = plan.make(target, {name: v for name, v in options.items() if v is not None}, like)
        if unmatched:
            click.echo(
                "\n  ".join([f"samebits: can't match {like} in these, so the bits may differ:", *unmatched]), err=True
            )
        elif like is not None:
            click.echo(f"samebits: all that {like} records is matched.", err=True)
        command.become(target, environ)
    except SamebitsError as error:
        click.echo(f"Error: {error}", err=True)
        ctx.exit(2)
