"""The errors that callers may catch."""


class InputError(Exception):
    """Bad usage or unreadable input. The message names the file, the key and the cure."""


class ChecksFailed(RuntimeError):
    """Raised by `Report.raise_for_failure`. The message names the failed checks."""
