"""Process-wide flags, and every use of a private torch API."""

from samebits.runtime import private

# Before any module here reaches for one of them.
private.check_release()
