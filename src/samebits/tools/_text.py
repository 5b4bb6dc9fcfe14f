"""Small pieces of the sentences that the commands print."""

import re
from collections.abc import Iterable

_MOST_LISTED = 8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    names = list(items)
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)


def printable(text: str) -> str:
    """Users' names and code must not steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
