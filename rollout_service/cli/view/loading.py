"""Imports a group file into a store for `rollout view`."""

import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rollout_client import FormatError, Group
from rollout_client.wire import parse_group, read_group_lines

from ...errors import SetupError
from ...store import Store, StoreUnavailableError, policy, tasks

_BATCH_BYTES = 8 * 2**20
_MAX_PRINTED_PROBLEMS = 5


async def import_group_file(store: Store, path: Path) -> tuple[int, set[str]]:
    """Import the groups in `path` into `store` as one run. Return the group count and the groups' fingerprints."""
    run_name = re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:128] or "file"
    group_count = 0
    fingerprints = set[str]()
    problems = list[str]()
    try:
        await store.write(policy.ensure_policy)
        for batch in _read_batches(path, problems):
            await store.write(tasks.import_groups, run_name, batch)
            group_count += len(batch)
            fingerprints |= {group.fingerprint for group in batch if group.fingerprint}
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except OverflowError:
        raise SetupError(f"{path} contains an integer of more than 64 bits, which cannot be stored") from None
    except StoreUnavailableError as error:
        raise SetupError(f"cannot copy {path} into {tempfile.gettempdir()} ({error}); set TMPDIR") from None
    if not group_count:
        cause = problems[0] if problems else f"{path} is empty"
        raise SetupError(f"{cause}; give a file that `rollout run` or `write_groups` wrote")
    for problem in problems[:_MAX_PRINTED_PROBLEMS]:
        print_warning(f"skipped {problem}")
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        print_warning(f"skipped {len(problems) - _MAX_PRINTED_PROBLEMS:,} more lines; `rollout check` lists them")
    return group_count, fingerprints


def _read_batches(path: Path, problems: list[str]) -> Iterator[list[Group]]:
    """Yield the groups in `path` in batches. Append a message to `problems` for each line that is not a group."""
    batch = list[Group]()
    batch_bytes = 0
    for line_number, line in read_group_lines(path):
        try:
            batch.append(parse_group(line))
        except FormatError as error:  # A file that is still being written ends in a partial line.
            problems.append(f"{path}, line {line_number}: {error}")
            continue
        batch_bytes += len(line)
        if batch_bytes > _BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def print_warning(message: str) -> None:
    """Print `message` to standard error, prefixed with the program name."""
    print(f"rollout: {message}", file=sys.stderr)
