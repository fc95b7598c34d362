"""The `mcp` adapter, which exposes the tools of an MCP server as an environment."""

from .environment import open_mcp

__all__ = ["open_mcp"]
