"""`samebits replay`."""

import json
from pathlib import Path

import click

from samebits.cli.conventions import ScriptCommand, echo
from samebits.cli.verdicts import json_option


class _TraceAndScript(ScriptCommand):
    """Options may stand on either side of the trace."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = self.end_of_options(args)
        trace, rest = ([], args[end:]) if args[end : end + 1] in (["-m"], ["--"]) else (args[end:][:1], args[end + 1 :])
        more = self.end_of_options(rest)
        click.Command.parse_args(self, ctx, [*args[:end], *rest[:more], *trace])
        ctx.args = rest[more:]
        return ctx.args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        options, *script = super().collect_usage_pieces(ctx)
        return [options, "TRACE", *script]


@click.command(cls=_TraceAndScript, short_help="Run one recorded step again, and name the op that made a NaN.")
@click.option(
    "--step",
    type=click.IntRange(min=0),
    metavar="N",
    help="The snapshot to replay.  [default: the first that is not finite, or else the first]",
)
@json_option
@click.option("--pdb", "debug", is_flag=True, help="Then stop in the debugger at the op that is named.")
@click.argument("trace", type=click.Path(path_type=Path))
@click.pass_context
def replay(ctx: click.Context, trace: Path, step: int | None, as_json: bool, debug: bool) -> None:
    """Run one step of a script again from a snapshot, prove that it is the recorded step, and show what went wrong.

    It names the op that made an infinity or a NaN, and for a spike the modules and the rows of the batch that stand
    out. Your files stay as they are. Exits with 0 if it is the recorded step, 1 if it is not, and 2 on an error.

    \b
    Examples:
      samebits record -o trace --level step --snapshot nonfinite,spike train.py --epochs 3
      samebits replay trace train.py --epochs 3
      samebits replay --step 4000 trace -- torchrun --nproc-per-node 2 train.py
    """
    from samebits.launcher import command
    from samebits.tools.replay import replaying
    from samebits.tools.replay.result import EXIT_STATUS, Result

    if as_json and debug:
        raise click.UsageError("Give --json or --pdb, not both: the debugger needs the terminal.")

    def show(result: Result) -> None:
        if as_json:
            echo(json.dumps(result.to_dict(), indent=2))
        else:
            echo(str(result), "green" if result.verdict == "identical" else "red")

    ctx.exit(EXIT_STATUS[replaying.replay(trace, step, command.resolve(ctx.args), show, debug).verdict])
