"""What a provider's error reply means."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from tracegrade.judges import failures
from tracegrade.judges.failures import JudgeError
from tracegrade.remote import retry_after_seconds

_TOO_LONG = re.compile(
    r"context.(length|window|size|limit)|(prompt|input) is too long|maximum number of tokens"
    r"|too many (tokens|input tokens|total text bytes)|input tokens exceed|exceed model maximum"
    r"|maximum (model|prompt) length|reduce the length|string_above_max_length",
    re.IGNORECASE,
)
_OUT_OF_QUOTA = re.compile(r"insufficient_quota|credit.balance|billing_error|enforced_spend_limit", re.IGNORECASE)
_OVER_SPEND = re.compile(r"credit balance is too low|specified (workspace )?API usage limits", re.IGNORECASE)
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key (not valid|expired)|pass a valid API key|incorrect API key", re.I)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')


class Rejected(JudgeError):
    """One request failed."""

    status = 0  # 0 if there was no response
    said = ""  # the provider's own words
    parameter = ""  # the parameter that the provider blames
    retry = False
    retry_after: float | None = None


def refusal(uri: str, status: int, text: str, headers: Mapping[str, str]) -> Rejected:
    error = _error_object(text)
    if status == 200 and isinstance(error.get("code"), int):  # some gateways send the real status in the body
        status = error["code"]
    said = str(error.get("message") or error.get("Message") or error.get("detail") or text)[:2000]
    metadata, details = _part(error, "metadata"), _part(error, "details")
    if metadata.get("raw"):
        said = f"{said}: {str(metadata['raw'])[:2000]}"  # OpenRouter puts the words of the model's host here
    kind = f"{error.get('type')} {error.get('code')} {details.get('error_code')} {metadata.get('limit_source')}"
    if "flagged_input" in metadata or (status == 403 and "input was flagged" in said):
        kind += " content_filter"
    # OpenRouter's 402 for too many calls at once is a 429 in all but number.
    meant = 429 if status == 402 and "in_flight_budget" in f"{kind} {metadata.get('reason')} {said}" else status
    code, advice = _meaning(meant, kind, said)
    what = "with something other than a completion" if status == 200 else f"HTTP {status}"
    # What stands in for a completion may quote the trace, so only an error's own message is shown.
    shown = " ".join(said.split())[:300].rstrip(".") if status != 200 or "message" in error else ""
    problem = Rejected(f"{uri} answered {what}{shown and ': '}{shown}.{advice}", code)
    problem.status, problem.said, problem.parameter = meant, said, str(error.get("param") or "")
    problem.retry = code in (failures.RATE_LIMITED, failures.UNAVAILABLE) and headers.get("x-should-retry") != "false"
    problem.retry_after = _retry_after(headers, text)
    return problem


def _meaning(status: int, kind: str, said: str) -> tuple[str, str]:
    is_over_budget = status == 403 and "openrouter_" in kind
    if status == 402 or is_over_budget or _OUT_OF_QUOTA.search(kind) or (status == 400 and _OVER_SPEND.search(said)):
        return failures.QUOTA, " Check the account's credit and limits."
    if status == 403 and "content_filter" in kind:
        return failures.REFUSED, ""
    if status == 403 and "prompt caching" in said:  # Bedrock, for a model that has none
        return failures.BAD_REQUEST, ""
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(said)):
        return failures.AUTH, " Check the provider's key or credentials, and what they may use."
    is_over_a_window = status == 429 and "request too large" in said.lower()  # larger than a minute's tokens
    if status == 429 and not is_over_a_window:
        return failures.RATE_LIMITED, " Lower the sample rate, or set TRACEGRADE_JUDGE_RATE_LIMITS."
    if status == 413 or is_over_a_window or (status in (400, 422, 500) and _TOO_LONG.search(f"{kind} {said}")):
        return failures.TOO_LONG, " Use a model with a larger window."
    if status in (408, 409, 424) or status >= 500:
        return failures.UNAVAILABLE, ""
    if "content_filter" in kind or "content_policy" in kind:
        return failures.REFUSED, ""
    advice = "" if status in (400, 422) else " Check the model's name and the base URL."
    return failures.BAD_REPLY if status == 200 else failures.BAD_REQUEST, advice


def _error_object(text: str) -> dict[str, Any]:
    try:
        body = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return {}
    body = body[0] if isinstance(body, list) and body else body  # Gemini wraps it in a list
    error = body.get("error", body) if isinstance(body, dict) else {}
    return error if isinstance(error, dict) else {"message": error}


def _part(error: dict[str, Any], name: str) -> dict[str, Any]:
    return part if isinstance(part := error.get(name), dict) else {}


def _retry_after(headers: Mapping[str, str], text: str) -> float | None:
    if (milliseconds := retry_after_seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    in_body = _RETRY_DELAY.search(text)  # Google's RetryInfo
    return retry_after_seconds(headers.get("retry-after") or (in_body[1] if in_body else ""))
