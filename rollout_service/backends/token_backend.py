"""The backend for engines that take and return token ids: vLLM, SGLang and the embedded engine."""

import functools
import secrets
from datetime import UTC, datetime

from pydantic import SecretStr

from rollout_client.types import Group, LogprobMode

from ..chat import ChatModel, PromptRenderer
from ..chat.bridge_check import BRIDGE_MISMATCH_HINT, find_bridge_mismatch
from ..engine_spec import EngineKind, EngineSpec
from ..engines import Engine, EngineInfo, EnginePool
from ..engines.factory import create_engine
from ..engines.scheduler import RunShare, ScheduledGroup, Scheduler
from ..engines.status import PoolStatus
from ..engines.vllm.supervisor import VllmSupervisor
from ..envs.spec import EnvironmentSpec
from ..episode import EpisodeConfig, SamplingTarget, TokenEpisode
from ..episode.condensing.blocks import EXTRACT_TOOL_NAME, EXTRACT_TOOL_SCHEMA, SummaryCache
from ..episode.condensing.keyword import KeywordCondenser
from ..episode.condensing.model import ModelCondenser
from ..errors import InvalidFieldError, SetupError
from ..policy.gate import PolicyGate, PolicyRegistry
from ..policy.state import Policy
from ..runtime.throttle import EventLoopThrottle
from ..settings import Settings
from ..task import Condense, Task
from .protocol import BackgroundLoop, PreparedTask

_HINT_OVERHEAD_TOKENS = 16


class TokenBackend:
    """The `GenerationBackend` that renders prompts with `model`, and samples them on the engines of `settings`.

    With `is_shared`, other replicas use the same engines.
    """

    def __init__(
        self,
        settings: Settings,
        model: ChatModel,
        policies: PolicyRegistry,
        throttle: EventLoopThrottle,
        is_shared: bool,
    ) -> None:
        self._bridge_mismatch = find_bridge_mismatch(model)
        if self._bridge_mismatch and settings.context == "append":
            raise SetupError(f"{self._bridge_mismatch}\n{BRIDGE_MISMATCH_HINT}")
        self._settings = settings
        self._model = model
        self._policies = policies
        self._vllm_supervisor: VllmSupervisor | None = None
        if settings.uses_engine(EngineKind.SUPERVISED_VLLM):
            self._vllm_supervisor = VllmSupervisor(settings)
            authenticated = settings.model_copy(update={"engine_api_key": SecretStr(self._vllm_supervisor.api_key)})
            spec = EngineSpec(EngineKind.VLLM, self._vllm_supervisor.url)
            engines = [create_engine(spec, authenticated, model.tokenizer)]
        else:
            engines = [self.create_engine(spec) for spec in settings.engine]
        self.scheduler = Scheduler()
        self.pool = EnginePool(engines, settings, self.scheduler, throttle, is_shared)
        self.fingerprint = model.fingerprint
        self.available = self.pool.available
        self._condenser_target = _create_condenser_target(settings, model, throttle)

    def create_engine(self, spec: EngineSpec) -> Engine:
        return create_engine(spec, self._settings, self._model.tokenizer)

    def validate_task(self, task: Task, environment: EnvironmentSpec) -> None:
        tool_error = self._model.get_tool_support_error()
        if environment.tools and tool_error:
            raise InvalidFieldError("env", f"{task.env} has tools, but {tool_error}")
        if task.condense and EXTRACT_TOOL_NAME in environment.tools:
            raise InvalidFieldError("condense", f"environment {task.env} has its own tool named {EXTRACT_TOOL_NAME}")
        if task.condense and environment.is_agent:
            raise InvalidFieldError("condense", f"environment {task.env} is an agent, which keeps its own history")
        if task.condense and tool_error:
            raise InvalidFieldError("condense", f"it gives the model a tool, but {tool_error}")
        has_tool_result = any(message.role == "tool" for message in task.prompt)
        if has_tool_result and not self._model.template.capabilities.renders_tool_results:
            raise InvalidFieldError("prompt", f"it has a tool result, but {tool_error}")
        if task.context == "append" and self._bridge_mismatch:
            raise InvalidFieldError("context", f'use "rerender", since {self._bridge_mismatch}')
        if self.pool.info:
            self._resolve_limits(task, self.pool.info)

    def prepare_task(self, task_id: str, task: Task, environment: EnvironmentSpec, run: RunShare) -> PreparedTask:
        assert self.pool.info
        max_context_tokens, logprob_mode = self._resolve_limits(task, self.pool.info)
        date = task.date or datetime.now(UTC).replace(microsecond=0)
        tools = [*environment.schemas, EXTRACT_TOOL_SCHEMA] if task.condense else environment.schemas
        target = SamplingTarget(self._model, self.pool, self._policies.get_gate(run.policy_name))
        config = EpisodeConfig(
            task=task,
            seed=secrets.randbits(48) if task.sampling.seed is None else task.sampling.seed,
            context=task.context or self._settings.context,
            max_context_tokens=max_context_tokens,
            stop_ids=tuple(sorted({*self._model.stop_ids, *task.sampling.stop_token_ids})),
            renderer=PromptRenderer(self._model, tools, task.chat_template_kwargs, date),
            target=target,
            scheduled_group=ScheduledGroup(run),
            summaries=self._create_summary_cache(task.condense, target, date) if task.condense else None,
        )
        group = Group(
            task_id=task_id,
            status="ok",
            tools=tools,
            sampling=task.sampling.model_dump() | {"seed": config.seed, "stop_token_ids": list(config.stop_ids)},
            logprob_mode=logprob_mode,
            context=config.context,
            max_context_tokens=max_context_tokens,
            fingerprint=self.fingerprint,
            date=date.isoformat(),
        )
        return PreparedTask(task, functools.partial(TokenEpisode, config), group, self._model, config.summaries)

    def can_serve(self, policy_name: str) -> bool:
        return self.pool.can_serve(policy_name)

    def get_model_name(self, policy: Policy) -> str | None:
        return policy.model or (self.pool.info.model if self.pool.info else None)

    async def wait_until_idle(self, policy_name: str, abort: bool) -> None:
        await self.pool.wait_until_idle(policy_name, abort)

    def drop_requests(self) -> None:
        self.pool.drop_requests()

    def get_status(self) -> PoolStatus:
        return self.pool.get_status()

    def get_background_loops(self) -> dict[str, BackgroundLoop]:
        loops: dict[str, BackgroundLoop] = {}
        if self._vllm_supervisor:
            loops["the vLLM supervisor"] = functools.partial(self._vllm_supervisor.run, lambda: bool(self.pool.info))
        loops["the engine pool"] = self.pool.run
        if self._condenser_target:
            loops["the condenser's engine pool"] = self._condenser_target.engines.run
        return loops

    async def aclose(self) -> None:
        """The engines disconnect when their pool's loop is cancelled."""

    def _create_summary_cache(self, options: Condense, target: SamplingTarget, date: datetime) -> SummaryCache:
        if options.method == "model":
            return SummaryCache(ModelCondenser(options, self._condenser_target or target, date))
        return SummaryCache(KeywordCondenser(options.ratio))

    def _resolve_limits(self, task: Task, info: EngineInfo) -> tuple[int, LogprobMode]:
        """Return the context limit and the logprob mode of `task` on engines with these properties."""
        tokenizer = self._model.tokenizer
        if any(token >= tokenizer.vocab_size for token in task.sampling.stop_token_ids):
            raise InvalidFieldError("sampling.stop_token_ids", f"the vocabulary has only {tokenizer.vocab_size} tokens")
        try:
            logprob_mode = info.get_logprob_mode(task.sampling)
        except ValueError as error:
            raise InvalidFieldError("sampling", str(error)) from None
        context_length = info.context_length
        if task.hint:
            context_length -= tokenizer.count_tokens(task.hint) + _HINT_OVERHEAD_TOKENS
            if context_length < 2:
                raise InvalidFieldError("hint", f"it fills the engine's whole context of {info.context_length} tokens")
        return min(context_length, task.budget.max_context_tokens or context_length), logprob_mode


def _create_condenser_target(
    settings: Settings, policy_model: ChatModel, throttle: EventLoopThrottle
) -> SamplingTarget | None:
    """Return the target for `condenser_engine`, if that is set. Its gate never closes."""
    if settings.condenser_engine is None:
        return None
    model = ChatModel.load(settings.condenser_model) if settings.condenser_model else policy_model
    condenser_settings = settings.model_copy(update={"model": settings.condenser_model or settings.model})
    engine = create_engine(settings.condenser_engine, condenser_settings, model.tokenizer)
    return SamplingTarget(model, EnginePool([engine], settings, Scheduler(), throttle), PolicyGate(Policy()))
