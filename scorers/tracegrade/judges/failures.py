"""How a judge call fails. A failure is never a verdict."""

from tracegrade.assessments import AssessmentError
from tracegrade.errors import Skip, TracegradeError

# Error codes. They become metric labels, so there are few.
AUTH = "JUDGE_AUTH"
BAD_REPLY = "JUDGE_BAD_REPLY"
BAD_REQUEST = "JUDGE_BAD_REQUEST"
CONFIG = "JUDGE_CONFIG"
QUOTA = "JUDGE_QUOTA"
RATE_LIMITED = "JUDGE_RATE_LIMITED"
REFUSED = "JUDGE_REFUSED"
TIMEOUT = "JUDGE_TIMEOUT"
TOO_LONG = "JUDGE_TOO_LONG"
UNAVAILABLE = "JUDGE_UNAVAILABLE"


class JudgeError(TracegradeError):
    """The model gave no usable verdict. `code` says why, and `reply` holds the model's text if there was any."""

    def __init__(self, message: str, code: str = UNAVAILABLE, reply: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reply = reply

    def copy(self, note: str = "") -> "JudgeError":
        """For another caller, since raising one exception from many places piles up their tracebacks."""
        return JudgeError(f"{self}{note}", self.code, self.reply)

    def as_assessment_error(self) -> AssessmentError:
        # The reply may quote the trace, so it stays out of the message, which is written on spans.
        return AssessmentError(self.code, str(self), self.reply and f"The model replied:\n{self.reply}")


class NoRoom(Skip):
    """The model works, and had no room for this call in time. Whoever can wait longer asks again."""

    def __init__(self, reason: str, code: str = "rate_limit") -> None:
        super().__init__(reason, code)
