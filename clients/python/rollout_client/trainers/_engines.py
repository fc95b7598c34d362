"""Lists, adds and removes the service's engines, and compares their addresses with a trainer's."""

import contextlib
import ipaddress
import socket

import httpx
import msgspec

from ..client import AsyncClient
from ..errors import ServiceError

_LOCAL_HOST = "this host"


class EngineCacheState(msgspec.Struct):
    """One KV cache of an engine. `block_tokens` is None if the engine does not report its capacity."""

    block_tokens: int | None


class EngineState(msgspec.Struct):
    """An item of `GET /v1/engines`."""

    url: str
    problem: str | None
    weight_versions: dict[str, int | None]
    caches: list[EngineCacheState]


class _EngineList(msgspec.Struct):
    engines: list[EngineState]


class EngineAdminClient(AsyncClient):
    """An `AsyncClient` that can also list, add and remove the service's engines."""

    async def list_engines(self) -> list[EngineState]:
        """Return the service's engines."""
        return await self._request_engines("GET")

    async def add_engine(self, url: str) -> None:
        """Add the engine at `url` to the service."""
        await self._request_engines("POST", body={"url": url})

    async def remove_engine(self, url: str) -> None:
        """Remove the engine at `url` from the service, without draining it."""
        try:
            await self._request_engines("DELETE", url=url, drain=False)
        except ServiceError as error:
            if error.code != "unknown_engine":  # Another trainer process may have removed it already.
                raise

    async def _request_engines(self, method: str, body: object = None, **query: object) -> list[EngineState]:
        response = await self._run_flow(self._flows.send_request(method, "/v1/engines", _EngineList, body, query))
        return response.engines


def is_same_server(trainer_server_url: str, engine_url: str, service_url: str) -> bool:
    """Return whether `trainer_server_url` here is the same server as `engine_url` on the host of `service_url`."""
    server = httpx.URL(trainer_server_url)
    engine = httpx.URL(engine_url)
    if not engine.host or (server.port, server.path.rstrip("/")) != (engine.port, engine.path.rstrip("/")):
        return False
    engine_addresses = _resolve_host(engine.host)
    if any(map(_is_loopback, engine_addresses)):
        engine_addresses = _resolve_host(httpx.URL(service_url).host)
    return bool(_merge_local_addresses(engine_addresses) & _merge_local_addresses(_resolve_host(server.host)))


def _resolve_host(host: str) -> set[str]:
    """Return the IP addresses of `host`, or `host` itself if it cannot be resolved."""
    try:
        return {str(address[0]) for *_, address in socket.getaddrinfo(host, None)}
    except OSError:
        return {host}


def _is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        parsed = ipaddress.ip_address(address)
        return parsed.is_loopback or parsed.is_unspecified
    return False


def _merge_local_addresses(addresses: set[str]) -> set[str]:
    own_addresses = _resolve_host(socket.gethostname())
    return {_LOCAL_HOST if _is_loopback(address) or address in own_addresses else address for address in addresses}
