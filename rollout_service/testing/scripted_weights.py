"""The weights of the scripted server, and vLLM's routes that change them."""

import asyncio
import time
from pathlib import Path

from aiohttp import web

from ..policy.engine_record import DEFAULT_LABEL

INITIAL_WEIGHTS = "scripted"


class ScriptedWeights:
    """The state that a restart of vLLM resets. Weights are represented by the name of their directory."""

    def __init__(self) -> None:
        self.loads: list[str] = []
        """The directory name of each checkpoint and adapter that was loaded."""
        self.failing_loads = 0
        """The number of further checkpoint loads that fail after they have replaced some of the weights."""
        self.load_gate = asyncio.Event()
        """A checkpoint load finishes only while this is set."""
        self.load_gate.set()
        self.reset()

    def reset(self) -> None:
        """Become a new process with the initial weights. Connections stay open, as they do behind a proxy."""
        self.base = INITIAL_WEIGHTS
        self.label = DEFAULT_LABEL
        self.adapters: dict[str, str] = {}
        """The directory name of each adapter that was loaded through the API."""
        self.process_start_time = time.time()

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_get("/weight_info", self._handle_weight_info)
        router.add_post("/update_weight_version", self._handle_update_label)
        router.add_post("/collective_rpc", self._handle_reload)
        router.add_post("/v1/load_lora_adapter", self._handle_load_adapter)
        router.add_post("/v1/unload_lora_adapter", self._handle_unload_adapter)

    async def _handle_weight_info(self, _: web.Request) -> web.Response:
        return web.json_response({"weight_version": self.label})

    async def _handle_update_label(self, request: web.Request) -> web.Response:
        self.label = (await request.json())["new_version"]
        return web.json_response({"success": True, "new_version": self.label})

    async def _handle_reload(self, request: web.Request) -> web.Response:
        name = Path((await request.json())["kwargs"]["weights_path"]).name
        self.loads.append(name)
        self.base = f"partly {name}"
        await self.load_gate.wait()
        if self.failing_loads:
            self.failing_loads -= 1
            raise web.HTTPInternalServerError(text="scripted failure of the load")
        self.base = name
        return web.json_response({"results": [None]})

    async def _handle_load_adapter(self, request: web.Request) -> web.Response:
        body = await request.json()
        if body["lora_name"] in self.adapters:
            raise web.HTTPBadRequest(text=f"The lora adapter {body['lora_name']!r} has already been loaded.")
        self.loads.append(Path(body["lora_path"]).name)
        self.adapters[body["lora_name"]] = self.loads[-1]
        return web.Response()

    async def _handle_unload_adapter(self, request: web.Request) -> web.Response:
        if self.adapters.pop((await request.json())["lora_name"], None) is None:
            raise web.HTTPNotFound
        return web.Response()
