"""What the commands share: where the script begins, and how an error ends them."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import click

from samebits.errors import SamebitsError, SettingError
from samebits.mode.settings import LEVELS, checked_level

_F = TypeVar("_F", bound=Callable[..., Any])


def across_option(meaning: str) -> Callable[[_F], _F]:
    """`--across LEVEL`, which is None if it is left out."""

    def checked(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
        try:
            return checked_level(value)
        except SettingError as error:
            raise click.BadParameter(str(error)) from None

    return click.option("--across", callback=checked, metavar=f"[{'|'.join(LEVELS)}]", help=meaning)


class ScriptCommand(click.Command):
    """Options come before the script. The script and all after it, `-m` or `--` included, arrive as `ctx.args`."""

    def end_of_options(self, args: list[str]) -> int:
        valued = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("-m", "--"):
            end += 2 if args[end] in valued else 1
        return end

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = self.end_of_options(args)
        super().parse_args(ctx, args[:end])
        ctx.args = args[end:]
        return ctx.args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | -m MODULE | -- PROGRAM)", "[ARGS]..."]


def echo(text: str, colour: str | None = None) -> None:
    """Print in any locale, with the first line in colour on a terminal."""
    encoding = sys.stdout.encoding or "ascii"
    first, newline, rest = text.encode(encoding, "backslashreplace").decode(encoding).partition("\n")
    click.echo((click.style(first, fg=colour, bold=True) if colour else first) + newline + rest)


class Commands(click.Group):
    """An error exits with 2, never with the 1 that means "different"."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (SamebitsError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except (click.exceptions.Exit, click.Abort, click.ClickException):
            raise
        except Exception:
            # A fault of our own, for which Python would exit with 1.
            click.echo(traceback.format_exc(), err=True, nl=False)
            ctx.exit(2)
