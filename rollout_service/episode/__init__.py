"""One episode: its turns, its budgets, and the tool loop that drives them.

A turn is sampled in `TokenEpisode._run_turn`, which `Episode.step` calls.
"""

from .base import Episode, TurnOptions, TurnResult
from .config import EpisodeConfig, SamplingTarget
from .token_episode import PolicyRollbackError, TokenEpisode
from .tool_loop import EpisodeDriver, run_episode, run_tool_loop

__all__ = [
    "Episode",
    "EpisodeConfig",
    "EpisodeDriver",
    "PolicyRollbackError",
    "SamplingTarget",
    "TokenEpisode",
    "TurnOptions",
    "TurnResult",
    "run_episode",
    "run_tool_loop",
]
