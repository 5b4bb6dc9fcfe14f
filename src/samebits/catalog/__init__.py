"""Which ops repeat, why the others don't, and what the mode does about them. It needs no torch."""

from samebits.catalog.grouping import Group
from samebits.catalog.lookup import entries, find, groups
from samebits.catalog.model import Cost, Entry

__all__ = ["Cost", "Entry", "Group", "entries", "find", "groups"]
