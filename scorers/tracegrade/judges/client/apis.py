"""The models' APIs: one HTTP request each, with no retries, and what their replies and refusals mean.

Requests go through each SDK's `post`, which skips its parameter transform and response models, and over aiohttp,
whose pool stays cheap with hundreds of connections.
"""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from hashlib import blake2s
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from tracegrade.judges import failures
from tracegrade.judges.client import background
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.prompts import decisions
from tracegrade.judges.prompts.layout import SYSTEM, Prompt
from tracegrade.judges.prompts.results import ResultType
from tracegrade.judges.providers import OPENAI_URL, Endpoint, ModelApi
from tracegrade.remote import retry_after_seconds, without_secrets
from tracegrade.scoring.usage import ModelCall

CACHEABLE_CHARS = 4096  # about 1,024 tokens, below which providers cache nothing
CONNECT_SECONDS = 10
_TOO_LONG = re.compile(
    r"context.(length|window|size)|prompt is too long|input is too long|too many tokens|maximum number of tokens"
    r"|maximum (model|prompt) length|reduce the length|string_above_max_length",
    re.IGNORECASE,
)
_OUT_OF_QUOTA = re.compile(r"insufficient_quota|credit.balance|billing_error", re.IGNORECASE)


class Completion(NamedTuple):
    """A model's reply, and what it cost."""

    text: str
    stop: str | None  # None if the model finished
    usage: ModelCall


class Rejected(JudgeError):
    """One request failed."""

    status = 0  # 0 if there was no response
    said = ""  # the provider's own words
    parameter = ""  # the parameter that the provider blames
    retry = False
    retry_after: float | None = None


class ChatApi:
    """OpenAI's chat completions, and every server that copies them."""

    sdk_name, client_class, path = "openai", "AsyncOpenAI", "/chat/completions"
    format_field = "response_format"

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sdk: Any = import_module(self.sdk_name)
        self._client = getattr(self._sdk, self.client_class)(
            api_key=endpoint.key,
            base_url=endpoint.url,
            max_retries=0,
            # A redirect would take the trace to an address that nobody named.
            http_client=self._sdk.DefaultAioHttpClient(follow_redirects=False),
        )
        background.close_at_exit(self._client.close)
        self._headers = self._own_headers()
        # At debug level the SDKs log whole requests, with the trace's content and any key in extra_headers.
        logging.getLogger(f"{self.sdk_name}._base_client").addFilter(_is_not_ours)

    def _own_headers(self) -> dict[str, Any]:
        if self._endpoint.provider == "openai":
            return {}
        # The SDK adds these from OPENAI_* variables, and they are for OpenAI alone.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        names = filter(None, ["OpenAI-Organization", "OpenAI-Project", *custom])
        withheld = {name: self._sdk.Omit() for name in names if name.lower() != "authorization"}
        return withheld | {"Authorization": f"Bearer {self._endpoint.key}"}

    def body(self, model: str, prompt: Prompt, result: ResultType, *, mark_cache: bool) -> dict[str, Any]:
        schema = {"name": "verdict", "strict": result.strict, "schema": result.schema}
        body: dict[str, Any] = {
            "model": model,
            "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt.text}],
            "temperature": 0,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        if mark_cache and self._endpoint.url == OPENAI_URL and prompt.blocks:
            body["prompt_cache_key"] = blake2s(prompt.blocks[0].encode(), digest_size=12).hexdigest()
        return body

    def _completion(self, uri: str, reply: dict[str, Any]) -> Completion:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        message, finish = choice["message"], choice.get("finish_reason")
        stop = finish if finish in ("length", "model_length", "content_filter", "error") else None
        sent, details = _count(usage, "prompt_tokens"), usage.get("prompt_tokens_details")
        read = _count(details, "cached_tokens")
        # Gateways in front of Claude pass on Anthropic's name for it.
        written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
        if read + written > sent:  # then the prompt was counted without them
            sent += read + written
        spent = ModelCall(uri, sent, _output_tokens(usage, sent), cached_tokens=read, cache_write_tokens=written)
        refusal = message.get("refusal")
        return Completion(_text(message.get("content") or refusal or ""), "refusal" if refusal else stop, spent)

    async def send(self, uri: str, body: dict[str, Any], headers: Mapping[str, str], seconds: float) -> Completion:
        """Raises `Rejected`. SDK exceptions hold the request and its key, so none is ever chained to it."""
        timeout = self._sdk.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        theirs = {name.lower() for name in headers}
        ours = {name: value for name, value in self._headers.items() if name.lower() not in theirs}
        options = {"headers": {**ours, **headers}, "timeout": timeout}
        secrets = [self._endpoint.key, *headers.values(), *(value.rpartition(" ")[2] for value in headers.values())]
        try:
            raw = await self._client.post(self.path, cast_to=bytes, body=body, options=options)
        except self._sdk.APIStatusError as error:
            said = without_secrets(error.response.text, secrets)
            problem = _refusal(uri, error.status_code, said, error.response.headers)
        except Exception as error:  # the SDK lets some of aiohttp's own errors through
            problem = self._unreachable(uri, error, secrets)
        else:
            # A short secret, such as a placeholder key, may be an ordinary word of a rationale.
            text = without_secrets(raw.decode(errors="replace"), secrets, shortest=12)
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                return self._completion(uri, msgspec.json.decode(text))
            problem = _refusal(uri, 200, without_secrets(text, secrets), {})
        raise problem

    def _unreachable(self, uri: str, error: BaseException, secrets: list[str]) -> Rejected:
        while error.__cause__ is not None:
            error = error.__cause__
            if isinstance(error, TimeoutError):
                break
        if isinstance(error, TimeoutError):
            problem = Rejected(f"{uri} did not answer in time at {self._endpoint.url}.", failures.TIMEOUT)
        else:
            cause = without_secrets(f"{type(error).__name__}: {error}", secrets)[:200]
            problem = Rejected(f"{uri} cannot be reached at {self._endpoint.url} ({cause}).", failures.UNAVAILABLE)
        problem.retry = True
        return problem


class MessagesApi(ChatApi):
    """Anthropic's messages."""

    sdk_name, client_class, path = "anthropic", "AsyncAnthropic", "/v1/messages"
    format_field = "output_config"

    def _own_headers(self) -> dict[str, Any]:
        # The version that `body` and `_completion` are written for, whichever one the installed SDK prefers.
        return {"anthropic-version": "2023-06-01", "X-Api-Key": self._endpoint.key, "Authorization": self._sdk.Omit()}

    def body(self, model: str, prompt: Prompt, result: ResultType, *, mark_cache: bool) -> dict[str, Any]:
        content: list[dict[str, Any]] = [{"type": "text", "text": text} for text in (*prompt.blocks, prompt.task)]
        if mark_cache:
            # Mark where other judges' prompts may end: after the response, the request or the last block.
            ends = cacheable_ends(prompt)
            for index in {*(end for end in ends if end < 2), *ends[-1:]}:
                content[index]["cache_control"] = {"type": "ephemeral"}
        body: dict[str, Any] = {
            "model": model,
            "system": SYSTEM,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": 8192 if result.per_block else 4096,
            "temperature": 0,
        }
        if result.strict:
            body["output_config"] = {"format": {"type": "json_schema", "schema": result.schema}}
        return body

    def _completion(self, uri: str, reply: dict[str, Any]) -> Completion:
        usage, stop = reply.get("usage") or {}, reply.get("stop_reason")
        read, written = (_count(usage, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        sent = _count(usage, "input_tokens") + read + written
        spent = ModelCall(uri, sent, _count(usage, "output_tokens"), cached_tokens=read, cache_write_tokens=written)
        return Completion(_text(reply["content"]), None if stop in ("end_turn", "stop_sequence") else stop, spent)


class DecisionsApi(ChatApi):
    """OpenAI's decisions. The text of its completion is the list of answers, as JSON."""

    path, format_field = "/decisions", ""
    parameters = ("prompt_cache_key", "prompt_cache_options", "safety_identifier")

    def body(self, model: str, prompt: Prompt, result: ResultType, *, mark_cache: bool) -> dict[str, Any]:
        record = "".join(prompt.blocks)
        return {
            "model": model,
            "input": [{"role": "system", "content": decisions.SYSTEM}, {"role": "user", "content": record}],
            "questions": result.schema["questions"],
            # The content is sent once, so a cache write would cost extra and never be read.
            "prompt_cache_options": {"mode": "explicit"},
        }

    def _completion(self, uri: str, reply: dict[str, Any]) -> Completion:
        answers, usage = msgspec.convert(reply["answers"], list), reply.get("usage") or {}
        spent = ModelCall(uri, _count(usage, "input_tokens"), _count(usage, "output_tokens"))
        spent.cached_tokens = _count(usage.get("input_tokens_details"), "cached_tokens")
        spent.cache_write_tokens = _count(usage.get("input_tokens_details"), "cache_write_tokens")
        return Completion(msgspec.json.encode(answers).decode(), None, spent)


def api_for(endpoint: Endpoint, model_api: ModelApi) -> ChatApi:
    if model_api == "decisions":
        return background.shared(DecisionsApi, endpoint)
    return background.shared(MessagesApi if endpoint.provider == "anthropic" else ChatApi, endpoint)


def cacheable_ends(prompt: Prompt) -> list[int]:
    """The indexes of the blocks that end a prefix long enough for a provider to cache."""
    size, ends = len(SYSTEM), []
    for index, block in enumerate(prompt.blocks):
        if (size := size + len(block)) >= CACHEABLE_CHARS:
            ends.append(index)
    return ends


def _count(usage: Mapping[str, Any] | None, name: str) -> int:
    return max(int((usage or {}).get(name) or 0), 0)


def _output_tokens(usage: Mapping[str, Any], sent: int) -> int:
    """OpenAI's completion tokens include thinking. Gemini and xAI bill it on top, and show it in the total."""
    answered = _count(usage, "completion_tokens")
    thought = _count(usage.get("completion_tokens_details"), "reasoning_tokens")
    return max(answered + thought if thought > answered else answered, _count(usage, "total_tokens") - sent)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return record.threadName != background.THREAD


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


def _refusal(uri: str, status: int, text: str, headers: Mapping[str, str]) -> Rejected:
    error = _error_object(text)
    if status == 200 and isinstance(error.get("code"), int):  # some gateways send the real status in the body
        status = error["code"]
    said = str(error.get("message") or error.get("detail") or text)[:2000]
    if isinstance(details := error.get("metadata"), dict) and details.get("raw"):
        said = f"{said}: {str(details['raw'])[:2000]}"  # OpenRouter puts the words of the model's host here
    kind = f"{error.get('type')} {error.get('code')}"
    code, advice = _meaning(status, kind, said)
    what = "with something other than a completion" if status == 200 else f"HTTP {status}"
    # What stands in for a completion may quote the trace, so only an error's own message is shown.
    shown = " ".join(said.split())[:300].rstrip(".") if status != 200 or "message" in error else ""
    problem = Rejected(f"{uri} answered {what}{shown and ': '}{shown}.{advice}", code)
    problem.status, problem.said, problem.parameter = status, said, str(error.get("param") or "")
    problem.retry = code in (failures.RATE_LIMITED, failures.UNAVAILABLE) and headers.get("x-should-retry") != "false"
    problem.retry_after = _retry_after(headers)
    return problem


def _meaning(status: int, kind: str, said: str) -> tuple[str, str]:
    if status == 402 or _OUT_OF_QUOTA.search(kind) or (status == 400 and "credit balance is too low" in said):
        return failures.QUOTA, " Check the account's credit and limits."
    if status in (401, 403):
        return failures.AUTH, " Check the provider's key."
    is_over_a_window = status == 429 and "request too large" in said.lower()  # larger than a minute's tokens
    if status == 429 and not is_over_a_window:
        return failures.RATE_LIMITED, " Lower the sample rate, or set TRACEGRADE_JUDGE_RATE_LIMITS."
    if status == 413 or is_over_a_window or (status in (400, 422, 500) and _TOO_LONG.search(f"{kind} {said}")):
        return failures.TOO_LONG, " Use a model with a larger window."
    if status in (408, 409) or status >= 500:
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


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := retry_after_seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    return retry_after_seconds(headers.get("retry-after", ""))
