import os

import pytest

from tests.support.provider import Provider
from tracegrade.judges.providers import PROVIDERS


@pytest.fixture(autouse=True)
def _no_provider_of_the_developer(monkeypatch):
    prefixes = ("AWS_", "GOOGLE_", "LLAMA_", "TOGETHER_", *(f"{name.upper()}_" for name in PROVIDERS))
    for name in os.environ:
        if name.startswith(prefixes):
            monkeypatch.delenv(name)


@pytest.fixture
def provider(monkeypatch, _no_provider_of_the_developer):
    with Provider() as server:
        yield server.use(monkeypatch)
