"""Generation backends: what samples the model's turns. A service has one, either token engines or a chat API."""

from .chat_api_backend import ChatApiBackend
from .protocol import GenerationBackend, PreparedTask
from .token_backend import TokenBackend

__all__ = ["ChatApiBackend", "GenerationBackend", "PreparedTask", "TokenBackend"]
