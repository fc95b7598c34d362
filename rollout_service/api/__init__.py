"""The HTTP API. It communicates with the worker only through the store."""

from .app import create_api, create_viewer
from .context import ApiContext
from .viewer.routes import ViewerContext

__all__ = ["ApiContext", "ViewerContext", "create_api", "create_viewer"]
