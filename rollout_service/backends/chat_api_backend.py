"""The backend for an OpenAI-compatible chat API. Its groups have messages and rewards, but no tokens."""

import asyncio
import functools

from rollout_client.types import Group

from ..engines.chat_api.client import ChatApiClient
from ..engines.scheduler import RunShare
from ..engines.status import PoolStatus
from ..envs.spec import EnvironmentSpec
from ..episode.chat_api_episode import ChatApiEpisode, get_sampling_fields
from ..errors import InvalidFieldError
from ..policy.state import Policy
from ..settings import Settings
from ..task import Task
from .protocol import BackgroundLoop, PreparedTask


class ChatApiBackend:
    """The `GenerationBackend` for the API at `base_url`. Pauses and weight updates do not apply to it."""

    def __init__(self, base_url: str, settings: Settings) -> None:
        self.fingerprint = settings.model
        self.available = asyncio.Event()
        self.available.set()  # The API is not probed, since requests cost money.
        self._model_name = settings.model
        self._client = ChatApiClient(base_url, settings)

    def validate_task(self, task: Task, environment: EnvironmentSpec) -> None:
        token_fields = {
            "condense": task.condense,
            "hint": task.hint,
            "sampling.top_logprobs": task.sampling.top_logprobs,
        }
        for field, value in token_fields.items():
            if value:
                raise InvalidFieldError(field, "it needs tokens, and this service uses a chat API, which gives none")

    def prepare_task(self, task_id: str, task: Task, environment: EnvironmentSpec, run: RunShare) -> PreparedTask:
        sampling_fields = get_sampling_fields(self._model_name, task.sampling)
        group = Group(
            task_id=task_id,
            status="ok",
            tools=environment.schemas,
            sampling=sampling_fields,
            context="rerender",  # The API renders every request from its messages.
            max_context_tokens=task.budget.max_context_tokens,
            tokenless=True,
        )
        return PreparedTask(task, functools.partial(ChatApiEpisode, self._client, task, sampling_fields), group)

    def can_serve(self, policy_name: str) -> bool:
        return True

    def get_model_name(self, policy: Policy) -> str | None:
        return self._model_name

    async def wait_until_idle(self, policy_name: str, abort: bool) -> None:
        """Requests to a chat API do not pass the gate, so a pause does not wait for them."""

    def drop_requests(self) -> None:
        """Requests to a chat API carry no policy version, so they may finish after the lease has expired."""

    def get_status(self) -> PoolStatus:
        return PoolStatus()

    def get_background_loops(self) -> dict[str, BackgroundLoop]:
        return {}

    async def aclose(self) -> None:
        await self._client.aclose()
