"""Checks that the benchmark scripts share."""

import argparse
import math


def positive(kind):
    def parse(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range; give a finite number above 0")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def prepare_csv(parser, path):
    """Fail before the work starts, and not when its results are to be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        parser.error(f"can't write {path} ({error.strerror}); give --csv another path")
