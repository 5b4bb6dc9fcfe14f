"""Rewrites the golden digests: `python -m tests.make_golden [FAMILY ...]`.

It changes an old digest only under a new numerics version. With families, it writes only their files in golden/.
"""

import json
import sys
from collections import defaultdict

from samebits.version import NUMERICS_VERSION
from tests.harness import digest, overridden
from tests.samples import SMALL, family, golden_place, is_portable, run


def rewrite(path, digests):
    old = json.loads(path.read_text()) if path.exists() else {"digests": {}}
    digests = {name: digests[name] for name in old["digests"] | digests if name in digests}  # in the old order
    changed = [name for name, value in digests.items() if old["digests"].get(name, value) != value]
    if changed and old["numerics_version"] == NUMERICS_VERSION:
        raise SystemExit(f"The bits of {changed} changed. If that is meant, raise NUMERICS_VERSION.")
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"numerics_version": NUMERICS_VERSION, "digests": digests}, indent=2) + "\n")


if __name__ == "__main__":
    import torchvision  # noqa: F401  Without it, its ops would lose their digests.

    files, families = defaultdict(dict), sys.argv[1:]
    for sample in filter(is_portable, SMALL):
        if not families or (sample.across != "runs" and family(sample) in families):
            path, key = golden_place(sample)
            with overridden(across=sample.across):
                files[path][key] = digest(run(sample))
    for path, digests in files.items():
        rewrite(path, digests)
