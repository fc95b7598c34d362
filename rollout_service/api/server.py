"""The listening socket and the HTTP server."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from ..errors import SetupError
from .app import create_api
from .context import ApiContext


class _SignalFreeServer(uvicorn.Server):
    """On a signal, uvicorn would stop listening at once, and then wait for streams that wait for the drain."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def create_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`, or raise SetupError."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port} ({error.strerror}); choose another --port") from None
    # asyncio sets this only on sockets with an explicit protocol. Without it, small responses are delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket, host: str) -> str:
    """Return the URL at which a client on this machine reaches `listener`, which is bound to `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


@contextlib.asynccontextmanager
async def serve_api(context: ApiContext, listener: socket.socket) -> AsyncIterator[None]:
    """Serve the API on `listener` inside this context. At the exit, waiting readers are disconnected."""
    config = uvicorn.Config(
        create_api(context),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
    )
    server = _SignalFreeServer(config)
    task = context.supervisor.create_task("the HTTP server", server.serve([listener]))
    try:
        yield
    finally:
        context.supervisor.start_closing()
        server.should_exit = True
        context.store.wake()
        await asyncio.wait([task])
