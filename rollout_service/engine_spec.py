"""The values of `--engine`, parsed once into a type."""

from dataclasses import dataclass
from enum import StrEnum
from urllib.parse import urlsplit

SGLANG_PREFIX = "sglang+"
CHAT_API_PREFIX = "openai+"


class EngineKind(StrEnum):
    """What an `--engine` value refers to."""

    VLLM = "a vLLM server"
    SGLANG = "an SGLang server"
    SUPERVISED_VLLM = "a vLLM server that the service starts"
    EMBEDDED = "the embedded engine"
    CHAT_API = "a chat API"


@dataclass(frozen=True)
class EngineSpec:
    """One engine. `url` has no prefix such as `sglang+`, and is empty for the kinds that have no URL."""

    kind: EngineKind
    url: str = ""


def parse_engine_url(text: str) -> EngineSpec:
    """Parse the URL of a vLLM or SGLang server. Raise ValueError for any other `text`."""
    url = text.removeprefix(SGLANG_PREFIX)
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL such as http://127.0.0.1:8000, or sglang+http://127.0.0.1:30000")
    return EngineSpec(EngineKind.VLLM if url == text else EngineKind.SGLANG, url.rstrip("/").removesuffix("/v1"))


def normalize_engine_url(text: str) -> str:
    """Return the form of a server's URL that `parse_engine_url` accepts and the store keeps."""
    spec = parse_engine_url(text)
    return SGLANG_PREFIX + spec.url if spec.kind is EngineKind.SGLANG else spec.url


def parse_engine_values(values: list[str]) -> list[EngineSpec]:
    """Parse all values of `--engine`. `later` gives an empty list. Raise ValueError for an invalid combination."""
    match values:
        case ["local"]:
            return [EngineSpec(EngineKind.EMBEDDED)]
        case ["vllm"]:
            return [EngineSpec(EngineKind.SUPERVISED_VLLM)]
        case ["later"]:
            return []
    if any(value.startswith(CHAT_API_PREFIX) for value in values):
        url = values[0].removeprefix(CHAT_API_PREFIX)
        parts = urlsplit(url)
        if len(values) > 1 or parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError("a chat API is the only engine, as openai+https://HOST/v1; its key is engine_api_key")
        return [EngineSpec(EngineKind.CHAT_API, url)]
    try:
        return list(dict.fromkeys(map(parse_engine_url, values or [""])))
    except ValueError:
        raise ValueError("give one or more URLs such as http://127.0.0.1:8000, or only `vllm` or `local`") from None
