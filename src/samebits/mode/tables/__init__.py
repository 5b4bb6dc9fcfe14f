"""The ops that reach our kernels while the switch is on. Each module holds a family's rows."""

from samebits.mode.tables import coverage, routing, sampling, sums

TABLE = (*sums.ENTRIES, *coverage.ENTRIES, *sampling.ENTRIES, *routing.ENTRIES)
