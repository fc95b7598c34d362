"""The `rollout export` command."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

from typer import Argument, Exit, Option

from ..errors import SetupError
from .options import API_KEY_HELP

if TYPE_CHECKING:
    from rollout_client import Group

_RETRY_TIMEOUT_S = 10
_PAGE_SIZE = 256


def export_command(
    source: Annotated[str, Argument(help="The group file to export. With --url, this is the name of a run.")],
    out: Annotated[
        Path,
        Option(
            dir_okay=False,
            help="The output file, which must end in .jsonl or .parquet. It is replaced only if the export succeeds.",
        ),
    ],
    url: Annotated[
        str | None, Option(help="The base URL of the service that stores the run. Exporting acknowledges no groups.")
    ] = None,
    api_key: Annotated[str | None, Option(help=API_KEY_HELP)] = None,
    min_reward: Annotated[float | None, Option(help="Export only episodes with at least this reward.")] = None,
    stop_reason: Annotated[
        list[str] | None,
        Option(help="Export only episodes with this stop reason (repeatable).", show_default="answered, done"),
    ] = None,
    tokens: Annotated[
        bool, Option("--tokens", help="Write token ids and loss masks, which the trainer's chat template cannot alter.")
    ] = False,
    messages: Annotated[
        bool, Option("--messages", help="Write one `messages` column instead of `prompt` and `completion`.")
    ] = False,
) -> None:
    """Export episodes as a deduplicated dataset for supervised fine-tuning.

    The exit code is 1 if there are no rows to write.
    """
    from rollout_client import RolloutError
    from rollout_client.sft import COMPLETE_STOP_REASONS, Export
    from rollout_client.sft_files import write_rows
    from rollout_client.types import StopReason

    unknown_reasons = set(stop_reason or ()) - set(get_args(StopReason))
    if unknown_reasons:
        raise SetupError(f"--stop-reason: {min(unknown_reasons)!r} is not one of {', '.join(get_args(StopReason))}")
    if tokens and messages:
        raise SetupError("--tokens and --messages are mutually exclusive; choose one")
    if min_reward is not None and math.isnan(min_reward):
        raise SetupError("--min-reward is NaN; give a number")
    exporter = Export(
        "tokens" if tokens else "messages" if messages else "chat", min_reward, stop_reason or COMPLETE_STOP_REASONS
    )
    try:
        groups = _read_file_groups(Path(source), out) if url is None else _fetch_run_groups(url, source, api_key)
        row_count = write_rows(out, exporter.rows(groups))
    except (RolloutError, OSError) as error:
        raise SetupError(f"{error}; nothing was written") from None
    if row_count:
        print(f"Wrote {row_count} rows of {exporter.episode_count} episodes to {out}.")
    else:
        print("No rows, so nothing was written.")
    for reason, count in exporter.left_out.most_common():
        print(f"Skipped {count} {reason}.")
    if exporter.max_row_tokens:
        print(f"The longest row has {exporter.max_row_tokens} tokens; set the trainer's max_length to at least that.")
    raise Exit(0 if row_count else 1)


def _read_file_groups(path: Path, output_path: Path) -> Iterator["Group"]:
    """Return the groups in `path`, which must not be the same file as `output_path`."""
    from rollout_client import read_groups

    if not path.exists():
        raise SetupError(f"the file {path} does not exist; to export a run of that name, give --url")
    if output_path.exists() and output_path.samefile(path):
        raise SetupError(f"--out is the input file {path}; choose another path")
    return read_groups(path)


def _fetch_run_groups(url: str, run_name: str, api_key: str | None) -> Iterator["Group"]:
    """Yield the groups that the service at `url` currently stores for `run_name`, including acknowledged ones."""
    import httpx

    from rollout_client import Client

    try:
        client = Client(url, run_name, api_key=api_key, patience_s=_RETRY_TIMEOUT_S)
    except (ValueError, httpx.InvalidURL) as error:
        raise SetupError(str(error)) from None
    with client:
        info = client.info()
        for count, description in ((info.expired, "groups have expired"), (info.pending, "tasks are unfinished")):
            if count:
                print(f"rollout: {count} {description}, and are not exported", file=sys.stderr)
        cursor = info.expired
        while cursor < info.cursor:
            page = client.pull(cursor, min(_PAGE_SIZE, info.cursor - cursor), ignore_max_staleness=True)
            yield from page.groups
            cursor = page.cursor
