"""Calls the model that writes the emails: EMAIL_AGENT_MODEL, or else the judges' model."""

import os
from functools import cache

from openai import OpenAI

from tracegrade import SpanType, trace
from tracegrade.judges.providers import find_endpoint, required_model


@cache
def connect() -> tuple[OpenAI, str]:
    """It needs a provider that speaks OpenAI's chat API and has a key, in the same variable as a judge's."""
    name = required_model(os.environ.get("EMAIL_AGENT_MODEL"), "email agent")
    endpoint = find_endpoint(name, None, None)
    url = f"{endpoint.url}/v1" if name.provider == "anthropic" else endpoint.url
    return OpenAI(base_url=url, api_key=endpoint.key), name.model


@trace(span_type=SpanType.CHAT_MODEL)
def chat(messages: list) -> str:
    client, model = connect()
    return client.chat.completions.create(model=model, messages=messages).choices[0].message.content or ""
