"""The exceptions that users meet."""

import sys

__all__ = ["ConfigError", "Skip", "TracegradeError"]


class TracegradeError(Exception):
    """A problem whose message names the cause and the fix. The CLI prints it without a traceback."""


class ConfigError(TracegradeError, ValueError):
    """A setting, an argument or an input file is wrong."""


class Skip(TracegradeError):
    """Raised by a scorer that has nothing to judge. The runner records a skip, never a score.

    `reason` is for people. `code` is a metric label, so it takes few distinct values.
    `is_users_own` tells a scorer's own "this does not apply" from tracegrade's "I could not see this".
    """

    def __init__(self, reason: str, code: str = "missing_data") -> None:
        super().__init__(reason)
        self.reason = reason
        self.code = code
        # Users choose any code, ours included, so only the place where it was made can tell.
        self.is_users_own = not sys._getframe(1).f_globals.get("__name__", "").startswith("tracegrade.")

    def of_member(self, name: str) -> "Skip":
        """The same skip, for a scorer that runs the one named."""
        reason = f"{name}: {self.reason}"
        skip = Exception.__new__(type(self), reason)  # a subclass may take other arguments
        vars(skip).update(vars(self), reason=reason)
        return skip
