"""A custom SkyRL-Gym environment that echoes each action."""

from pathlib import Path

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput


class ParrotEnvironment(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.config = env_config
        self.extras = extras

    def init(self, prompt):
        return [{"role": "system", "content": self.config.rules}, *prompt], {}

    def step(self, action):
        if action == "break":
            raise ConnectionError("the backend is gone")
        self.turns += 1
        observations = [] if action == "hush" else [{"role": "user", "content": text} for text in ("Heard:", action)]
        done = self.turns == self.extras["max_turns"]
        return BaseTextEnvStepOutput(
            observations=[] if done else observations,
            reward=0.5,
            done=done,
            metadata={},
            postprocessed_action="Rewritten.",
        )

    def close(self):
        with Path(self.config.close_log).open("a") as close_log:
            close_log.write("x")


if "parrot" not in skyrl_gym.registry:
    skyrl_gym.register("parrot", ParrotEnvironment)
