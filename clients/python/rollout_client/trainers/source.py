"""Builds a task from a dataset row and a trainer's settings."""

import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import RolloutError

_STOP_PARAMETERS = ("stop", "stop_token_ids")
_PENALTY_PARAMETERS = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SAMPLING_PARAMETERS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "top_logprobs", *_PENALTY_PARAMETERS, *_STOP_PARAMETERS}
)


class AdapterError(RolloutError):
    """The adapter cannot provide the training data that the trainer's settings describe."""


def reject_unsupported(conditions: Mapping[str, object]) -> None:
    """Raise one `AdapterError` that lists every condition that is true.

    Args:
        conditions: Maps an error message to a value that is truthy if the error applies.
    """
    messages = [message for message, applies in conditions.items() if applies]
    if messages:
        raise AdapterError("; ".join(messages))


@dataclass(frozen=True)
class TrainerSettings:
    """The task fields that come from the trainer's config. A `budget` limit of None is unset."""

    sampling: Mapping[str, Any]
    budget: Mapping[str, int | None]
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def convert_sampling_parameters(parameters: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
    """Convert an engine's sampling parameters to the `sampling` field of a task.

    Args:
        parameters: The parameters that the trainer would send to its engine. None means unset.
        ignored: Names to omit, because the adapter handles them elsewhere or they do not affect sampling.

    Raises:
        AdapterError: A parameter that tasks do not support has a value other than None or False.
    """
    provided = {name: value for name, value in parameters.items() if value is not None and name not in ignored}
    unsupported = [name for name, value in provided.items() if name not in _SAMPLING_PARAMETERS and value is not False]
    if unsupported:
        assignments = ", ".join(f"{name}={provided[name]!r}" for name in unsupported)
        raise AdapterError(f"unsupported sampling parameters: {assignments}; unset them in the trainer's config")
    return {name: value for name, value in provided.items() if name in _SAMPLING_PARAMETERS}


@dataclass(frozen=True)
class Source:
    """Tells an adapter which service to use, and how to turn a dataset row into a task.

    Attributes:
        url: The URL of the service. The API key is read from ROLLOUT_API_KEY.
        task: Returns the task fields for a dataset row, such as `env` and `args`. `prompt` defaults to the row's.
        tries: The maximum number of attempts per episode. If the last one fails, `AdapterError` is raised.
        run: The prefix of the run names. Each process that reads groups uses a separate run.
        policy: The name of the policy that the runs sample from, and whose version the adapter sets.
    """

    url: str
    task: Callable[[dict[str, Any]], Mapping[str, Any]] = lambda row: {}
    tries: int = 3
    run: str = "train"
    policy: str = "default"

    def __post_init__(self) -> None:
        if not callable(self.task):
            raise TypeError(f"task must be a function from a dataset row to task fields, got {self.task!r}")
        if self.tries < 1:
            raise ValueError(f"tries must be at least 1, got {self.tries}")

    def make_run_name(self) -> str:
        """Return a unique run name that starts with `run`."""
        return f"{self.run}-{uuid.uuid4().hex[:12]}"

    def build_task(self, row: Mapping[str, Any], settings: TrainerSettings) -> dict[str, Any]:
        """Return the task for the dataset row `row`, merged with the trainer's `settings`, without `n` and `id`.

        Stop strings and stop tokens from both are combined. If both set a budget limit, the smaller one applies.

        Raises:
            AdapterError: The `task` function sets a field that the trainer or the adapter controls.
        """
        task = {"prompt": row.get("prompt"), **self.task(dict(row))}
        row_sampling = task.get("sampling") or {}
        reserved_names = sorted(row_sampling.keys() - {"logprobs", *_STOP_PARAMETERS})
        reserved_fields = ", ".join(f"sampling.{name}" for name in reserved_names)
        reject_unsupported(
            {
                "Source.task cannot set n: the trainer's config sets the group size": "n" in task,
                "Source.task cannot set id, because rows repeat: put the row's id in metadata": "id" in task,
                f"Source.task cannot set {reserved_fields}: set that in the trainer's config": reserved_names,
            }
        )
        return task | {
            "sampling": _merge_sampling(settings.sampling, row_sampling),
            "budget": _merge_budgets(settings.budget, task.get("budget") or {}),
            "chat_template_kwargs": {**settings.chat_template_kwargs, **(task.get("chat_template_kwargs") or {})},
        }


def _merge_sampling(trainer_sampling: Mapping[str, Any], row_sampling: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {**trainer_sampling, **row_sampling}
    for name in sampling.keys() & _STOP_PARAMETERS:
        stops = _get_stop_list(trainer_sampling, name) + _get_stop_list(row_sampling, name)
        sampling[name] = list(dict.fromkeys(stops))
    return sampling


def _get_stop_list(sampling: Mapping[str, Any], name: str) -> list[Any]:
    value = sampling.get(name) or []
    return [value] if isinstance(value, str) else list(value)


def _merge_budgets(trainer_budget: Mapping[str, int | None], row_budget: Mapping[str, Any]) -> dict[str, Any]:
    budget = dict(row_budget)
    for name, limit in trainer_budget.items():
        if limit is not None:
            budget[name] = limit if budget.get(name) is None else min(limit, budget[name])
    return budget
