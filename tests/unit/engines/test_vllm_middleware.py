"""The middleware that extends vLLM's API key to all routes."""

from unittest.mock import AsyncMock

import httpx
import pytest
from starlette.responses import Response

from rollout_service.engines.vllm.middleware.rollout_vllm_auth import RequireApiKey


@pytest.fixture(autouse=True)
def set_api_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")


@pytest.mark.parametrize(
    ("method", "path", "authorization", "expected_status"),
    [
        ("POST", "/collective_rpc", None, 401),
        ("POST", "/invocations", b"Bearer other", 401),
        ("POST", "/pause", b"Basic secret", 401),
        ("GET", "/server_info", b"Bearer \xff", 401),
        ("OPTIONS", "/pause", None, 401),
        ("POST", "/health", None, 401),
        ("GET", "/health_generate", None, 401),
        ("GET", "/health", None, 200),
        ("GET", "/metrics", None, 200),
        ("POST", "/collective_rpc", b"Bearer secret", 200),
    ],
)
async def test_only_health_and_metrics_are_served_without_the_key(method, path, authorization, expected_status):
    headers = {"authorization": authorization} if authorization else {}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(RequireApiKey(Response()))) as http:
        response = await http.request(method, f"http://127.0.0.1{path}", headers=headers)
    assert response.status_code == expected_status


async def test_websocket_without_the_key_is_closed():
    app = AsyncMock()
    send = AsyncMock()
    await RequireApiKey(app)({"type": "websocket", "path": "/health", "headers": []}, None, send)
    send.assert_awaited_once_with({"type": "websocket.close"})
    app.assert_not_awaited()


async def test_lifespan_events_reach_the_application():
    app = AsyncMock()
    await RequireApiKey(app)({"type": "lifespan"}, None, None)
    app.assert_awaited_once()


def test_empty_key_is_rejected(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ValueError, match="VLLM_API_KEY"):
        RequireApiKey(Response())
