"""Ops that sample an image at computed places."""

from samebits.mode.tables.entry import Override

ENTRIES: tuple[Override, ...] = ()
