"""Creates the client for an `EngineSpec`."""

from ..chat import Tokenizer
from ..engine_spec import EngineKind, EngineSpec
from ..errors import SetupError
from ..settings import Settings
from .protocol import Engine
from .sglang.client import SglangEngine
from .vllm.client import VllmEngine


def create_engine(spec: EngineSpec, settings: Settings, tokenizer: Tokenizer) -> Engine:
    """Return an unconnected engine for `spec`. When it connects, it checks that the server uses `tokenizer`."""
    if spec.kind is EngineKind.EMBEDDED:
        try:
            from .local import LocalEngine
        except ModuleNotFoundError as error:
            raise SetupError(f"--engine local needs {error.name}: install the `local` extra") from None
        return LocalEngine(settings, tokenizer)
    api_key = settings.engine_api_key.get_secret_value() if settings.engine_api_key else None
    if spec.kind is EngineKind.SGLANG:
        return SglangEngine(spec.url, tokenizer, api_key)
    return VllmEngine(spec.url, tokenizer, api_key)
