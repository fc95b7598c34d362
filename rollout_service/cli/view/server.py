"""Serves the viewer for a group file. The file is copied into a temporary store, which the viewer's routes read."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

import uvicorn

from ...api import ViewerContext, create_viewer
from ...chat import ChatModel
from ...errors import SetupError
from ...store import Store
from .loading import import_group_file, print_warning


def serve_viewer(path: Path, model_name: str | None, chat_template: str | None, port: int, open_browser: bool) -> None:
    """Serve the groups in `path` on the loopback `port` until a signal arrives."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # Like SIGINT, these must remove the temporary store.
        signal.signal(signal_number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        listener = stack.enter_context(_create_listener(port))
        model = ChatModel.load(model_name, chat_template) if model_name else None
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="rollout-view-"))
        store = stack.enter_context(contextlib.closing(Store(f"sqlite:///{directory}/view.db")))
        group_count, fingerprints = asyncio.run(import_group_file(store, path))
        _warn_about_decoding(model, fingerprints)

        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        print(f"{group_count:,} groups at {url} (Ctrl+C stops)", flush=True)
        # Without a desktop, `webbrowser` would start a text browser in this terminal.
        has_desktop = sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
        if open_browser and has_desktop:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        app = create_viewer(ViewerContext(store, model, path.name.encode(errors="replace").decode()))
        config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=3)
        uvicorn.Server(config).run([listener])


def _warn_about_decoding(model: ChatModel | None, fingerprints: set[str]) -> None:
    """Print a warning if `model` is missing or did not generate the groups that have `fingerprints`."""
    if model is None:
        print_warning("tokens are shown as ids; add --model NAME_OR_DIRECTORY to decode them")
        return
    mismatches = sorted(fingerprints - {model.fingerprint})
    if mismatches:
        print_warning(
            f"groups have the fingerprint {', '.join(mismatches[:3])}, but --model has {model.fingerprint}: "
            "the tokenizer or the chat template differs, so token texts may be wrong"
        )


def _create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise SetupError(f"cannot listen on 127.0.0.1:{port} ({error.strerror}); choose another --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
