"""The models' APIs: one HTTP request each, with no retries, and what their replies mean.

Requests go through each SDK's `post`, which skips its parameter transform and response models, and over aiohttp,
whose pool stays cheap with hundreds of connections.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from hashlib import blake2s
from importlib import import_module
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from tracegrade.judges import failures
from tracegrade.judges.client import background
from tracegrade.judges.client.prefixes import caching_of
from tracegrade.judges.client.refusals import Rejected, refusal
from tracegrade.judges.client.sign_in import sign_in
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.prompts import decisions
from tracegrade.judges.prompts.layout import SYSTEM, Prompt
from tracegrade.judges.prompts.results import ResultType
from tracegrade.judges.providers import OPENAI_URL, Endpoint, ModelApi, model_version
from tracegrade.remote import without_secrets
from tracegrade.scoring.usage import ModelCall

CONNECT_SECONDS = 10
CLAUDE_TOKENS = 16_000  # for a reply and the thinking before it


class Completion(NamedTuple):
    """A model's reply, and what it cost."""

    text: str
    stop: str | None  # None if the model finished
    usage: ModelCall


class ChatApi:
    """OpenAI's chat completions, and every server that copies them."""

    sdk_name, client_class, path = "openai", "AsyncOpenAI", "/chat/completions"
    format_field = "response_format"

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sdk: Any = import_module(self.sdk_name)
        self._client = getattr(self._sdk, self.client_class)(
            api_key=endpoint.key,
            base_url=endpoint.url.replace("{", "").replace("}", ""),  # a sign-in fills in the blanks of each request
            max_retries=0,
            # A redirect would take the trace to an address that nobody named.
            http_client=self._sdk.DefaultAioHttpClient(follow_redirects=False),
        )
        background.close_at_exit(self._client.close)
        self._headers = self._own_headers()
        # At debug level the SDKs log whole requests, with the trace's content and any key in extra_headers.
        background.mute(f"{self.sdk_name}._base_client")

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
        if model_version("gemini", model) >= (3, 0):
            del body["temperature"]  # Google warns that these loop below their default
        if mark_cache and (mark := caching_of(self._endpoint.provider, model).mark):
            body["messages"][1]["content"] = _parts(self._endpoint.provider, model, prompt, mark_cache)
            if mark == "prompt_cache_breakpoint":
                # Left alone, OpenAI charges extra to keep the whole prompt, which no other judge sends.
                body["prompt_cache_options"] = {"mode": "explicit"}
        takes_key = self._endpoint.url == OPENAI_URL or (
            self._endpoint.provider == "azure" and "prompt_cache_options" in body
        )
        if mark_cache and takes_key and prompt.blocks:
            body["prompt_cache_key"] = blake2s(prompt.blocks[0].encode(), digest_size=12).hexdigest()
        return body

    def _request(self, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The path, and the body as it is sent."""
        return self.path, body

    def _completion(self, uri: str, reply: dict[str, Any]) -> Completion:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        finish = str(choice.get("finish_reason")).partition(":")[0]  # Gemini adds the filter's name
        stop = finish if finish in ("length", "model_length", "content_filter", "error") else None
        message = choice.get("message") or {} if stop else choice["message"]
        sent, details = _count(usage, "prompt_tokens"), usage.get("prompt_tokens_details")
        # Gateways in front of Claude, such as Databricks, pass on Anthropic's names.
        read = _count(details, "cached_tokens") or _count(usage, "cache_read_input_tokens")
        written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
        if read + written > sent:  # then the prompt was counted without them
            sent += read + written
        spent = ModelCall(uri, sent, _output_tokens(usage, sent), cached_tokens=read, cache_write_tokens=written)
        refused = message.get("refusal")
        return Completion(_text(message.get("content") or refused or ""), "refusal" if refused else stop, spent)

    async def send(self, uri: str, body: dict[str, Any], headers: Mapping[str, str], seconds: float) -> Completion:
        """Raises `Rejected`. SDK exceptions hold the request and its key, so none is ever chained to it."""
        path, body = self._request(body)
        if not self._endpoint.signs_in:
            return await self._post(uri, path, headers, seconds, body=body)
        credentials, content, signed_at = sign_in(self._endpoint), msgspec.json.encode(body), time.monotonic()
        try:
            url, proof = await asyncio.wrap_future(credentials.signed(self._endpoint.url + path, content))
        except JudgeError as error:
            problem = Rejected(str(error), error.code)
            problem.retry = error.code == failures.UNAVAILABLE
            raise problem from None
        try:
            return await self._post(uri, url, {**headers, **proof}, seconds, content=content)
        except Rejected as refused:
            refused.retry |= refused.code == failures.AUTH and credentials.renew(signed_at)
            raise

    async def _post(self, uri: str, path: str, headers: Mapping[str, str], seconds: float, **sent: Any) -> Completion:
        timeout = self._sdk.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        theirs = {name.lower() for name in headers}
        ours = {name: value for name, value in self._headers.items() if name.lower() not in theirs}
        options = {"headers": {**ours, **headers}, "timeout": timeout}
        secrets = [self._endpoint.key, *headers.values(), *(value.rpartition(" ")[2] for value in headers.values())]
        try:
            raw = await self._client.post(path, cast_to=bytes, options=options, **sent)
        except self._sdk.APIStatusError as error:
            said = without_secrets(error.response.text, secrets)
            problem = refusal(uri, error.status_code, said, error.response.headers)
        except Exception as error:  # the SDK lets some of aiohttp's own errors through
            problem = self._unreachable(uri, error, secrets)
        else:
            # A short secret, such as a placeholder key, may be an ordinary word of a rationale.
            text = without_secrets(raw.decode(errors="replace"), secrets, shortest=12)
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                return self._completion(uri, msgspec.json.decode(text))
            problem = refusal(uri, 200, without_secrets(text, secrets), {})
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


class _ClaudeApi(ChatApi):
    """The body and the reply of Anthropic's messages, wherever they are served."""

    format_field = "output_config"

    def body(self, model: str, prompt: Prompt, result: ResultType, *, mark_cache: bool) -> dict[str, Any]:
        most_of_old = 8192 if result.per_block else 4096
        body: dict[str, Any] = {
            "model": model,
            "system": SYSTEM,
            "messages": [{"role": "user", "content": _parts(self._endpoint.provider, model, prompt, mark_cache)}],
            "max_tokens": most_of_old if "claude-3" in model else CLAUDE_TOKENS,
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


class MessagesApi(_ClaudeApi):
    """Claude at Anthropic."""

    sdk_name, client_class, path = "anthropic", "AsyncAnthropic", "/v1/messages"

    def _own_headers(self) -> dict[str, Any]:
        # The version that `body` and `_completion` are written for, whichever one the installed SDK prefers.
        return {"anthropic-version": "2023-06-01", "X-Api-Key": self._endpoint.key, "Authorization": self._sdk.Omit()}


class VertexMessagesApi(_ClaudeApi):
    """Claude on Vertex AI."""

    def _request(self, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        sent = {"anthropic_version": "vertex-2023-10-16", **body}
        model = quote(sent.pop("model").removeprefix("anthropic/"), safe="@")
        return f"/publishers/anthropic/models/{model}:rawPredict", sent


class VertexChatApi(ChatApi):
    """Gemini and open models on Vertex AI."""

    def _request(self, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        model = body["model"] if "/" in body["model"] else f"google/{body['model']}"
        return f"/endpoints/openapi{self.path}", body | {"model": model}


class ConverseApi(_ClaudeApi):
    """Bedrock's Converse. Parameters keep Anthropic's names until they are sent, so one way of dropping them serves."""

    _INFERENCE = {
        "max_tokens": "maxTokens",
        "max_completion_tokens": "maxTokens",
        "temperature": "temperature",
        "top_p": "topP",
        "stop_sequences": "stopSequences",
    }
    _OWN = ("guardrailConfig", "performanceConfig", "requestMetadata", "serviceTier")

    def body(self, model: str, prompt: Prompt, result: ResultType, *, mark_cache: bool) -> dict[str, Any]:
        body = super().body(model, prompt, result, mark_cache=mark_cache)
        if "claude" not in model:
            del body["max_tokens"]  # each has its own most, which is also its default
        return body

    def _request(self, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        rest, content = dict(body), []
        # The colon stays as it is: the HTTP client would undo its escape, after the path was signed.
        path = f"/model/{quote(rest.pop('model'), safe=':')}/converse"
        for part in rest.pop("messages")[0]["content"]:
            content.append({"text": part["text"]})
            if "cache_control" in part:
                content.append({"cachePoint": {"type": "default"}})
        output = dict(rest.pop("output_config", {}))
        if "format" in output:
            schema = {"name": "verdict", "schema": msgspec.json.encode(output.pop("format").get("schema")).decode()}
            output["textFormat"] = {"type": "json_schema", "structure": {"jsonSchema": schema}}
        inference = {theirs: rest.pop(ours) for ours, theirs in self._INFERENCE.items() if ours in rest}
        sent = {
            "system": [{"text": rest.pop("system")}],
            "messages": [{"role": "user", "content": content}],
            "inferenceConfig": inference | rest.pop("inferenceConfig", {}),
            "outputConfig": output | rest.pop("outputConfig", {}),
            **{name: rest.pop(name) for name in self._OWN if name in rest},
            "additionalModelRequestFields": rest.pop("additionalModelRequestFields", {}) | rest,
        }
        return path, {name: value for name, value in sent.items() if value}

    def _completion(self, uri: str, reply: dict[str, Any]) -> Completion:
        usage, stop = reply.get("usage") or {}, reply["stopReason"]
        read, written = (_count(usage, f"cache{kind}InputTokens") for kind in ("Read", "Write"))
        sent = _count(usage, "inputTokens") + read + written
        spent = ModelCall(uri, sent, _count(usage, "outputTokens"), cached_tokens=read, cache_write_tokens=written)
        text = "".join(part.get("text", "") for part in reply["output"].get("message", {}).get("content", ()))
        stop = "content_filter" if stop in ("content_filtered", "guardrail_intervened") else stop
        return Completion(text, None if stop in ("end_turn", "stop_sequence") else stop, spent)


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


_BY_WIRE = {
    "chat": ChatApi,
    "converse": ConverseApi,
    "messages": MessagesApi,
    "vertex_chat": VertexChatApi,
    "vertex_messages": VertexMessagesApi,
}


def api_for(endpoint: Endpoint, model_api: ModelApi) -> ChatApi:
    return background.shared(DecisionsApi if model_api == "decisions" else _BY_WIRE[endpoint.wire], endpoint)


def _parts(provider: str, model: str, prompt: Prompt, mark_cache: bool) -> list[dict[str, Any]]:
    """The prompt as blocks of text, with a mark on those that end a prefix for the provider to keep."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": text} for text in (*prompt.blocks, prompt.task)]
    if mark_cache and (caching := caching_of(provider, model)).mark:
        mark = {"type": "ephemeral"} if caching.mark == "cache_control" else {"mode": "explicit"}
        for index in caching.ends(prompt):
            parts[index][caching.mark] = mark
    return parts


def _count(usage: Mapping[str, Any] | None, name: str) -> int:
    return max(int((usage or {}).get(name) or 0), 0)


def _output_tokens(usage: Mapping[str, Any], sent: int) -> int:
    """OpenAI's completion tokens include thinking. Gemini and xAI bill it on top, and show it in the total."""
    answered = _count(usage, "completion_tokens")
    thought = _count(usage.get("completion_tokens_details"), "reasoning_tokens")
    return max(answered + thought if thought > answered else answered, _count(usage, "total_tokens") - sent)


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")
