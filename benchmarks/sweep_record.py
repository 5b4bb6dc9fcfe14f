"""What the sweep notes of one op and dtype: a line of its CSV. Needs no torch."""

from dataclasses import dataclass, replace

PLANTED = "planted control"

FAULTS = ("varies", "refused", "breaks under the mode")
GAPS = ("crashed", "timed out", "not reached")
# An op's outcome is the first of these that any of its samples had.
OUTCOMES = (*FAULTS, *GAPS[:2], "no variation seen", "could not be enlarged", "could not run", "not reached")


@dataclass
class Record:
    op: str
    source: str
    dtype: str
    outcome: str = "not reached"
    expected: str = ""  # the fault that the catalog lists for it, if any
    stock_varied: str = ""  # the control: "yes" if stock PyTorch varied on any sample
    samples: int = 0  # calls probed; one of OpInfo's samples counts once for each way that it was enlarged
    with_backward: int = 0
    opinfo_samples: str = ""  # how many of them were tried, as "7/12"
    largest_input: int = 0  # elements
    our_kernels: str = ""
    detail: str = ""
    device: str = ""
    torch: str = ""

    def key(self):
        return self.op, self.source, self.dtype

    def note(self, outcome, detail=""):
        if OUTCOMES.index(outcome) < OUTCOMES.index(self.outcome):
            self.outcome, self.detail = outcome, detail

    def stopped(self, outcome, detail):
        """A fault that was seen before the process ended still stands."""
        record = replace(self)
        record.note(outcome, detail)
        return record
