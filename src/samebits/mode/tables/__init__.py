"""The ops that reach our kernels while the switch is on. Each module holds a family's rows."""

from samebits.mode.tables import attention, coverage, routing, sampling, sums

TABLE = (*sums.ENTRIES, *coverage.ENTRIES, *sampling.ENTRIES, *attention.ENTRIES, *routing.ENTRIES)
