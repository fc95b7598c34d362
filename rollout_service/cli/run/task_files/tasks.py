"""Converts rows to tasks. A task's key depends on its content, not on its position in the file."""

import difflib
import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from pydantic import ValidationError

from ....errors import SetupError
from ....task import Task, format_validation_error
from .row import TaskFileOptions, TaskRow

log = logging.getLogger(__name__)
_OBJECT_FIELDS = ("args", "sampling", "budget", "chat_template_kwargs", "metadata")
_MAX_ROW_ID_LENGTH = 200  # Allows a key to be appended within the length limit of a task id.


@dataclass(frozen=True, slots=True)
class FileTask:
    """A validated task and the location of its row in the task file."""

    location: str
    key: str
    """The task's digest, followed by its occurrence number among identical tasks."""
    body: dict[str, Any]
    """The task in the format of the HTTP API."""


def make_tasks(rows: Iterable[TaskRow], options: TaskFileOptions, defaults: dict[str, Any]) -> list[FileTask]:
    """Convert `rows` to validated tasks. `defaults` provides the task fields that a row does not set."""
    tasks = list[FileTask]()
    default_env_tasks = list[FileTask]()
    digest_counts = Counter[str]()
    for row in rows:
        try:
            body = _build_task_body(row.values, options, defaults)
            digest = _compute_digest(body)
            if row.text_overrides:
                body = _build_task_body(row.values | row.text_overrides, options, defaults)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{row.location}: {error}") from None
        if body.get("env"):  # Reward functions get every column, as in TRL.
            empty_columns = [
                name for name in row.empty_columns if name != options.prompt_column and not options.is_task_field(name)
            ]
            body["args"] = dict.fromkeys(empty_columns) | body["args"]
        seed = body.get("sampling", {}).get("seed")
        if seed is not None and seed == defaults.get("sampling", {}).get("seed"):
            # Identical rows with the same seed would produce identical samples.
            body["sampling"] = body["sampling"] | {"seed": seed + digest_counts[digest]}
        digest_counts[digest] += 1
        tasks.append(FileTask(row.location, f"{digest}-{digest_counts[digest]}", body))
        if not row.values.get("env"):
            default_env_tasks.append(tasks[-1])
    _make_ids_unique(tasks)
    _validate_prompts(default_env_tasks)
    return tasks


def _build_task_body(values: dict[str, Any], options: TaskFileOptions, defaults: dict[str, Any]) -> dict[str, Any]:
    """Build a task from a row's `values`. Data columns go to `args`, or to `metadata` if the task has no `env`."""
    fields, data = _split_fields_and_data(values, options)
    is_full_task = not data and "metadata" in fields
    body = (
        defaults
        | fields
        | {name: defaults[name] | fields[name] for name in _OBJECT_FIELDS if name in defaults and name in fields}
    )
    if not body.get("prompt") and not body.get("env"):
        hint = "add a prompt, name its column with --prompt-column, or pass an --env that supplies one"
        raise ValueError(f"{_format_missing_prompt(values, options)}; {hint}")
    labels = {}
    if "id" in body:
        labels = {} if is_full_task else {"id": body["id"]}
        body["id"] = str(body["id"])
    reward_model = data.get("reward_model")
    if isinstance(reward_model, dict) and "ground_truth" in reward_model:  # verl's dataset format.
        ground_truth = reward_model["ground_truth"]
        # verl's search datasets nest the accepted answers under `target`.
        data.setdefault(
            "answer",
            ground_truth["target"] if isinstance(ground_truth, dict) and "target" in ground_truth else ground_truth,
        )
        labels |= {name: data[name] for name in ("data_source", "extra_info") if name in data}
    destination = "args" if body.get("env") else "metadata"
    duplicates = sorted(data.keys() & fields.get(destination, {}).keys())
    if duplicates:
        raise ValueError(f"{duplicates[0]!r} is both a column and a key of {destination}; remove one")
    body[destination] = body.get(destination, {}) | data
    body["metadata"] = labels | body.get("metadata", {})
    return body


def _split_fields_and_data(values: dict[str, Any], options: TaskFileOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a row's `values` into task fields and data columns."""
    data = dict(values)
    prompt = data.pop(options.prompt_column, None)
    if options.prompt_column != "prompt" and not prompt:
        raise ValueError(f"{_format_missing_prompt(values, options)}; add a prompt, or correct --prompt-column")
    field_names = {name for name in data if options.is_task_field(name)} - {"prompt"}
    # Datasets often have data columns named `context` or `date`.
    if data.keys() - field_names or options.prompt_column != "prompt":
        field_names -= {"date"} if data.get("context") in ("append", "rerender") else {"date", "context"}
    fields = {name: value for name in field_names if (value := data.pop(name)) is not None}
    for name in _OBJECT_FIELDS:
        if not isinstance(fields.get(name, {}), dict):
            raise ValueError(
                f"{name}: {fields[name]!r:.60} must be a JSON object; if it is data, pass --data-column {name}"
            )
    for name, value in data.items():
        suggestion = _find_similar_field(name) if isinstance(value, dict) and name not in options.data_columns else None
        if suggestion:
            raise ValueError(f"{name}: unknown field; write {suggestion}, or pass --data-column {name}")
    return fields | ({} if prompt is None else {"prompt": prompt}), data


def _format_missing_prompt(values: dict[str, Any], options: TaskFileOptions) -> str:
    return f"no prompt in {options.prompt_column!r} (the row has: {', '.join(values) or 'nothing':.200})"


@functools.lru_cache(1024)
def _find_similar_field(name: str) -> str | None:
    """Return the object-valued task field that `name` is probably a misspelling of, if any."""
    return next(iter(difflib.get_close_matches(name.lower(), _OBJECT_FIELDS, 1, 0.8)), None)


def _compute_digest(body: dict[str, Any]) -> str:
    """Validate `body` and return its digest. A field set to its default has the same digest as an omitted field."""
    try:
        task = Task.model_validate(body | {"id": None})
    except ValidationError as error:
        field_name = str(next(iter(error.errors()[0]["loc"]), ""))
        hint = (
            f"; if the column is data, pass --data-column {field_name}"
            if field_name in ("n", "context", "date")
            else ""
        )
        raise ValueError(format_validation_error(error) + hint) from None
    content = task.model_dump(mode="json", exclude_defaults=True) | {"id": body.get("id")}
    return hashlib.blake2b(msgspec.json.encode(content, order="sorted"), digest_size=12).hexdigest()


def _make_ids_unique(tasks: list[FileTask]) -> None:
    """Replace each missing or invalid id in `tasks` with the task's key, and append the key to duplicate ids."""
    id_counts = Counter(task.body.get("id") for task in tasks)
    for task in tasks:
        row_id = task.body.get("id")
        if not row_id or len(row_id) > _MAX_ROW_ID_LENGTH or not row_id.isprintable():
            task.body["id"] = task.key
        elif id_counts[row_id] > 1:
            task.body["id"] = f"{row_id}#{task.key}"


def _validate_prompts(tasks: list[FileTask]) -> None:
    """Reject `tasks` of the default environment if only some have a prompt, which is usually a mistake."""
    without_prompt = [task for task in tasks if not task.body.get("prompt")]
    if 0 < len(without_prompt) < len(tasks):
        hint = "add a prompt, remove the row, or give the row an env that supplies one"
        raise SetupError(f"{without_prompt[0].location}: no prompt, although other rows have one; {hint}")
    if without_prompt:
        log.warning("no row has a prompt, so the environment must supply it; if a column does, pass --prompt-column")
