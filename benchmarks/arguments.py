"""Checks that the benchmark scripts share."""


def prepare_csv(parser, path):
    """Fail before the work starts, and not when its results are to be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        parser.error(f"can't write {path} ({error.strerror}); give --csv another path")
