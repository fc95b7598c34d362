"""An MCP server with a counter per session. It serves stdio, or HTTP on the socket descriptor in its argument."""

import collections
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

TOOL_NAMES = ["count", "fail", "reject", "media", "structured", "long", "process", "hang", "freeze", "crash", "forget"]
counts = collections.Counter()
forgotten_sessions = set()


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    schema = {"type": "object", "properties": {"by": {"type": "integer"}}}
    tools = [types.Tool(name=name, description=f"Does {name}.", input_schema=schema) for name in TOOL_NAMES[start:][:4]]
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 4) if start + 4 < len(TOOL_NAMES) else None)


def make_text_result(text, **fields):
    return types.CallToolResult(content=[types.TextContent(type="text", text=str(text))], **fields)


async def call_tool(context, params):
    session = context.request and context.request.headers.get("mcp-session-id")
    match params.name:
        case "count":
            counts[session] += params.arguments.get("by", 1)
            return make_text_result(counts[session], structured_content={"result": counts[session]})
        case "fail":
            return make_text_result("no such file", is_error=True)
        case "reject":
            raise MCPError(-32000, "not today")
        case "media":
            content = [
                {"type": "image", "data": "AAAA", "mimeType": "image/png"},
                {"type": "resource", "resource": {"uri": "note://a", "text": "A note."}},
                {"type": "resource", "resource": {"uri": "note://b", "blob": "AAAA"}},
                {"type": "resource_link", "uri": "note://c", "name": "c"},
            ]
            return types.CallToolResult.model_validate({"content": content})
        case "structured":
            return types.CallToolResult(content=[], structured_content={"städte": 2})
        case "long":
            return make_text_result("é" * 600_000 + "end")
        case "process":
            child = subprocess.Popen(["sleep", "60"], stdin=subprocess.DEVNULL)
            return make_text_result(
                json.dumps({"pids": [os.getpid(), child.pid], "cwd": str(Path.cwd()), "env": dict(os.environ)})
            )
        case "hang":
            await anyio.sleep(60)
        case "freeze":
            time.sleep(60)
        case "crash":
            os._exit(1)
        case "forget":
            forgotten_sessions.add(session)
    return make_text_result("")


server = Server("counter", on_list_tools=list_tools, on_call_tool=call_tool)


def wrap_in_gateway(app):
    """Wrap `app` to require a key, fail sessions that called `forget`, and optionally reject the handshake."""
    from starlette.datastructures import Headers
    from starlette.responses import JSONResponse

    async def gateway(scope, receive, send):
        headers = Headers(raw=scope.get("headers", []))
        handler = app
        if scope["type"] == "http" and headers.get("authorization") != "Bearer key":
            handler = JSONResponse({}, 401)
        elif scope.get("method") == "POST" and headers.get("mcp-session-id") in forgotten_sessions:
            handler = JSONResponse({}, 502)
        elif "x-no-handshake" in headers and "mcp-protocol-version" not in headers:
            error = {"code": types.UNSUPPORTED_PROTOCOL_VERSION, "message": "Unsupported protocol version"}
            handler = JSONResponse({"jsonrpc": "2.0", "id": 1, "error": error}, 400)
        await handler(scope, receive, send)

    return gateway


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1:]:
        import uvicorn

        config = uvicorn.Config(wrap_in_gateway(server.streamable_http_app()), log_level="warning")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        print("A startup banner that is not JSON-RPC.", flush=True)
        anyio.run(serve_stdio)
