"""Config conversion and validation for both of TRL's GRPO trainers."""

from collections.abc import Mapping
from typing import Any

from .source import TrainerSettings, convert_sampling_parameters, reject_unsupported

TRAINER_TOOLS_ERROR = (
    "the service runs the tools: unset tools and environment_factory, and pass the class to the service with --env"
)
_CONFIG_SAMPLING_PARAMETERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# The values that leave the sampling distribution unchanged.
_NEUTRAL_VALUES = {"top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def convert_trl_config(config: Any, length_limit_name: str, extra_sampling: Mapping[str, Any]) -> TrainerSettings:
    """Return the task settings that a TRL config describes.

    Args:
        config: A `GRPOConfig` or an `AsyncGRPOConfig`.
        length_limit_name: The budget field that `config.max_completion_length` maps to.
        extra_sampling: Sampling parameters that extend or override those of `config`.

    Raises:
        AdapterError: TRL could not recompute the logprobs of episodes sampled with these parameters.
    """
    parameters = {name: getattr(config, name, None) for name in _CONFIG_SAMPLING_PARAMETERS}
    sampling = convert_sampling_parameters(parameters | dict(extra_sampling))
    non_neutral_names = [name for name, value in _NEUTRAL_VALUES.items() if sampling.get(name, value) != value]
    if sampling.get("top_k", 0) > 0:
        non_neutral_names.append("top_k")
    reject_unsupported(
        {
            f"TRL cannot recompute the logprobs of episodes sampled with {', '.join(non_neutral_names)}, "
            "because the service does not record candidate sets: unset these parameters": non_neutral_names,
            f"TRL computes logprobs at its own temperature ({config.temperature}): "
            f"remove temperature={sampling['temperature']} from generation_kwargs": (
                sampling["temperature"] != config.temperature
            ),
        }
    )
    max_iterations = config.max_tool_calling_iterations
    budget = {
        length_limit_name: config.max_completion_length,
        "max_turns": None if max_iterations is None else max_iterations + 1,
    }
    return TrainerSettings(sampling, budget, config.chat_template_kwargs or {})


def reject_images(row: Mapping[str, Any]) -> None:
    """Raise `AdapterError` if the dataset row `row` has an image."""
    has_images = row.get("image") is not None or row.get("images")
    reject_unsupported({"the service supports text only, but a dataset row has image or images": has_images})
