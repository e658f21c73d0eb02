"""A scripted model provider on loopback, which speaks OpenAI's chat and decisions APIs and Anthropic's messages API.

It proves plumbing, never a judge's accuracy. Left alone, it gives a passing verdict in whatever schema was asked:

    with Provider() as provider:
        provider.use(monkeypatch)                 # or pass provider.env() to a child process
        provider.script(failure(500), verdict("no"))          # the next two replies
        provider.answer = lambda call: verdict("no") if "refund" in call.prompt else None   # all later ones
        provider.delay = 2
        provider.decide = lambda question, call: "no"         # for /decisions: a value, or a whole answer
"""

import asyncio
import collections
import json
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web

KEY = "sk-scripted-0123456789abcdef"
MODEL = "openai:/scripted"


@dataclass
class Reply:
    """With neither `text` nor `body`, a verdict of `result` (by default a pass) in the schema that was asked for."""

    text: str | None = None
    result: object = ...
    rationale: str = "Scripted."
    status: int = 200
    body: object = None  # the whole HTTP body: JSON, or bytes
    headers: dict = field(default_factory=dict)
    finish: str | None = None
    refusal: str | None = None
    delay: float | None = None
    disconnect: bool = False


def verdict(result, rationale="Scripted."):
    """For a judge of documents, `result` may be a list with one verdict a document."""
    return Reply(result=result, rationale=rationale)


def failure(status, message="scripted failure", *, retry_after=None, **error):
    """`error` adds fields such as `code`, `type` and `param`."""
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Reply(status=status, body={"error": {"message": message, **error}}, headers=headers)


@dataclass
class Call:
    path: str
    headers: dict  # with names in lower case
    body: dict
    started: float
    finished: float | None = None

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def system(self):
        messages = [message for message in self.messages if message["role"] == "system"]
        return _text(self.body.get("system") or (messages[0]["content"] if messages else ""))

    @property
    def prompt(self):
        """The text of every message but the system's."""
        return "".join(_text(message["content"]) for message in self.messages if message["role"] != "system")

    @property
    def schema(self):
        asked = self.body.get("response_format", {}).get("json_schema") or self.body.get("output_config", {}).get(
            "format", {}
        )
        return asked.get("schema")


class Provider:
    def __init__(self, *, delay=0.0, answer=None):
        self.delay = delay
        self.answer = answer  # Call -> Reply, the model's text, or None for the default
        self.decide = lambda question, call: None
        self.calls = []
        self.in_flight = self.peak = 0
        self._script = collections.deque()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.root = f"http://127.0.0.1:{self._run(self._listen())}"
        self.url = f"{self.root}/v1"

    def script(self, *replies):
        self._script.extend(replies)

    def hold(self):
        """Answer nothing until `release()`."""
        self._run(self._set_open(False))

    def release(self):
        self._run(self._set_open(True))

    def env(self, model=MODEL):
        return {
            "TRACEGRADE_JUDGE_MODEL": model,
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.root,
            "ANTHROPIC_API_KEY": KEY,
        }

    def use(self, monkeypatch, model=MODEL):
        for name, value in self.env(model).items():
            monkeypatch.setenv(name, value)
        return self

    def stop(self):
        if self._thread.is_alive():
            self._run(self._close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _set_open(self, is_open):
        self._open.set() if is_open else self._open.clear()

    async def _listen(self):
        from tests.support.servers import free_port  # never one used before: judges remember an address's health

        self._open = asyncio.Event()
        self._open.set()
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        port = free_port()
        await web.TCPSite(self._runner, "127.0.0.1", port, backlog=2048).start()
        return port

    async def _close(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        call = Call(request.path, headers, await request.json(), time.monotonic())
        self.calls.append(call)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            reply = self._script.popleft() if self._script else self.answer and self.answer(call)
            reply = Reply(reply) if isinstance(reply, str) else reply or Reply()
            await asyncio.sleep(self.delay if reply.delay is None else reply.delay)
            await self._open.wait()
        finally:
            self.in_flight -= 1
            call.finished = time.monotonic()
        if reply.disconnect:
            request.transport.abort()
        if (body := reply.body) is None:
            body = _decision(call, self.decide) if call.path.endswith("/decisions") else _completion(call, reply)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return web.Response(body=body, status=reply.status, headers=reply.headers, content_type="application/json")


def _completion(call, reply):
    text = json.dumps(_verdict(call.schema, reply)) if reply.text is None else reply.text
    sent, written = (len(call.system) + len(call.prompt)) // 4, len(text) // 4
    common = {"id": "scripted", "model": call.body["model"]}
    if call.path.endswith("/messages"):
        return common | {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text}],
            "stop_reason": reply.finish or "end_turn",
            "usage": {"input_tokens": sent, "output_tokens": written},
        }
    message = {"role": "assistant", "content": text, "refusal": reply.refusal}
    return common | {
        "object": "chat.completion",
        "created": 0,
        "choices": [{"index": 0, "message": message, "finish_reason": reply.finish or "stop"}],
        "usage": {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": sent + written},
    }


def _decision(call, decide):
    sent = (len(call.system) + len(call.prompt)) // 4
    usage = {"input_tokens": sent, "output_tokens": 0, "total_tokens": sent}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    answers = [_answer(question, decide(question, call)) for question in call.body["questions"]]
    return {"model": call.body["model"], "answers": answers, "usage": usage}


def _answer(question, value):
    """`value` with a probability of 0.8. By default it is yes, the first choice or the highest level."""
    kind = question["type"]
    if isinstance(value, dict):
        return value
    if kind == "predicate":
        return {"type": kind, "name": None, "probability": 0.2 if value in ("no", False) else 0.8}
    if kind == "choice":
        options = [{"value": choice["value"]} for choice in question["choices"]]
        picked = options[0] if value is None else next(one for one in options if one["value"] == value)
    else:
        options = [{"value": index, "label": level["label"]} for index, level in enumerate(question["levels"])]
        picked = options[-1] if value is None else next(one for one in options if one["label"] == str(value))
    chances = [one | {"probability": 0.8 if one is picked else 0.2 / (len(options) - 1)} for one in options]
    answer = {"type": kind, "name": None, "confidence": 0.5, "probabilities": chances}
    if kind == "choice":
        return answer | {"choice": picked["value"]}
    return answer | {"score": sum(one["value"] * one["probability"] for one in chances)}


def _verdict(schema, reply):
    filled = _passing(schema) if schema else {"rationale": "", "result": "yes"}
    if not isinstance(filled, dict):
        return filled
    if "rationale" in filled:
        filled["rationale"] = reply.rationale
    if reply.result is ...:
        return filled
    if "rationale" in filled:
        return filled | {"result": reply.result}
    results = reply.result if isinstance(reply.result, list) else [reply.result] * len(filled["result"])
    return {"result": {str(n): {"rationale": reply.rationale, "result": one} for n, one in enumerate(results, 1)}}


def _passing(schema):
    if "enum" in schema:
        return "yes" if "yes" in schema["enum"] else schema["enum"][0]
    if "anyOf" in schema:
        return _passing(schema["anyOf"][0])
    if schema.get("type") == "object":
        return {name: _passing(member) for name, member in schema.get("properties", {}).items()}
    if schema.get("type") == "array":
        return [_passing(schema["items"])]
    return {"boolean": True, "integer": 1, "number": 1.0, "null": None}.get(schema.get("type"), "yes")


def _text(content):
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)
