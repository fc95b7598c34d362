"""Condenses with a model. Each summary is a separate one-turn episode, whose tokens are discarded."""

import contextlib
from dataclasses import replace
from datetime import datetime

from ...chat import PromptRenderer
from ...engines.scheduler import RunShare, ScheduledGroup
from ...errors import EpisodeError
from ...runtime.deadline import Deadline
from ...task import Budget, ChatMessage, Condense, Sampling, Task
from ..config import EpisodeConfig, SamplingTarget
from ..conversation import ConversationState, PendingMessage
from ..token_episode import PolicyRollbackError, TokenEpisode

_INSTRUCTION = (
    "{passage}\n\n---\nSummarise the text above in at most {word_count} words, in its own language. "
    "Keep names and numbers exactly. Above all, keep whatever helps with this: {question}"
)
_WORDS_PER_TOKEN = 0.75


class ModelCondenser:
    """Summarises passages by greedy sampling from `target`. The chat template sees `date` as the current time."""

    def __init__(self, options: Condense, target: SamplingTarget, date: datetime) -> None:
        self._options = options
        self._config = EpisodeConfig(
            task=Task(
                prompt=[ChatMessage(role="user")],
                sampling=Sampling(temperature=0.0),
                budget=Budget(max_turn_tokens=options.summary_tokens),
            ),
            seed=0,
            context="append",
            max_context_tokens=0,  # Known once an engine has connected.
            stop_ids=tuple(target.model.stop_ids),
            renderer=PromptRenderer(target.model, [], {"enable_thinking": False}, date),
            target=target,
            scheduled_group=ScheduledGroup(RunShare(policy_name=target.gate.policy.name)),
        )

    async def summarise(self, passage: str, question: str) -> str | None:
        """Return a summary of `passage` that keeps what is relevant to `question`, or None if it was truncated."""
        model, engines, _ = self._config.target
        await engines.available.wait()
        assert engines.info
        config = replace(self._config, max_context_tokens=engines.info.context_length)
        word_count = max(10, int(model.tokenizer.count_tokens(passage) * self._options.ratio * _WORDS_PER_TOKEN))
        content = _INSTRUCTION.format(passage=passage, word_count=word_count, question=question)
        pending = [PendingMessage({"role": "user", "content": content})]
        try:
            with contextlib.closing(TokenEpisode(config, 0, Deadline(0), is_urgent=True)) as episode:
                result = await episode.step(ConversationState(config.renderer.tools), pending)
        except PolicyRollbackError:
            return await self.summarise(passage, question)
        except EpisodeError as error:
            raise EpisodeError("condenser", str(error)) from None
        return None if result.truncation_reason else result.completion.content.strip()
