"""Finds, for each call that the script makes, the recorded one. They are told by their code, as lines may move."""

import linecache
from collections import Counter
from collections.abc import Iterator

from samebits.formats.snapshot import Call
from samebits.tools.record import source
from samebits.tools.record.snapshots.boundary import Site
from samebits.tools.record.snapshots.tape import text_of
from samebits.tools.replay.messages import Line, Suspect


class Matching:
    """For one attempt."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._by_name: dict[tuple[str, bool], list[int]] = {}
        for at, call in enumerate(calls):
            self._by_name.setdefault((call.name, call.model is not None), []).append(at)
        self._candidates: dict[tuple[object, ...], list[int]] = {}
        self._taken: Counter[tuple[object, ...]] = Counter()
        self.used: list[int] = []

    def _find(self, name: str, is_module: bool, site: Site) -> list[int]:
        named, calls = self._by_name.get((name, is_module), []), self._calls
        text, caller = text_of(site.place), text_of(site.caller)
        same = [at for at in named if calls[at].text == text]
        if named and not same:
            # The line itself may have been edited.
            count = len(linecache.getlines(site.place.file))
            lines = {source.text(site.place.file, line).strip() for line in range(1, count + 1)}
            own = site.place.file.rpartition("/")[2]
            same = [at for at in named if calls[at].file.rpartition("/")[2] == own and calls[at].text not in lines]
        return [at for at in same if calls[at].caller == caller] or same

    def next(self, name: str, is_module: bool, site: Site, take: bool = True) -> Call | None:
        key = name, is_module, text_of(site.place), text_of(site.caller)
        if key not in self._candidates:
            self._candidates[key] = self._find(name, is_module, site)
        if self._taken[key] >= len(self._candidates[key]):
            return None
        at = self._candidates[key][self._taken[key]]
        if take:
            self._taken[key] += 1
            self.used.append(at)
        return self._calls[at]

    def left_out(self) -> Iterator[Suspect]:
        unused = (self._calls[at] for at in sorted({*range(len(self._calls))} - {*self.used}))
        for call in {(call.file, call.line): call for call in unused}.values():
            at = Line(call.file, call.line, call.text)
            yield Suspect(f"the recorded step made a call of {call.name} that the replay doesn't make", at)
