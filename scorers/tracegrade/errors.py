"""The exceptions that users meet."""

__all__ = ["ConfigError", "Skip", "TracegradeError"]


class TracegradeError(Exception):
    """A problem whose message names the cause and the fix. The CLI prints it without a traceback."""


class ConfigError(TracegradeError, ValueError):
    """A setting, an argument or an input file is wrong."""


class Skip(TracegradeError):
    """Raised by a scorer that has nothing to judge. The runner records a skip, never a score.

    `reason` is for people. `code` is a metric label, so it takes few distinct values.
    """

    def __init__(self, reason: str, code: str = "missing_data") -> None:
        super().__init__(reason)
        self.reason = reason
        self.code = code
