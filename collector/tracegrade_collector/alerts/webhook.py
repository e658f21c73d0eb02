"""Posts to `TRACEGRADE_ALERT_WEBHOOK`. Whoever knows that address can post too, so no part of it is ever shown."""

import aiohttp
from pydantic import SecretStr

from tracegrade_collector.alerts.messages import Message

_SECONDS = 30


async def post(address: SecretStr, message: Message) -> str | None:
    """Gives the cause, if it did not arrive."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS), trust_env=True) as session,
            session.post(address.get_secret_value().strip(), json=message, allow_redirects=False) as reply,
        ):
            return None if 200 <= reply.status < 300 else f"it answered {reply.status}"
    except TimeoutError:
        return f"it did not answer in {_SECONDS} s"
    except (aiohttp.ClientError, OSError, ValueError) as error:  # whose messages have the address
        return type(error).__name__
