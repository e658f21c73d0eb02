"""Long prefixes in a provider's cache: which ones it keeps, and which call puts them there."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from tracegrade.judges.prompts.layout import SYSTEM, Prompt
from tracegrade.judges.providers import model_version
from tracegrade.scoring.usage import ModelCall

CHARS_A_TOKEN = 4
WARM_SECONDS = 240  # providers keep a prefix for five minutes or more
LONGEST_WAIT = 15
MOST_REMEMBERED = 20_000
MISSES = 5  # in a row, of prefixes that should have been cached, after which no call waits
DOUBT_SECONDS = 600
_MARK_GPT = ("azure", "openai", "openrouter")
_SILENT = ("llamacpp", "ollama", "vllm")  # they cache, and may not report it


class Caching(NamedTuple):
    """How one model caches prefixes."""

    tokens: int | None = 1024  # the shortest prefix that it keeps. None if it keeps none
    mark: Literal["cache_control", "prompt_cache_breakpoint"] | None = None  # if it keeps only what is marked

    def ends(self, prompt: Prompt) -> list[int]:
        """The indexes of the blocks that end a prefix which it will keep."""
        size, ends = len(SYSTEM), []
        for index, block in enumerate(prompt.blocks):
            if self.tokens and (size := size + len(block)) >= self.tokens * CHARS_A_TOKEN:
                ends.append(index)
        # Marks are few, so they go where other judges' prompts may end: after the response, the request or the last.
        return [end for end in ends if not self.mark or end < 2 or end == ends[-1]]


@cache
def caching_of(provider: str, model: str) -> Caching:
    if provider == "anthropic" or "claude" in model:
        if provider not in ("anthropic", "bedrock", "databricks", "openrouter", "vertex_ai"):
            return Caching()
        is_large = re.search(r"haiku-4[-.]5|opus-4[-.][56]", model)
        return Caching(4096 if is_large else 2048 if re.search(r"3([-.]5)?-haiku", model) else 1024, "cache_control")
    if provider == "bedrock" and "openai." not in model:
        return Caching(1024, "cache_control") if "amazon.nova" in model else Caching(None)
    if provider in _MARK_GPT and (5, 6) <= model_version("gpt", model) < (35, 0):  # Azure's 35 is 3.5
        return Caching(1024, "prompt_cache_breakpoint")
    if "gemini" in model:
        return Caching(2048 if model_version("gemini", model) == (2, 5) else 4096)
    return Caching()


class PrefixCache:
    """Lets one call put a long prefix into one model's cache before the others that share it are sent."""

    def __init__(self, provider: str) -> None:
        self._reports_hits = provider not in _SILENT
        self._warming: dict[int, asyncio.Event] = {}
        self._warm_until: dict[int, float] = {}
        self._misses = 0
        self._useless_until = 0.0

    @contextlib.asynccontextmanager
    async def turn(self, prefixes: Sequence[int], patience: float, paid: Sequence[ModelCall]) -> AsyncIterator[None]:
        """Wraps one call, which adds its requests to `paid`."""
        now = time.monotonic()
        cold = [prefix for prefix in prefixes if self._warm_until.get(prefix, 0) < now]
        ahead = next((self._warming[prefix] for prefix in reversed(cold) if prefix in self._warming), None)
        # A call that waits for another warms no prefix itself, so waits never form a chain.
        mine = [] if ahead else cold
        done = asyncio.Event()
        self._warming.update(dict.fromkeys(mine, done))
        try:
            if ahead and now >= self._useless_until:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ahead.wait(), min(patience, LONGEST_WAIT))
            should_hit = any(self._warm_until.get(prefix, 0) > now for prefix in prefixes)
            yield
            if any(call.cached_tokens for call in paid):
                self._misses, self._useless_until = 0, 0.0
            elif should_hit and self._reports_hits:
                self._misses += 1
                if self._misses >= MISSES:
                    self._misses, self._useless_until = 0, time.monotonic() + DOUBT_SECONDS
            if len(self._warm_until) > MOST_REMEMBERED:
                self._warm_until.clear()
            self._warm_until.update(dict.fromkeys(prefixes, time.monotonic() + WARM_SECONDS))
        finally:
            for prefix in mine:
                del self._warming[prefix]
            done.set()


def prefix_hashes(prompt: Prompt, schema: bytes, ends: Sequence[int]) -> list[int]:
    chain = [hash(schema)]
    for block in prompt.blocks if ends else ():
        chain.append(hash((chain[-1], block)))
    return [chain[end + 1] for end in ends]
