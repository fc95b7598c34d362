"""ASGI middleware for `vllm serve --middleware` that extends vLLM's API key to all routes.

vLLM checks its key only under a few prefixes such as `/v1`, which leaves `/invocations` and the routes that load
weights open to every local user and web page. This module runs in vLLM's Python environment, so it imports only the
standard library, and its directory has no other module that `PYTHONPATH` would expose.
"""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

_PUBLIC_PATHS = ("/health", "/metrics")
_ERROR_BODY = b'{"error": "Unauthorized: send VLLM_API_KEY as a bearer token"}'
Message = dict[str, Any]


class RequireApiKey:
    """Rejects every request that lacks the bearer token `VLLM_API_KEY`, except a GET of `/health` or `/metrics`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        api_key = os.environ.get("VLLM_API_KEY")
        if not api_key:
            raise ValueError("RequireApiKey needs the environment variable VLLM_API_KEY, which is unset or empty")
        self._app = app
        self._api_key = api_key.encode()

    async def __call__(self, scope: Message, receive: object, send: Callable[[Message], Awaitable[None]]) -> None:
        if scope["type"] == "lifespan" or self._is_authorized(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _ERROR_BODY})

    def _is_authorized(self, scope: Message) -> bool:
        if scope.get("method") == "GET" and scope["path"] in _PUBLIC_PATHS:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(token, self._api_key)
