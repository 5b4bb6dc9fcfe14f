"""`samebits run`."""

import os
from typing import Any

import click

from samebits.cli.conventions import ScriptCommand, across_option


@click.command(cls=ScriptCommand, short_help="Run a script so that it repeats, with no edit to it.")
@click.option("--seed", type=int, metavar="N", help="The run's seed.  [default: 0]")
@across_option("With batches, a row's result doesn't depend on its batch either.  [default: runs]")
@click.option("--run-dir", metavar="DIR", help="Write reproducibility_report.json there.")
@click.option("--like", metavar="REPORT", help="Take over an earlier run's settings, and list what still differs.")
@click.option("--threads", type=int, metavar="N", help="CPU threads, which some CPU results depend on.")
@click.option("--warn-only", is_flag=True, default=None, help="Let ops with no deterministic path run, and list them.")
@click.option("--fill-memory", is_flag=True, default=None, help="Fill uninitialised tensors with NaN.")
@click.option(
    "--precision", type=click.Choice(["ieee", "tf32"]), help="Start with float32 products in full, or in TF32."
)
@click.option("--tuning", metavar="FILE", help="Take the configs of autotuned Triton kernels from this table.")
@click.option("--save-tuning", metavar="FILE", help="As --tuning, but time what the table lacks, and add it.")
@click.option(
    "--reductions",
    type=click.Choice(["exact", "native"]),
    help="Sum floats across ranks exactly, or leave that to NCCL and gloo.  [default: exact]",
)
@click.option(
    "--seed-package",
    "packages",
    multiple=True,
    metavar="NAME",
    help="Seed this installed package's unseeded generators too. It may be repeated.",
)
@click.pass_context
def run(
    ctx: click.Context, /, like: str | None, save_tuning: str | None, packages: tuple[str, ...], **options: Any
) -> None:
    """Run a script or a notebook under the reproducible mode, with all the processes that it starts.

    It also fixes the hash seed, seeds generators that are made with no seed, and sorts directory listings.
    The exit status is the script's own, or 2 if the script could not be started.

    \b
    Examples:
      samebits run --seed 42 train.py --epochs 3
      samebits run --across batches eval.py
      samebits run --run-dir out -m package.train
      samebits run sweep.sh
      samebits run -- torchrun --nproc-per-node 8 train.py
    """
    from samebits.launcher import command, plan

    if save_tuning is not None:
        if options["tuning"] is not None:
            raise click.UsageError("Give --tuning or --save-tuning, not both.")
        options |= {"tuning": save_tuning, "save_tuning": True}
    target = command.resolve(ctx.args)
    given = {name: value for name, value in options.items() if value is not None}
    environ, unmatched, run_dir = plan.make(target, given, like, packages)
    if run_dir is not None and run_dir != os.path.abspath(given["run_dir"]):
        click.echo(f"samebits: {like} keeps its report, and this run's goes to {run_dir}.", err=True)
    if unmatched:
        click.echo(
            "\n  ".join([f"samebits: can't match {like} in these, so the bits may differ:", *unmatched]), err=True
        )
    elif like is not None:
        click.echo(f"samebits: all that {like} records is matched.", err=True)
    command.become(target, environ)
