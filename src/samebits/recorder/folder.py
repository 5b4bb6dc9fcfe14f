"""A trace's folder."""

import os
from pathlib import Path

from samebits.errors import SettingError
from samebits.trace.reading import is_stream, stream_files


def prepare_folder(path: str | os.PathLike[str], keep: frozenset[str] = frozenset()) -> str:
    """Make the trace's folder, or empty it of an earlier trace. Other files in it are left alone."""
    folder = Path(path).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")
        for file in stream_files(folder):
            if file.name not in keep and is_stream(file):
                file.unlink(missing_ok=True)
    except OSError as error:
        raise SettingError(
            f"Can't write a trace in {os.fspath(path)!r}: {error.strerror}. Give the path of a writable folder."
        ) from None
    return str(folder)
