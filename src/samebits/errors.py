"""The errors and warnings that samebits raises."""


class SamebitsError(RuntimeError):
    """Base of every error that is samebits' own."""


class UnsupportedError(SamebitsError):
    """The call has no repeatable path."""


class SamebitsWarning(UserWarning):
    """Something may keep the run from repeating."""
