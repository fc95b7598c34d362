"""One search tool in each kind of environment. Run as a program, this module is the MCP server."""

import argparse
import inspect
import itertools
import json
import random

_rng = random.Random(0)
_call_counter = itertools.count()
_ROWS = [{"id": _rng.getrandbits(32), "price": round(_rng.random(), 3), "tags": ["a", "b"]} for _ in range(3000)]
_HANZI = "的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动同工，。"
# Each text has the character count that corresponds to about 800 tokens.
TEXTS = {
    "code": (inspect.getsource(argparse), 3400),
    "json": (json.dumps(_ROWS), 1150),
    "chinese": ("".join(_rng.choices(_HANZI, k=100_000)), 560),
}


def get_excerpt(kind):
    """Return the next excerpt of about 800 tokens from `TEXTS[kind]`."""
    text, char_count = TEXTS[kind]
    start = next(_call_counter) * 4099 % (len(text) - char_count)
    return text[start : start + char_count]


class SyncSearchEnvironment:
    """Provides the search tool as a synchronous method."""

    def reset(self, kind: str) -> None:
        self._kind = kind

    def search(self, query: str) -> str:
        """Search."""
        return get_excerpt(self._kind)


class AsyncSearchEnvironment:
    """Provides the search tool as a coroutine."""

    async def reset(self, kind: str) -> None:
        self._kind = kind

    async def search(self, query: str) -> str:
        """Search."""
        return get_excerpt(self._kind)

    async def get_reward(self) -> float:
        return random.random()


if __name__ == "__main__":
    from mcp.server.mcpserver import MCPServer

    async def search(query: str) -> str:
        return get_excerpt("code")

    server = MCPServer("search", log_level="WARNING")
    server.add_tool(search)
    server.run()
