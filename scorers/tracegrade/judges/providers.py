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
EXAMPLE_MODEL = "openai:/gpt-6-luna"
NO_PROJECT = "vertex_ai needs a project. Set GOOGLE_CLOUD_PROJECT."
NO_REGION = "bedrock needs a region. Set AWS_REGION, such as us-east-1."
NO_KEY = "no-key"  # given to the SDK so that it never falls back to OPENAI_API_KEY


class Provider(NamedTuple):
    """Where one provider's key and address come from."""

    keys: tuple[str, ...]
    url: str | None  # None where every customer has an address of their own
    path: str = "/v1"  # added to an address that has none
    addresses: tuple[str, ...] = ()  # variables, besides <NAME>_API_BASE and <NAME>_BASE_URL
    needs_key: bool = True
    max_chars: int = 300_000  # of trace content in a prompt; less is sent if the model says that it is too long
    cuts_silently: bool = False
    cloud: str = ""  # a pattern for the hosts of a cloud whose own credentials can stand in for a key


PROVIDERS = {
    "openai": Provider(("OPENAI_API_KEY",), OPENAI_URL, ""),
    "anthropic": Provider(("ANTHROPIC_API_KEY",), "https://api.anthropic.com", ""),
    "azure": Provider(
        ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
        None,
        "/openai/v1",
        ("AZURE_OPENAI_ENDPOINT",),
        cloud=r".+\.(azure\.(com|us|cn)|api\.cognitive\.microsoft\.com)",
    ),
    "bedrock": Provider(
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "https://bedrock-runtime.{region}.amazonaws.com",
        "/openai/v1",
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
        cloud=r".*bedrock-.+\.(amazonaws\.com|api\.aws)",
    ),
    "databricks": Provider(
        ("DATABRICKS_TOKEN",),
        None,
        "/serving-endpoints",
        ("DATABRICKS_HOST",),
        cloud=r".+\.(databricks\.com|azuredatabricks\.net)",
    ),
    "deepseek": Provider(("DEEPSEEK_API_KEY",), "https://api.deepseek.com"),
    "gemini": Provider(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"), "https://generativelanguage.googleapis.com", "/v1beta/openai"
    ),
    "groq": Provider(("GROQ_API_KEY",), "https://api.groq.com", "/openai/v1"),
    "llamacpp": Provider(("LLAMA_API_KEY",), "http://localhost:8080", needs_key=False),
    "mistral": Provider(("MISTRAL_API_KEY",), "https://api.mistral.ai"),
    # Ollama cuts a prompt that is over its window, by default as small as 4,096 tokens, and does not say so.
    "ollama": Provider(("OLLAMA_API_KEY",), "http://localhost:11434", "/v1", ("OLLAMA_HOST",), False, 10_000, True),
    "openrouter": Provider(("OPENROUTER_API_KEY",), "https://openrouter.ai", "/api/v1"),
    "togetherai": Provider(("TOGETHERAI_API_KEY", "TOGETHER_API_KEY"), "https://api.together.xyz"),
    "vertex_ai": Provider((), "https://aiplatform.googleapis.com", cloud=".+"),
    "vllm": Provider(("VLLM_API_KEY",), "http://localhost:8000", needs_key=False),
    "xai": Provider(("XAI_API_KEY",), "https://api.x.ai"),
}
_CHOICES = f"The providers are {', '.join(PROVIDERS)} and {LOCAL}."
_KEY_HEADERS = {"authorization", "api-key", "x-api-key"}
_CONVERSE_ONLY = re.compile(
    r"^arn:|\b(anthropic|amazon|meta|cohere|ai21)\.|deepseek\.r1|mistral\.(.ixtral|mistral-(7b|small|large-24))"
)
_API_VERSION = re.compile(r"\?api-version=[\w.-]*$")
_AZURE_API = re.compile(r"/(openai(/.*)?|models|api/projects/.*)$")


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
    wire: str = "chat"  # the API that the model speaks there
    signs_in: bool = False  # with a cloud's credentials, which also fill in any {blank} in the address


def parse_model(uri: str, where: str = "The model") -> ModelName:
    match = re.fullmatch(r"\s*(\w+):/(.*?)\s*", uri)
    if not match or not match[2].strip("/"):
        raise ConfigError(f"{where} is {uri!r}. Write <provider>:/<model>, such as {EXAMPLE_MODEL}. {_CHOICES}")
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
            f"such as {EXAMPLE_MODEL}. {_CHOICES}"
        )
    return name


def find_endpoint(name: ModelName, base_url: str | None, headers: Mapping[str, str] | None) -> Endpoint:
    provider = PROVIDERS[name.provider]
    variable, key = _first_set(provider.keys)
    brings_own = bool(_KEY_HEADERS & {header.lower() for header in headers or ()})
    # A judge's own address may be a gateway that takes no key, and must not be shown the cloud's credentials.
    is_cloud = provider.cloud and (not base_url or re.fullmatch(provider.cloud, urlsplit(base_url).hostname or ""))
    signs_in = bool(is_cloud) and not key and not brings_own
    if not key and provider.needs_key and not (brings_own or base_url or signs_in):
        raise ConfigError(f"{name} needs a key. Set {provider.keys[0]} (to any text, if your server takes none).")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} holds a character that cannot be part of a key. Copy the key again.")
    url, wire = _address(name, provider, base_url, signs_in), "chat"
    if name.provider == "anthropic":
        url, wire = url.removesuffix("/messages").removesuffix("/v1"), "messages"  # its SDK adds these
    elif name.provider == "vertex_ai":
        url, wire = _in_project(url, signs_in), "vertex_messages" if "claude" in name.model else "vertex_chat"
    elif name.provider == "bedrock" and _converses(name.model, url, signs_in):
        wire = "converse"
    elif not urlsplit(url).path:
        url += provider.path
    return Endpoint(name.provider, url, key or NO_KEY, wire, signs_in)


def model_version(family: str, model: str) -> tuple[int, int]:
    """(5, 6) for the family `gpt` and the model `gpt-5.6-luna`. (0, 0) if the name does not say."""
    found = re.search(rf"\b{family}-(\d+)(?:[.-](\d)\b)?", model)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def aws_region() -> str:
    return _part_of_address("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REGION_NAME")


def google_project() -> str:
    return _part_of_address("VERTEX_PROJECT", "GOOGLE_CLOUD_PROJECT", pattern=r"[a-z0-9][a-z0-9.:-]*")


def require_extra(name: ModelName, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ConfigError(f"{name} needs an extra. Run: pip install 'tracegrade[{name.provider}]'")


def checked_url(url: str, where: str) -> str:
    """The address is never echoed, since a mistyped one may hold a key."""
    url = _API_VERSION.sub("", url)  # as Azure's portal shows it. Its v1 API takes none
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


def _address(name: ModelName, provider: Provider, base_url: str | None, signs_in: bool) -> str:
    prefix = name.provider.upper()
    variable, url = _first_set((f"{prefix}_API_BASE", f"{prefix}_BASE_URL", *provider.addresses))
    if base_url:
        variable, url = "base_url", base_url
    elif not url:
        url = _usual_address(name, provider, signs_in)
    elif "://" not in url and variable == "OLLAMA_HOST":
        url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:11434"
    elif "://" not in url and provider.url is None:
        url = f"https://{url}"
    if name.provider != "azure" and _API_VERSION.search(url):
        raise ConfigError(f"{variable} has an api-version, as Azure's addresses do. Use the model azure:/<deployment>.")
    url = checked_url(url, variable)
    return _azure_v1(url, variable) if name.provider == "azure" else url


def _usual_address(name: ModelName, provider: Provider, signs_in: bool) -> str:
    if name.provider == "databricks" and signs_in:
        return "https://{host}"
    if provider.url is None:
        raise ConfigError(f"{name} needs your account's address. Set {provider.addresses[0]}.")
    if name.provider == "vertex_ai" and (location := _google_location()) != "global":
        host = f"aiplatform.{location}.rep" if location in ("us", "eu") else f"{location}-aiplatform"
        return f"https://{host}.googleapis.com"
    if name.provider == "bedrock" and not (aws_region() or signs_in):
        raise ConfigError(NO_REGION)
    return provider.url.format(region=aws_region() or "{region}") if name.provider == "bedrock" else provider.url


def _azure_v1(url: str, variable: str) -> str:
    """The portal shows a resource's address with the path of one API or another."""
    path = urlsplit(url).path
    root = _AZURE_API.sub("", path)
    is_whole = path.endswith("/v1") or (root == path and variable in ("base_url", "AZURE_BASE_URL"))
    return url if is_whole else f"{url.removesuffix(path)}{root}/openai/v1"


def _converses(model: str, url: str, signs_in: bool) -> bool:
    """Chat Completions serves OpenAI's models, an address that names it, and with a key any model that it has."""
    if url.endswith("/v1") or "openai." in model:
        return False
    return signs_in or bool(_CONVERSE_ONLY.search(model))


def _in_project(url: str, signs_in: bool) -> str:
    if "/projects/" in url:
        return url.removesuffix("/endpoints/openapi")
    if not (project := google_project()) and not signs_in:
        raise ConfigError(NO_PROJECT)
    root = url if urlsplit(url).path else f"{url}/v1"
    return f"{root}/projects/{project or '{project}'}/locations/{_google_location()}"


def _google_location() -> str:
    return _part_of_address("VERTEX_LOCATION", "GOOGLE_CLOUD_LOCATION") or "global"


def _part_of_address(*variables: str, pattern: str = r"[a-z0-9-]+") -> str:
    variable, value = _first_set(variables)
    if value and not re.fullmatch(pattern, value):
        raise ConfigError(f"{variable} is not an id. Write it in lower-case letters, digits and hyphens.")
    return value


def _first_set(variables: tuple[str, ...]) -> tuple[str, str]:
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return variable, value
    return "", ""
