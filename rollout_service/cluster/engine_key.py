"""Names an engine equally on all replicas that share it, and differently on those that do not."""

import socket
from urllib.parse import urlsplit

from ..engine_spec import EngineKind
from ..settings import Settings, is_loopback
from ..store import Store


def get_engine_key(settings: Settings, store: Store, engine_name: str) -> str:
    """Return `engine_name` after its scope: this replica if it owns the engine, or this host for a loopback URL."""
    host = urlsplit(engine_name).hostname
    if host is None or (settings.uses_engine(EngineKind.SUPERVISED_VLLM) and is_loopback(host)):
        return f"{store.replica_id} {engine_name}"
    return f"{socket.gethostname() if store.shared and is_loopback(host) else ''} {engine_name}"
