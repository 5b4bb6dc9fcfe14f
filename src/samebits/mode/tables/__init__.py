"""The ops that reach our kernels while the switch is on. Each module holds a family's rows."""

from samebits.mode.tables import sampling, sums

TABLE = (*sums.ENTRIES, *sampling.ENTRIES)
