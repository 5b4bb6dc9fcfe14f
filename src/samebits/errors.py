"""The errors and warnings that samebits raises."""


class SamebitsError(RuntimeError):
    """Base of every error that is samebits' own."""


class UnsupportedError(SamebitsError):
    """The call has no repeatable path."""


class SamebitsWarning(UserWarning):
    """Something may keep the run from repeating."""


class SettingError(SamebitsError, ValueError):
    """An argument or environment variable has a value that the mode can't work with."""


class FormatError(SamebitsError, ValueError):
    """A saved report or generator state is damaged, foreign, too new, or doesn't fit this process."""
