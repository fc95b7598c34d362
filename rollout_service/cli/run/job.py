"""The steps of `rollout run`: read the tasks, skip the completed ones, run the rest and print a summary."""

import asyncio
import contextlib
import functools
import itertools
import logging
import signal
import tempfile
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from rollout_client import Group, RolloutError

from ...errors import SetupError
from ..options import ServiceOptions
from .output_file import OutputFile
from .provenance import Provenance, fetch_provenance
from .submission import run_batches, validate_tasks
from .summary import JobSummary
from .task_files import FileTask, TaskFileOptions, make_tasks, read_rows

log = logging.getLogger(__name__)
_INTERRUPTED_EXIT_CODE = 130


@dataclass(frozen=True)
class JobConfig:
    """The arguments of one `rollout run`, except for the service options."""

    task_path: Path
    file_options: TaskFileOptions
    row_limit: int | None
    task_defaults: dict[str, Any]
    output_path: Path
    prune: bool
    policy_name: str
    pass_reward: float


def run_job(config: JobConfig, options: ServiceOptions, url: str | None) -> int:
    """Run the job on the service at `url`, or on a temporary service if `url` is None. Return the exit code."""
    logging.basicConfig(format="rollout: %(message)s")
    if url is not None:
        _validate_remote_options(options, url)
    try:
        with contextlib.ExitStack() as stack:
            tasks = _read_tasks(config)
            settings = None
            if url is None:
                from .local_service import (
                    get_local_provenance,
                    has_external_engine,
                    load_local_settings,
                    run_on_local_service,
                )

                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="rollout-"))
                settings = load_local_settings(options, directory, config.task_defaults.get("env"))
            summary = JobSummary(len(tasks), config.pass_reward)
            output = OutputFile(config.output_path, settings.model if settings else None)
            stack.callback(output.close)
            remaining_tasks = _find_remaining_tasks(tasks, output, summary, config)

            run_tasks = functools.partial(_run_tasks, remaining_tasks, output, summary, config)
            if settings:
                provenance = get_local_provenance(settings, tasks)
                interrupted = False
                if remaining_tasks or has_external_engine(settings):
                    interrupted = run_on_local_service(settings, provenance, run_tasks)
                else:
                    output.set_provenance(provenance)
                    output.compact(config.prune)
            else:
                interrupted = asyncio.run(_run_until_signal(run_tasks(str(url), options.provided.get("api_key"), None)))
    except (RolloutError, OSError) as error:
        raise SetupError(
            f"{error}; finished groups are saved in {config.output_path}, so repeat the command to resume"
        ) from None
    print("\n".join(summary.format_lines()), flush=True)
    if summary.unfinished_count:
        print(f"Repeat the command to run the {summary.unfinished_count} tasks that have no ok group.")
    return _INTERRUPTED_EXIT_CODE if interrupted else int(summary.unfinished_count > 0)


def _read_tasks(config: JobConfig) -> list[FileTask]:
    if config.output_path.exists() and config.output_path.samefile(config.task_path):
        raise SetupError(f"--out is the task file {config.task_path}; choose another path")
    rows = itertools.islice(read_rows(config.task_path, config.file_options), config.row_limit)
    tasks = make_tasks(rows, config.file_options, config.task_defaults)
    if not tasks:
        raise SetupError(f"{config.task_path} has no rows (a CSV file starts with a header, such as `prompt,answer`)")
    return tasks


def _find_remaining_tasks(
    tasks: list[FileTask], output: OutputFile, summary: JobSummary, config: JobConfig
) -> list[FileTask]:
    """Return the `tasks` that have no ok group in `output`, and add the groups of the others to `summary`."""
    completed_keys = output.scan_groups({task.key for task in tasks}, summary.add_group)
    if completed_keys:
        log.warning("%d of %d tasks are already in %s", len(completed_keys), len(tasks), config.output_path)
    if output.unmatched_count and not config.prune:
        log.warning(
            "%d groups in %s belong to other rows or options: they are retained but not counted; --prune deletes them",
            output.unmatched_count,
            config.output_path,
        )
    return [task for task in tasks if task.key not in completed_keys]


def _validate_remote_options(options: ServiceOptions, url: str) -> None:
    """Raise `SetupError` if `url` is invalid, or if `options` has an option that only a local service can apply."""
    try:
        is_http_url = httpx.URL(url).scheme in ("http", "https")
    except httpx.InvalidURL:
        is_http_url = False
    if not is_http_url:
        raise SetupError(f"--url: expected http://HOST:PORT, but got {url!r}")
    # `config` is allowed because it may come from a ROLLOUT_CONFIG that is set for the service.
    unsupported = sorted(options.provided.keys() - {"api_key", "context", "config"})
    if unsupported:
        flag = "env NAME=TARGET" if unsupported[0] == "env" else unsupported[0].replace("_", "-")
        raise SetupError(f"--{flag} cannot configure the running service at --url; pass it to `rollout serve`")


async def _run_tasks(
    tasks: list[FileTask],
    output: OutputFile,
    summary: JobSummary,
    config: JobConfig,
    url: str,
    api_key: str | None,
    provenance: Provenance | None,
) -> None:
    """Validate and run `tasks` on the service at `url`, adding each group to `output` and `summary`.

    If `provenance` is None, the service is asked for it.
    """
    output.set_provenance(provenance or await fetch_provenance(url, api_key, config.policy_name))
    batches = await validate_tasks(url, api_key, tasks) if tasks else []
    output.compact(config.prune)
    if not tasks:
        return
    columns = [*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()]
    with Progress(*columns, console=Console(stderr=True)) as progress:
        progress_bar = progress.add_task("Tasks", total=len(tasks))

        def record_group(task: FileTask, group: Group) -> None:
            output.append_group(task.key, group)
            summary.add_group(group, task.body.get("n", 1))
            progress.advance(progress_bar)

        await run_batches(url, api_key, config.policy_name, batches, record_group)


async def _run_until_signal(coroutine: Coroutine[Any, Any, None]) -> bool:
    """Run `coroutine` and return whether a signal cancelled it. A second signal also cancels its cleanup."""
    task = asyncio.create_task(coroutine)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return task.cancelled()
