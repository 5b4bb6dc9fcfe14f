"""Finds a run's dates, times and names in text."""

import os
import re
from collections.abc import Collection
from datetime import UTC, datetime
from functools import lru_cache

from samebits.formats.results.durations import CHANCE
from samebits.formats.results.evidence import Evidence

_DAY = 86_400
_MOST_DAYS = 40
_MOST_PARTS = 64

_DATES = ["%Y%m%d", "%a %b %d", "%a %b {day:2}", "%a, %d %b %Y", "%d %b %Y", "%d/%b/%Y", "%b %d, %Y", "%B %d, %Y"]
_DATES += [gap.join(order) for gap in "-/_." for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))]
# These are too short to tell from other text, unless a time follows.
_SHORT_DATES = ["%y%m%d", "%y-%m-%d", "%m/%d/%y", "%d/%m/%y", "%m%d", "%m-%d", "%m/%d", "%b%d", "%b %d", "%b {day:2}"]
_AFTER_DATE = re.compile(
    r"(?:[T_:/-]|,? {1,2}|--| - | at )?"
    r"(\d\d)[-:_.h]?(\d\d)(?:[-:_.m]?(\d\d)(?:[.,_-]?\d{3,9}(?!\w)|[.,]\d+)?)?(?!\d)"
)
_TIME = re.compile(r"(\d\d)(?<!\d\d\d)([-:_])(\d\d)\2(\d\d)(?:[.,]\d{3,9}|\.\d+)?(?!\d)")
# Long enough to be a reading of the wall clock, or a duration with all its digits.
_LONG_NUMBER = re.compile(r"\d(?<!\d\d)(?:\d{9,18}(?:\.\d{2,9}(?![\d.]))?|\d{0,8}\.\d{10,}(?:e-\d\d)?)(?!\d)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]{8,16}(?=[>,;])")
_WORD = re.compile(r"[\w=+-]+(?:\.[\w=+-]+)*")
_TOKEN = re.compile(r"[^\W_]+")


def forms(component: str) -> list[str]:
    """How text may mention a file or folder: whole, without its suffix, or by a word in it."""
    return [component, component.rpartition(".")[0], *_TOKEN.findall(component)]


@lru_cache(maxsize=2)
def path_parts(written: frozenset[str]) -> frozenset[str]:
    """The parts of paths that may turn out to name the run, once it is compared with another."""
    parts = set()
    for component in {component for path in written for component in path.split("/")}:
        whole, stem, *tokens = forms(component)
        parts |= {whole, stem, *(token for token in tokens if len(token) >= 8)}
    # A folder may be named in words alone. Those above the working folder are the same in every run.
    above = set(os.environ.get("PWD", "").split("/"))
    folders = {component for path in written for component in path.split("/")[:-1]} - above
    named = {part for part in parts if re.search(r"\d", part)} | {folder for folder in folders if len(folder) > 3}
    return frozenset(part for part in named if re.search(r"[^\d.]", part))


@lru_cache(maxsize=4)
def _dates(days: range) -> tuple[re.Pattern[str], frozenset[str]]:
    moments = [datetime.fromtimestamp(day * _DAY, UTC) for day in days[-_MOST_DAYS:]]
    full, short = (
        {at.strftime(form.format(day=at.day)) for at in moments for form in kind} for kind in (_DATES, _SHORT_DATES)
    )
    return re.compile("|".join(map(re.escape, sorted(full | short, key=len, reverse=True)))), frozenset(full)


class Masker:
    """Replaces times and names by fixed marks, and remembers which it met."""

    def __init__(self, evidence: Evidence, parts: Collection[str] = ()) -> None:
        self.evidence, self._candidates = evidence, parts
        self.marks: set[str] = set()
        # The parts of written paths that were met, in order. Each is replaced by its place in this list.
        self.parts: dict[str, int] = {}
        # What the last call replaced.
        self.replaced: list[str] = []

    def mask(self, text: str, numbers: bool = True) -> str:
        """With `numbers` off, what is only a number stays, for the caller to judge by its column."""
        self.replaced = []
        # Looking for a few parts is much quicker than going through the words.
        if len(self._candidates) > 200 or any(part in text for part in self._candidates):
            text = _WORD.sub(self._part, text)
        text = self._names(text, numbers)
        text = _ADDRESS.sub(lambda found: " at " + self._mark("name", found[0]), text)
        text = self._dates(text)
        return _LONG_NUMBER.sub(self._number, text) if numbers else text

    def _mark(self, kind: str, replaced: str) -> str:
        self.replaced.append(replaced)
        self.marks.add(kind)
        return f"<{kind}>"

    def _part(self, match: re.Match[str]) -> str:
        word = match[0]
        if word in self._candidates and (word in self.parts or len(self.parts) < _MOST_PARTS):
            self.replaced.append(word)
            return f"<path{self.parts.setdefault(word, len(self.parts))}>"
        return word if word.isalnum() or len(word) < 8 else _TOKEN.sub(self._part, word)

    def _names(self, text: str, numbers: bool) -> str:
        for name in self._names_in(text):
            if name.isdigit():
                # A process id, but not the same digits in a fraction.
                pattern = rf"(?<!\d)(?<!\d\.){name}(?!\d)" if numbers else rf"(?<=[^\W\d]){name}(?!\d)"
            else:
                pattern = re.escape(name) if len(name) >= 8 else rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"
            text = re.sub(pattern, lambda found: self._mark("name", found[0]), text)
        return text

    def _names_in(self, text: str) -> list[str]:
        names = self.evidence.names
        if len(names) <= 64:
            found = {name for name in list(names) if name and name in text}
        else:
            # A program may draw a uuid for each sample, so look the text's words up instead.
            words = set(_WORD.findall(text))
            words.update(*map(forms, list(words)))
            # The random part of a temporary name has 8 characters, and a uuid 36.
            words.update([word[at : at + n] for word in words for n in (8, 36) for at in range(len(word) - n + 1)])
            found = words & names
        return sorted(filter(None, found), key=lambda name: (-len(name), name))

    def _number(self, match: re.Match[str]) -> str:
        number = match[0]
        is_time = self.evidence.is_time(int(number) if number.isdigit() else float(number))
        return self._mark("time", number) if is_time else number

    def _dates(self, text: str) -> str:
        start, end = self.evidence.window()
        offsets = {0, self.evidence.utc_offset}
        pattern, full = _dates(range(int(start + min(offsets)) // _DAY, int(end + max(offsets)) // _DAY + 1))

        def within(hour: str, minute: str, second: str | None) -> bool:
            if int(hour) > 23 or int(minute) > 59 or int(second or 0) > 59:
                return False
            first = int(start) if second else int(start) // 60 * 60
            at = int(hour) * 3600 + int(minute) * 60 + int(second or 0)
            return any((at - offset - first) % _DAY <= end - first for offset in offsets)

        pieces, done = [], 0
        for date in pattern.finditer(text):
            begin, stop = date.span()
            if begin < done or text[max(0, begin - 2) : begin].rstrip(".")[-1:].isdigit():
                continue
            time = _AFTER_DATE.match(text, stop)
            # All in digits and without the year, it is as likely to be any number.
            if time and within(*time.groups()) and (date[0] in full or not (date[0] + time[0]).isdigit()):
                stop = time.end()
            elif date[0] not in full or text[stop : stop + 1].isdigit():
                continue
            pieces += [text[done:begin], self._mark("time", text[begin:stop])]
            done = stop
        text = "".join([*pieces, text[done:]])
        if end - start > CHANCE * _DAY:
            return text
        return _TIME.sub(lambda at: self._mark("time", at[0]) if within(at[1], at[3], at[4]) else at[0], text)
