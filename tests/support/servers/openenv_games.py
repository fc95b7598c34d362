"""OpenEnv environments, served on the socket descriptor in the argument. Run it with `OPENENV_PYTHON`."""

import asyncio
import os
import socket
import sys
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State
from pydantic import EmailStr


class GuessAction(Action):
    """Guess the number."""

    number: int
    email: EmailStr | None = None
    fault: Literal["raise", "hang", "crash"] | None = None


class GuessObservation(Observation):
    hint: str
    attempts: int


class GuessEnvironment(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, secret=7):
        self.secret = int(secret)
        self.attempts = 0
        return GuessObservation(hint="Guess it.", attempts=0, metadata={"secret": secret})

    def step(self, action):
        if action.fault == "raise":
            raise ValueError("an illegal move")
        if action.fault == "crash":
            os._exit(1)
        self.attempts += 1
        is_correct = action.number == self.secret
        return GuessObservation(
            hint="Right." if is_correct else "Wrong.",
            attempts=self.attempts,
            done=is_correct,
            reward=1 if is_correct else -0.25,
        )

    async def step_async(self, action):
        await asyncio.sleep(5 if action.fault == "hang" else 0)
        return self.step(action)


class BasketEnvironment(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("basket")
        self.items = []

        @tools.tool
        def put(item: str) -> str:
            """Put an item in the basket."""
            if item == "anvil":
                raise ValueError("too heavy")
            self.items.append(item)
            return ", ".join(self.items)

        super().__init__(tools)

    def reset(self):
        return Observation(metadata={"status": "ready"})

    async def step_async(self, action):
        observation = await super().step_async(action)
        if isinstance(action, CallToolAction):
            observation.reward = -1 if observation.error else 0.5
            observation.done = len(self.items) == 2
        return observation

    def _step_impl(self, action):
        raise NotImplementedError


class BasketCallAction(CallToolAction):
    pass


app = FastAPI()
app.mount("/guess", create_app(GuessEnvironment, GuessAction, GuessObservation, max_concurrent_envs=8))
app.mount("/single", create_app(GuessEnvironment, GuessAction, GuessObservation))
app.mount("/basket", create_app(BasketEnvironment, CallToolAction, CallToolObservation, max_concurrent_envs=8))
app.mount("/subclass", create_app(BasketEnvironment, BasketCallAction, CallToolObservation, max_concurrent_envs=8))

if __name__ == "__main__":
    config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.1, ws_ping_timeout=1.5)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
