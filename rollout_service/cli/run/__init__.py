"""The `rollout run` command: its options, and the task defaults that they define."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ...errors import SetupError
from ..options import ServiceOptions, add_service_options


def _file_option(description: str, **kwargs: Any) -> Any:
    return Option(help=description, rich_help_panel="Task file format", **kwargs)


def _task_option(description: str, *flags: str) -> Any:
    return Option(*flags, help=description, rich_help_panel="Task defaults (a row's own fields override these)")


@add_service_options
def run_command(
    options: ServiceOptions,
    tasks: Annotated[
        Path,
        Argument(
            exists=True,
            dir_okay=False,
            help="The task file, in JSON Lines, JSON, CSV, TSV or Parquet format. Each row is one task.",
        ),
    ],
    out: Annotated[Path, Option(dir_okay=False, help="The output file. One JSON group is appended for each task.")],
    url: Annotated[str | None, Option(help="Use the running service at this URL instead of starting one.")] = None,
    policy: Annotated[str, Option(help="With --url, the name of the policy to sample from.")] = "default",
    prune: Annotated[
        bool, Option("--prune", help="Delete the groups in --out that do not match the current rows and options.")
    ] = False,
    pass_reward: Annotated[float, Option(help="The minimum reward that counts as a pass in pass@k.")] = 1.0,
    prompt_column: Annotated[str, _file_option("The name of the column that contains the prompt.")] = "prompt",
    text_column: Annotated[
        list[str] | None,
        _file_option("Read this CSV or TSV column as text instead of as numbers, booleans or JSON (repeatable)."),
    ] = None,
    data_column: Annotated[
        list[str] | None,
        _file_option("Treat this column as data although it has the name of a task field, such as `n` (repeatable)."),
    ] = None,
    encoding: Annotated[str, _file_option("The text encoding of the task file, such as cp1252 or utf-16.")] = "utf-8",
    limit: Annotated[int | None, _file_option("Read only this many rows from the start of the file.", min=1)] = None,
    n: Annotated[
        int | None, _task_option("The number of episodes for each task (the group size).", "-n", "--n")
    ] = None,
    temperature: Annotated[
        float | None, _task_option("The sampling temperature, from 0 to 2. A value of 0 selects greedy decoding.")
    ] = None,
    seed: Annotated[
        int | None,
        _task_option("The random seed for sampling. Identical rows get consecutive seeds, so their samples differ."),
    ] = None,
    max_turns: Annotated[int | None, _task_option("The maximum number of model turns in an episode.")] = None,
    max_turn_tokens: Annotated[int | None, _task_option("The maximum number of tokens sampled in one turn.")] = None,
    max_context_tokens: Annotated[
        int | None, _task_option("The maximum number of tokens in an episode's context, including the prompt.")
    ] = None,
    max_tool_output_tokens: Annotated[
        int | None, _task_option("The maximum number of tokens in one tool result. Longer results are truncated.")
    ] = None,
    task: Annotated[
        str, _task_option("""Set any other task fields as a JSON object, such as '{"sampling": {"top_p": 0.9}}'.""")
    ] = "{}",
) -> None:
    """Run the tasks in a file, write their groups to --out and print a summary.

    Repeating the command runs only the tasks that have no successful group in --out.

    Rows without an `env` use `--env NAME`, or else the only `--env NAME=TARGET`.

    Without --url, the command starts a temporary service on a free port.
    Pass --port or --store to override its port or its temporary store.
    """
    from .job import JobConfig, run_job
    from .task_files import TaskFileOptions

    if prune and limit:
        raise SetupError(f"--prune with --limit {limit} would delete the groups of the later rows; omit one of them")
    if url is None and policy != "default":
        raise SetupError(f"--policy {policy} names a policy of a running service, so it requires --url")
    default_env, options = _extract_default_environment(options)
    task_defaults = _build_task_defaults(
        task,
        {"env": default_env, "n": n, "context": options.provided.get("context")},
        sampling={"temperature": temperature, "seed": seed},
        budget={
            "max_turns": max_turns,
            "max_turn_tokens": max_turn_tokens,
            "max_context_tokens": max_context_tokens,
            "max_tool_output_tokens": max_tool_output_tokens,
        },
    )
    file_options = TaskFileOptions(prompt_column, frozenset(data_column or ()), frozenset(text_column or ()), encoding)
    config = JobConfig(
        task_path=tasks,
        file_options=file_options,
        row_limit=limit,
        task_defaults=task_defaults,
        output_path=out,
        prune=prune,
        policy_name=policy,
        pass_reward=pass_reward,
    )
    raise Exit(run_job(config, options, url))


def _extract_default_environment(options: ServiceOptions) -> tuple[str | None, ServiceOptions]:
    """Return the environment for rows without an `env`, and `options` without any bare `--env NAME`."""
    provided = dict(options.provided)
    values: list[str] = provided.pop("env", [])
    bare_names = [value for value in values if "=" not in value]
    if len(bare_names) > 1:
        raise SetupError(f"--env: only one environment can be the default, but got {' and '.join(bare_names)}")
    registrations = [value for value in values if "=" in value]
    if registrations:
        provided["env"] = registrations
    names = bare_names or [value.partition("=")[0].strip() for value in registrations]
    return names[0] if len(names) == 1 else None, ServiceOptions(provided)


def _build_task_defaults(task_json: str, fields: dict[str, Any], **sections: dict[str, Any]) -> dict[str, Any]:
    """Merge the top-level `fields` and the nested `sections` into `task_json` (from --task), and validate them."""
    from pydantic import ValidationError

    from ...task import Task, format_validation_error

    try:
        defaults = json.loads(task_json)
        if not isinstance(defaults, dict) or "id" in defaults:
            raise ValueError("expected a JSON object of task fields, without an id")
        Task.model_validate({"env": "any"} | defaults)
    except ValidationError as error:
        raise SetupError(f"--task: {format_validation_error(error)}") from None
    except ValueError as error:
        raise SetupError(f"--task: {error}") from None
    defaults |= _remove_none_values(fields)
    for name, values in sections.items():
        defaults[name] = defaults.get(name, {}) | _remove_none_values(values)
    try:
        Task.model_validate({"env": "any"} | defaults)
    except ValidationError as error:
        raise SetupError(f"an option is out of range: {format_validation_error(error)}") from None
    return defaults


def _remove_none_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
