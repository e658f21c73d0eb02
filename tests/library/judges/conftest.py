import os

import pytest

from tests.support.provider import Provider
from tracegrade.judges.providers import PROVIDERS


@pytest.fixture(autouse=True)
def _no_provider_of_the_developer(monkeypatch, tmp_path):
    prefixes = ("VERTEX_", "AWS_", "GOOGLE_", "LLAMA_", "TOGETHER_", *(f"{name.upper()}_" for name in PROVIDERS))
    for name in os.environ:
        if name.startswith(prefixes):
            monkeypatch.delenv(name)
    # No cloud's library may find the developer's files, or ask a metadata service.
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "DATABRICKS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "gcloud"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "oauth-m2m")


@pytest.fixture
def provider(monkeypatch, _no_provider_of_the_developer):
    with Provider() as server:
        yield server.use(monkeypatch)
