"""Lets one call put a long prefix into the provider's cache before the others that share it are sent."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tracegrade.judges.client.apis import cacheable_ends
from tracegrade.judges.prompts.layout import Prompt

WARM_SECONDS = 240  # providers keep a prefix for five minutes or more
LONGEST_WAIT = 15
MOST_REMEMBERED = 20_000


class PrefixCache:
    """Which prefixes one model's provider has cached, and which are on their way there."""

    def __init__(self) -> None:
        self._warming: dict[int, asyncio.Event] = {}
        self._warm_until: dict[int, float] = {}

    @contextlib.asynccontextmanager
    async def turn(self, prompt: Prompt, schema: bytes) -> AsyncIterator[None]:
        prefixes = _prefixes(prompt, schema)
        now = time.monotonic()
        cold = [prefix for prefix in prefixes if self._warm_until.get(prefix, 0) < now]
        ahead = next((self._warming[prefix] for prefix in reversed(cold) if prefix in self._warming), None)
        # A call that waits for another warms no prefix itself, so waits never form a chain.
        mine = [] if ahead else cold
        done = asyncio.Event()
        self._warming.update(dict.fromkeys(mine, done))
        try:
            if ahead:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ahead.wait(), LONGEST_WAIT)
            yield
            if len(self._warm_until) > MOST_REMEMBERED:
                self._warm_until.clear()
            self._warm_until.update(dict.fromkeys(prefixes, time.monotonic() + WARM_SECONDS))
        finally:
            for prefix in mine:
                del self._warming[prefix]
            done.set()


def _prefixes(prompt: Prompt, schema: bytes) -> list[int]:
    if not (ends := cacheable_ends(prompt)):
        return []
    chain = [hash(schema)]
    for block in prompt.blocks:
        chain.append(hash((chain[-1], block)))
    return [chain[end + 1] for end in ends]
