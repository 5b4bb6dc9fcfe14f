"""Rewrites golden.json: `python -m tests.make_golden`. It changes an old digest only under a new numerics version."""

import json
from pathlib import Path

from samebits.version import NUMERICS_VERSION
from tests.harness import digest, overridden
from tests.samples import SMALL, is_portable, run

if __name__ == "__main__":
    import torchvision  # noqa: F401  Without it, its ops would lose their digests.

    path = Path(__file__).with_name("golden.json")
    old = json.loads(path.read_text())
    with overridden():
        digests = {sample.name: digest(run(sample)) for sample in SMALL if is_portable(sample)}
    digests = {name: digests[name] for name in old["digests"] | digests if name in digests}  # in the old order
    changed = [name for name, value in digests.items() if old["digests"].get(name, value) != value]
    if changed and old["numerics_version"] == NUMERICS_VERSION:
        raise SystemExit(f"The bits of {changed} changed. If that is meant, raise NUMERICS_VERSION.")
    path.write_text(json.dumps({"numerics_version": NUMERICS_VERSION, "digests": digests}, indent=2) + "\n")
