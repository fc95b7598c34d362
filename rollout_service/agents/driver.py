"""Runs an episode with the environment's own `run` hook instead of the tool loop."""

import asyncio
import copy
import logging
import traceback
from typing import Any

from rollout_client.types import Message, StopReason

from ..envs import Endpoint, EnvironmentFailure
from ..envs.instance import EnvironmentInstance
from ..episode import Episode
from ..errors import EpisodeError, format_exception
from .server import AgentServer
from .session import AgentSession

log = logging.getLogger(__name__)

SERVED_MODEL_NAME = "policy"
"""The value of `Endpoint.model`, although the endpoint accepts any name.

A real model name contains a slash, and the OpenAI Agents SDK would read the part before it as a provider prefix.
"""


async def run_agent(
    server: AgentServer, episode: Episode, instance: EnvironmentInstance, prompt: list[Message]
) -> StopReason:
    """Run the agent of `instance` on `prompt`, serve its requests as turns of `episode`, and return the stop reason.

    Raises EpisodeError with the code `agent` if the agent completes no turn, or if it raises an exception that no
    exceeded budget explains.
    """
    session = AgentSession(episode)
    async with server.serve_session(session) as (base_url, api_key):
        endpoint = Endpoint(base_url, api_key, SERVED_MODEL_NAME, copy.deepcopy(prompt))
        agent_task = asyncio.create_task(instance.run_agent(endpoint))
        try:
            futures: list[asyncio.Future[Any]] = [agent_task, session.fatal_error]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        finally:
            agent_task.cancel()
            (agent_error,) = await asyncio.gather(agent_task, return_exceptions=True)
    if session.fatal_error.done():
        raise session.fatal_error.result()
    if isinstance(agent_error, EnvironmentFailure):
        raise agent_error

    exceeded_budget = session.exceeded_budget
    if agent_error:
        exceeded_budget = session.find_budget_for_crash("".join(traceback.format_exception(agent_error)))
        if not exceeded_budget:
            raise EpisodeError("agent", f"the agent failed with {format_exception(agent_error)}") from agent_error
        log.info("after exceeding %s, the agent failed with %s", exceeded_budget, format_exception(agent_error))
    if not episode.turns:
        if session.last_request_error:
            detail = f"its last request was rejected: {session.last_request_error}"
        else:
            detail = "pass endpoint.base_url and endpoint.api_key to its client"
        raise EpisodeError("agent", f"the agent received no completion from its endpoint; {detail}")
    if await instance.is_done():
        return "done"
    return exceeded_budget or "answered"
