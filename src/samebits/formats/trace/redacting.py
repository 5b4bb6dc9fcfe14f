"""Keeps secrets out of what users pass around: string literals, comments and command-line values."""

import os
import re
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

HIDDEN = "..."
# Shorter values, such as a number of epochs, are hidden only where they stand alone.
_SHORTEST_PART = 4
_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


def relative(path: str) -> str:
    """Relative to the working folder, if it lies inside."""
    with suppress(OSError):
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    return path


def disguised(text: str) -> str:
    """Stands for a text that must be compared and not shown."""
    return "#" + xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def tokens(lines: Sequence[str]) -> Iterator[tokenize.TokenInfo]:
    """The code's tokens up to its first error, less comments and layout. An f-string is one string, as before 3.12."""
    opened: list[tokenize.TokenInfo] = []
    with suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens(iter([line.rstrip("\r\n") + "\n" for line in lines]).__next__):
            name = tokenize.tok_name[token.type]
            if name.endswith("STRING_START"):
                opened.append(token)
            elif name.endswith("STRING_END"):
                first = opened.pop()
                if not opened:
                    text = "".join(lines[first.start[0] - 1 : token.end[0]])
                    yield first._replace(type=tokenize.STRING, string=text, end=token.end)
            elif token.type == tokenize.ERRORTOKEN:
                if token.string in ("'", '"') or len(token.string) > 1:
                    return
            elif not opened and token.type not in _LAYOUT:
                yield token


def code(lines: Sequence[str]) -> list[str]:
    """The lines with no comments, and with each string literal emptied."""
    shown = [""] * len(lines)
    row = column = 0
    for token in tokens(lines):
        if token.start[0] != row:
            row, column = token.start[0], 0
        gap = lines[row - 1][column : token.start[1]]
        shown[row - 1] += gap if gap.isspace() else " " * len(gap)
        shown[row - 1] += f'"{HIDDEN}"' if token.type == tokenize.STRING else token.string
        row, column = token.end
    return shown


def excerpt(lines: Sequence[str], at: int) -> list[str]:
    """As `code`, for lines from the middle of a file, of which the one `at` an index is known to be code."""
    quoted = [index for index, line in enumerate(lines) if re.search(r"'''|\"\"\"|\\$", line)]
    # Beyond these there is no telling code from the inside of a string.
    first = max((index + 1 for index in quoted if index <= at), default=0)
    last = min((index for index in quoted if index >= at), default=len(lines))
    return [code([line])[0] if first <= index < last else "" for index, line in enumerate(lines)]


class Arguments:
    """The values on a command line."""

    def __init__(self, words: Sequence[str]) -> None:
        values = [word.partition("=")[2] if word.startswith("--") else word for word in words]
        self._values = {part for value in values for part in (value, *re.split(r"[/=,]", value))} - {"", ".", ".."}
        long = sorted((value for value in self._values if len(value) >= _SHORTEST_PART), key=len, reverse=True)
        self._parts = re.compile("|".join(map(re.escape, long)) or "$^")

    def __contains__(self, text: str) -> bool:
        return text in self._values

    def path(self, path: str) -> str:
        """As `relative`, with these values hidden."""
        return "/".join(HIDDEN if part in self else self._parts.sub(HIDDEN, part) for part in relative(path).split("/"))

    def paths(self, paths: Iterable[str]) -> dict[str, str]:
        """As `path`, with a number for each of those that would look like an earlier one."""
        seen: Counter[str] = Counter()
        shown = {}
        for path in sorted(paths):
            seen[hidden := self.path(path)] += 1
            shown[path] = hidden if seen[hidden] == 1 else f"{hidden} ({seen[hidden]})"
        return shown
