"""Model URIs, and where each provider's address and key come from."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from tracegrade.environment import current_settings
from tracegrade.errors import ConfigError

ModelApi = Literal["chat", "decisions"]
LOCAL = "local"
OPENAI_URL = "https://api.openai.com/v1"
NO_KEY = "no-key"  # given to the SDK so that it never falls back to OPENAI_API_KEY


class Provider(NamedTuple):
    """Where one provider's key and address come from."""

    keys: tuple[str, ...]
    url: str | None  # None where every customer has an address of their own
    path: str = "/v1"  # added to an address that has none
    addresses: tuple[str, ...] = ()  # variables, besides <NAME>_API_BASE and <NAME>_BASE_URL
    needs_key: bool = True
    max_chars: int = 300_000  # of trace content in a prompt; less is sent if the model says that it is too long


PROVIDERS = {
    "openai": Provider(("OPENAI_API_KEY",), OPENAI_URL, ""),
    "anthropic": Provider(("ANTHROPIC_API_KEY",), "https://api.anthropic.com", ""),
    "azure": Provider(("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"), None, "/openai/v1", ("AZURE_OPENAI_ENDPOINT",)),
    "bedrock": Provider(
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "https://bedrock-runtime.{region}.amazonaws.com",
        "/openai/v1",
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
    ),
    "databricks": Provider(("DATABRICKS_TOKEN",), None, "/serving-endpoints", ("DATABRICKS_HOST",)),
    "deepseek": Provider(("DEEPSEEK_API_KEY",), "https://api.deepseek.com"),
    "gemini": Provider(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"), "https://generativelanguage.googleapis.com", "/v1beta/openai"
    ),
    "groq": Provider(("GROQ_API_KEY",), "https://api.groq.com", "/openai/v1"),
    "llamacpp": Provider(("LLAMA_API_KEY",), "http://localhost:8080", needs_key=False),
    "mistral": Provider(("MISTRAL_API_KEY",), "https://api.mistral.ai"),
    # Ollama cuts a prompt that is over its window, by default as small as 4,096 tokens, and does not say so.
    "ollama": Provider(("OLLAMA_API_KEY",), "http://localhost:11434", "/v1", ("OLLAMA_HOST",), False, 10_000),
    "openrouter": Provider(("OPENROUTER_API_KEY",), "https://openrouter.ai", "/api/v1"),
    "togetherai": Provider(("TOGETHERAI_API_KEY", "TOGETHER_API_KEY"), "https://api.together.xyz"),
    "vllm": Provider(("VLLM_API_KEY",), "http://localhost:8000", needs_key=False),
    "xai": Provider(("XAI_API_KEY",), "https://api.x.ai"),
}
_CHOICES = f"The providers are {', '.join(PROVIDERS)} and {LOCAL}."
_KEY_HEADERS = {"authorization", "api-key", "x-api-key"}


class ModelName(NamedTuple):
    """A parsed `<provider>:/<model>`."""

    provider: str
    model: str

    def __str__(self) -> str:
        return f"{self.provider}:/{self.model}"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The address that a judge calls, and the key that it shows there."""

    provider: str
    url: str
    key: str = field(repr=False)


def parse_model(uri: str, where: str = "The model") -> ModelName:
    match = re.fullmatch(r"\s*(\w+):/(.*?)\s*", uri)
    if not match or not match[2].strip("/"):
        raise ConfigError(f"{where} is {uri!r}. Write <provider>:/<model>, such as openai:/gpt-4.1-mini. {_CHOICES}")
    provider = match[1].lower()
    if provider != LOCAL and provider not in PROVIDERS:
        raise ConfigError(
            f"{where} names the provider {provider!r}. {_CHOICES} For any other OpenAI-compatible server, use "
            "openai:/<model> with OPENAI_BASE_URL or base_url=."
        )
    return ModelName(provider, match[2] if provider == LOCAL else match[2].lstrip("/"))


def named_model(model: str | None) -> ModelName | None:
    """A judge's own model, or else the default."""
    if model is not None:
        return parse_model(model)
    default = (current_settings().judge_model or "").strip()
    return parse_model(default, "TRACEGRADE_JUDGE_MODEL") if default else None


def required_model(model: str | None, judge: str) -> ModelName:
    if (name := named_model(model)) is None:
        raise ConfigError(
            f"The judge {judge!r} has no model. Set TRACEGRADE_JUDGE_MODEL, or pass model=, as <provider>:/<model>, "
            f"such as openai:/gpt-4.1-mini. {_CHOICES}"
        )
    return name


def find_endpoint(name: ModelName, base_url: str | None, headers: Mapping[str, str] | None) -> Endpoint:
    provider = PROVIDERS[name.provider]
    variable, key = _first_set(provider.keys)
    brings_own = base_url or _KEY_HEADERS & {header.lower() for header in headers or ()}
    if not key and provider.needs_key and not brings_own:
        raise ConfigError(f"{name} needs a key. Set {provider.keys[0]} (to any text, if your server takes none).")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} holds a character that cannot be part of a key. Copy the key again.")
    return Endpoint(name.provider, _address(name, provider, base_url), key or NO_KEY)


def require_extra(name: ModelName, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ConfigError(f"{name} needs an extra. Run: pip install 'tracegrade[{name.provider}]'")


def checked_url(url: str, where: str) -> str:
    """The address is never echoed, since a mistyped one may hold a key."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{where} is not an address. Write it as http(s)://host[:port][/path].")
    if parts.username or parts.password or parts.query:
        raise ConfigError(f"{where} has credentials or a query. Leave them out, and set the provider's key variable.")
    return url.rstrip("/").removesuffix("/chat/completions")


def _address(name: ModelName, provider: Provider, base_url: str | None) -> str:
    prefix = name.provider.upper()
    variable, url = _first_set((f"{prefix}_API_BASE", f"{prefix}_BASE_URL", *provider.addresses))
    if base_url:
        variable, url = "base_url", base_url
    elif not url:
        url = _usual_address(name, provider)
    elif "://" not in url and variable == "OLLAMA_HOST":
        url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:11434"
    elif "://" not in url and provider.url is None:
        url = f"https://{url}"
    url = checked_url(url, variable)
    if name.provider == "anthropic":
        return url.removesuffix("/messages").removesuffix("/v1")  # its SDK adds these
    return url if urlsplit(url).path else url + provider.path


def _usual_address(name: ModelName, provider: Provider) -> str:
    if provider.url is None:
        raise ConfigError(f"{name} needs your account's address. Set {provider.addresses[0]}.")
    if "{region}" not in provider.url:
        return provider.url
    _, region = _first_set(("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REGION_NAME"))
    if not re.fullmatch(r"[a-z0-9-]+", region):
        raise ConfigError(f"{name} needs a region. Set AWS_REGION, such as us-east-1.")
    return provider.url.format(region=region)


def _first_set(variables: tuple[str, ...]) -> tuple[str, str]:
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return variable, value
    return variables[0], ""
