"""The `skyrl` adapter, which runs a SkyRL-Gym environment with one step per assistant message."""

import copy
import importlib
import importlib.util
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rollout_client.types import Message

from ...errors import SetupError
from ...settings import EnvSettings
from ..loading import load_target
from ..protocol import Feedback

# Do not import skyrl_gym here: every service imports this module at startup, and skyrl_gym imports pandas.
if importlib.util.find_spec("skyrl_gym") is None:
    raise SetupError("SkyRL-Gym environments need skyrl_gym: install the `skyrl` extra")

_import_lock = threading.Lock()


class SkyRLGym:
    """Wraps the SkyRL-Gym environment `id`.

    This is a class and not an async context manager like the other adapters, so that its instances can be isolated.
    """

    def __init__(
        self,
        id: str,
        config: dict[str, Any] | None = None,
        extras: dict[str, Any] | None = None,
        imports: Sequence[str] = (),
        inline: bool = False,
    ) -> None:
        with _import_lock:  # Instances are constructed in separate threads.
            self._create_env = _load_env_factory(id, [imports] if isinstance(imports, str) else imports)
        self._config = config or {}
        self._extras = extras or {}
        self._inline = inline
        self.env: Any = None
        self.is_done = False

    @classmethod
    def _for_settings(cls, settings: EnvSettings) -> type:
        if "id" not in settings.options:
            raise SetupError("options.id must name a SkyRL-Gym environment")
        cls(**settings.options)  # Detect an invalid id at startup, not in the first episode.
        return cls

    def reset(self, /, prompt: str | list[Message], **extras: Any) -> list[Message]:
        """Create the environment with the task's args as `extras`, and return its initial messages for `prompt`."""
        from omegaconf import OmegaConf

        extras = {name: value for name, value in extras.items() if value is not None}  # Empty cells keep the defaults.
        self.env = self._create_env(
            env_config=OmegaConf.create(self._config), extras=copy.deepcopy(self._extras) | extras
        )
        messages, _ = self.env.init([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        return list(messages)

    def respond(self, message: str, sampled_text: str) -> Feedback:
        """Step the environment with `sampled_text`, which includes the reasoning that format graders check.

        The step's `postprocessed_action` is ignored, because the model did not sample it.
        """
        step = self.env.step(sampled_text)
        self.is_done = bool(step["done"])
        text = "\n\n".join(observation["content"] for observation in step["observations"] or [])
        # Return even an empty text until the environment is done, because None would end the episode.
        return Feedback(None if self.is_done and not text else text, float(step["reward"]), self._inline)

    async def get_reward(self) -> float:
        """Return 0, since steps carry the rewards. An episode truncated before any step then counts in the baseline."""
        return 0.0

    def close(self) -> None:
        if self.env is not None:
            self.env.close()


def _load_env_factory(id: str, imports: Sequence[str]) -> Callable[..., Any]:
    """Import `imports`, and return the constructor for `id`: a registered name, FILE.py:Class or module:Class."""
    import skyrl_gym  # type: ignore[import-untyped]

    for module in imports:
        importlib.import_module(module)
    if id in skyrl_gym.registry:
        return partial(skyrl_gym.make, id)
    if ":" not in id:
        registered_ids = ", ".join(sorted(skyrl_gym.registry))
        raise SetupError(f"options.id: {id!r} must be FILE.py:Class, module:Class, or one of {registered_ids}")
    return partial(load_target("skyrl", EnvSettings(target=id)))
