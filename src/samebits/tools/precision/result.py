"""`samebits.PrecisionAudit`. It needs no torch."""

from dataclasses import asdict
from typing import Any

from samebits.tools.precision.measurements import Measurements
from samebits.tools.precision.text import as_text


class PrecisionAudit(Measurements):
    """The answer of `samebits.audit_precision`, filled in when its block ends. Print it for a summary."""

    def __str__(self) -> str:
        return as_text(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        rows = [asdict(row) | {"seconds_saved": row.seconds_saved} for row in self.rows]
        return {"emulated": self.device is None, **asdict(self), "rows": rows}

    def to_html(self) -> str:
        """One offline page, with a plot of error against the time saved."""
        from samebits.tools.precision.page import page_of

        return page_of(self)
