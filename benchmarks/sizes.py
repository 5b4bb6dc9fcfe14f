"""How `samebits diff` sizes harmless rewrites and subtle bugs: python benchmarks/sizes.py [--csv FILE] [WORD ...]

Each pair is compared both ways round. It exits with 1 if a bug is called rounding, or a harmless rewrite real.
"""

import argparse
import csv
import re
import sys
import tempfile
from pathlib import Path

from sizes_cases import BUGS, HARMLESS
from sizes_models import Run

import samebits


def traces(case, folder, made):
    """Those of the two runs. `made` holds the first runs so far, which cases share."""
    model, shared, changed = case[:3]
    key = model, repr(shared)
    for path, options in ((folder / "a", shared), (folder / "b", shared | changed))[key in made :]:
        if not path.exists():
            train = Run(model, **options).prepare()
            with samebits.record(path):
                train()
    return made.setdefault(key, folder / "a"), folder / "b"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--keep", type=Path, help="keep the traces in this folder, and use those that it has")
    parser.add_argument("--csv", type=argparse.FileType("w"), default=sys.stdout)
    options = parser.parse_args()
    table = csv.writer(options.csv, lineterminator="\n")
    table.writerow(["case", "truth", "kind", "reversed", "placed", "relative_error", "step", "op", "module"])
    wrong, made = 0, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in (HARMLESS | BUGS).items():
            if options.words and not any(word in name for word in options.words):
                continue
            a, b = traces(case, (options.keep or Path(scratch)) / re.sub(r"\W+", "_", name), made)
            size, back = samebits.diff(a, b).size, samebits.diff(b, a).size
            assert size is not None, f"{name} changes no bit"
            wrong += ("rounding" if name in BUGS else "real") in (size.kind, back.kind)
            placed = case[3] in size.module if size.kind == "real" and name in BUGS and case[3] else ""
            error = "" if size.relative_error is None else f"{size.relative_error:.1e}"
            truth = "bug" if name in BUGS else "harmless"
            table.writerow([name, truth, size.kind, back.kind, placed, error, size.step, size.op, size.module])
            options.csv.flush()
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
