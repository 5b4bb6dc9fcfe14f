"""Files that commands write. One may replace an earlier file of its own kind, and no other."""

import re
from pathlib import Path
from typing import NamedTuple, TextIO

import click

from samebits.errors import SettingError

_HEAD_BYTES = 1024


class OutputFile(NamedTuple):
    name: str
    # How such a file begins, in every release.
    head: bytes

    def check(self, path: Path) -> None:
        if _is_stream(path) or not path.exists():
            return
        try:
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
        except OSError as error:
            raise SettingError(f"Can't tell what {str(path)!r} holds: {error.strerror}. Give another name.") from None
        if head and not re.match(self.head, head, re.DOTALL):
            raise SettingError(f"{str(path)!r} exists and is not {self.name}. Give another name, or remove it.")

    def option(self, _context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
        """Refuse before the runs, which may take hours."""
        try:
            if path is not None:
                self.check(path)
        except SettingError as error:
            raise click.BadParameter(str(error)) from None
        return path

    def open(self, path: Path) -> TextIO:
        # The script may have made the file meanwhile.
        self.check(path)
        return path.open("a" if _is_stream(path) else "w", encoding="utf-8", errors="backslashreplace", newline="")


def _is_stream(path: Path) -> bool:
    return str(path) in ("/dev/stdout", "/dev/stderr") or path.is_fifo() or path.is_char_device()


PAGE = OutputFile("a page that samebits wrote", rb"<!doctype html>.*Content-Security-Policy.*<title>samebits: ")
TIMINGS = OutputFile("a table that `samebits bench` wrote", rb"workload,area,variant,status,ms,")


def write_page(path: Path, page: str) -> None:
    with PAGE.open(path) as file:
        file.write(page)
