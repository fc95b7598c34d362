"""Builds batches of `ok` groups from an iterator of dataset rows, without I/O.

A row is open from when it is drawn until its group is in a batch or is dropped permanently. A checkpoint records only
which rows are open. A restore runs those rows again under new task ids, so it needs no stored group and prevents none
from expiring.
"""

import itertools
import logging
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from ._requests.flows import LONG_POLL_S, Flow, RequestFlows, StreamFlow
from .bodies import TaskInput, make_task_dict, validate_list
from .errors import BatchError, ServiceError
from .types import Group, GroupStatus, RunInfo, Segment

logger = logging.getLogger("rollout_client")
_TASK_ID_PREFIX = "batches-"
_DEFAULT_OUTSTANDING_BATCHES = 4
_MAX_PAGE_SIZE = 10_000
_NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class BatchShard:
    """One rank's part of a `Batch`. Every field but `groups` describes the whole batch, and is equal on all ranks."""

    groups: list[Group]
    """Empty if the batch has fewer groups than there are ranks."""
    dropped: dict[GroupStatus, int]
    checkpoint: dict[str, Any]
    trained_token_count: int
    """The number of tokens in the loss masks of all ranks, by which a token-level loss is normalized."""


@dataclass(frozen=True)
class Batch:
    """The groups of one training step, with the checkpoint to resume from after it."""

    groups: list[Group]
    """All have the status `ok`. Only the last batch can have fewer groups than requested."""
    dropped: dict[GroupStatus, int]
    """The number of groups that were dropped while this batch was filled, by status."""
    checkpoint: dict[str, Any]
    """JSON-serializable. Save it with the weights that were trained on this batch."""

    def split(self, shard_count: int) -> list[BatchShard]:
        """Return `shard_count` shards of whole groups, with similar token counts. Their sizes differ by at most one."""
        _validate_count("shard_count", shard_count, minimum=1)
        shard_groups: list[list[Group]] = [[] for _ in range(shard_count)]
        token_counts = [0] * shard_count
        trained_token_count = 0
        for group in sorted(self.groups, key=_count_tokens, reverse=True):
            index = min(range(shard_count), key=lambda index: (len(shard_groups[index]), token_counts[index]))
            shard_groups[index].append(group)
            token_counts[index] += _count_tokens(group)
            trained_token_count += sum(int(segment.loss_mask.sum()) for segment in _get_ok_segments(group))
        return [BatchShard(groups, self.dropped, self.checkpoint, trained_token_count) for groups in shard_groups]


class _BatchCheckpoint(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of `Batch.checkpoint`: the number of rows drawn, and the indexes of those that are open."""

    drawn: _NonNegativeInt
    open: list[_NonNegativeInt]


@dataclass(frozen=True)
class _OpenRow:
    """A dataset row that still needs a group. `retry_count` is the number of its groups that went stale."""

    index: int
    task: dict[str, Any]
    retry_count: int = 0


class BatchBuilder:
    """Implements `Client.batches`, which documents the parameters. `batch_size` is its `groups`."""

    def __init__(
        self,
        flows: RequestFlows,
        tasks: Iterable[TaskInput],
        batch_size: int,
        checkpoint: Mapping[str, Any] | None,
        max_outstanding: int | None,
        max_dropped: int | None,
    ) -> None:
        validate_list(tasks, "tasks")
        _validate_count("groups", batch_size, minimum=1)
        if max_outstanding is not None:
            _validate_count("max_outstanding", max_outstanding, minimum=batch_size)
        if max_dropped is not None:
            _validate_count("max_dropped", max_dropped, minimum=1)
        self._flows = flows
        self._tasks = iter(tasks)
        self._batch_size = batch_size
        self._max_outstanding = max_outstanding
        self._max_dropped = max_dropped
        self._initial_checkpoint = _BatchCheckpoint(0, []) if checkpoint is None else _parse_checkpoint(checkpoint)
        self._task_id_prefix = ""
        self._drawn_count = self._initial_checkpoint.drawn
        self._waiting_rows: list[_OpenRow] = []
        self._submitted_rows: dict[str, _OpenRow] = {}
        self._last_dropped_group: Group | None = None
        self._consecutive_drops: Counter[GroupStatus] = Counter()
        self._has_warned_of_foreign_tasks = False

    def stream_batches(self) -> StreamFlow[Batch]:
        """Take over the run, and yield batches until the rows are exhausted."""
        self._restore_checkpoint()
        run = yield from self._take_over_run()
        # If two builders use one run, the later one has the greater prefix.
        self._task_id_prefix = f"{_TASK_ID_PREFIX}{run.submitted:012}-{uuid.uuid4().hex[:8]}-"
        cursor = run.acked
        has_trained = self._drawn_count > 0
        while True:
            groups: list[Group] = []
            dropped: Counter[GroupStatus] = Counter()
            # No task is submitted between the last read and the yield: it would start on weights about to be replaced.
            while len(groups) < self._batch_size:
                missing_count = self._batch_size - len(groups)
                yield from self._submit_rows(self._get_outstanding_limit(run) - len(groups), missing_count)
                if not self._submitted_rows:
                    break
                # Read no more than the batch needs: a group buffered for the next batch could go stale undetected.
                page = yield from self._flows.pull_page(cursor, min(missing_count, _MAX_PAGE_SIZE), LONG_POLL_S)
                for group in filter(self._check_ownership, page.groups):
                    self._record_group(group)
                    if group.status == "ok":
                        groups.append(group)
                    else:
                        dropped[group.status] += 1
                if page.groups:  # Ack immediately, because unacked groups count toward max_ahead.
                    cursor = page.cursor
                    run = yield from self._flows.ack_groups(cursor)
                if self._consecutive_drops.total() >= self._get_drop_limit(run):
                    raise BatchError(f"{self._describe_drops()}; if that is expected, raise max_dropped")
            if not groups:
                break
            has_trained = True
            yield Batch(groups, dict(dropped), self._create_checkpoint())
        if dropped and not has_trained:
            raise BatchError(f"the tasks ended without one ok group: {self._describe_drops()}")
        if dropped:
            logger.warning("after the last batch, %s", self._describe_drops())

    def _restore_checkpoint(self) -> None:
        """Skip the rows that the checkpoint has drawn, and queue those that were open."""
        drawn_count = self._initial_checkpoint.drawn
        open_indexes = set(self._initial_checkpoint.open)
        row_count = 0
        for index, task in enumerate(itertools.islice(self._tasks, drawn_count)):
            row_count += 1
            if index in open_indexes:
                self._waiting_rows.append(_create_row(index, task))
        if row_count < drawn_count:
            raise BatchError(
                f"the checkpoint has drawn {drawn_count} tasks, but there are only {row_count}; "
                "pass the same tasks as before, from their start"
            )

    def _take_over_run(self) -> Flow[RunInfo]:
        """Cancel and ack the work of an earlier reader, which would use engine capacity and count toward max_ahead."""
        run = yield from self._flows.configure_run({})
        self._flows.set_default_run_id(run.run_id)
        if run.submitted == run.acked:
            return run
        # If `run_id` belongs to another run, this ack is rejected before any task is cancelled.
        yield from self._flows.ack_groups(run.acked)
        message = "batches() takes over run %r: it cancels %d unfinished tasks and acks %d unread groups"
        logger.warning(message, run.name, run.pending, run.cursor - run.acked)
        yield from self._flows.cancel_tasks(None)
        run = yield from self._flows.get_run_info()
        return (yield from self._flows.ack_groups(run.cursor))

    def _get_outstanding_limit(self, run: RunInfo) -> int:
        """Return the maximum number of outstanding tasks, including those of the batch that is being filled."""
        if self._max_outstanding is not None:
            return self._max_outstanding
        if run.max_ahead is None:
            limit = _DEFAULT_OUTSTANDING_BATCHES * self._batch_size
        else:
            limit = self._batch_size + run.max_ahead
        if run.max_staleness is None:
            return limit
        # With one policy version per batch, a task that starts further ahead is stale by the time it is read.
        return min(limit, (run.max_staleness + 1) * self._batch_size)

    def _get_drop_limit(self, run: RunInfo) -> int:
        return self._max_dropped or max(256, 4 * self._get_outstanding_limit(run))

    def _get_open_rows(self) -> list[_OpenRow]:
        return [*self._waiting_rows, *self._submitted_rows.values()]

    def _submit_rows(self, submitted_limit: int, missing_count: int) -> Flow[None]:
        """Submit waiting rows, then new ones, until `submitted_limit` rows are submitted.

        While a stale row is retried, new rows are drawn only for the `missing_count` groups that the current batch
        lacks, because further batches would make that row stale again.
        """
        is_retrying = any(row.retry_count for row in self._get_open_rows())
        free_slots = max(0, submitted_limit - len(self._submitted_rows))
        rows = self._waiting_rows[:free_slots]
        self._waiting_rows = self._waiting_rows[free_slots:]
        if is_retrying:
            free_slots = missing_count - len(self._submitted_rows)
        for task in itertools.islice(self._tasks, max(0, free_slots - len(rows))):
            rows.append(_create_row(self._drawn_count, task))
            self._drawn_count += 1
        if not rows:
            return
        rows_by_task_id = {f"{self._task_id_prefix}{row.index}-{row.retry_count}": row for row in rows}
        try:
            yield from self._flows.submit_tasks([row.task | {"id": id_} for id_, row in rows_by_task_id.items()])
        except (ServiceError, TypeError, ValueError) as error:
            error.add_note(f"`tasks` in this error are the rows at these indexes: {[row.index for row in rows]}")
            raise
        self._submitted_rows |= rows_by_task_id

    def _check_ownership(self, group: Group) -> bool:
        """Return whether this builder submitted the task of `group`. Raises `BatchError` if a later builder did."""
        if group.task_id in self._submitted_rows:
            return True
        if group.task_id.startswith(_TASK_ID_PREFIX) and group.task_id > self._task_id_prefix:
            raise BatchError(f"another batches() call is using run {self._flows.run!r}; use a separate run for each")
        if not self._has_warned_of_foreign_tasks:
            self._has_warned_of_foreign_tasks = True
            message = "batches() acks and skips other tasks of run %r, such as %r; submit them to a separate run"
            logger.warning(message, self._flows.run, group.task_id)
        return False

    def _record_group(self, group: Group) -> None:
        """Close the row of `group`, or queue it again if the group is stale."""
        if group.tokenless:
            raise BatchError("this service runs its episodes on a chat API, so they have no tokens to train on")
        row = self._submitted_rows.pop(group.task_id)
        if group.status == "ok":
            self._consecutive_drops.clear()
            return
        self._consecutive_drops[group.status] += 1
        self._last_dropped_group = group
        if group.status == "stale":  # Dropping the row would bias training against long episodes.
            self._waiting_rows.append(_OpenRow(row.index, row.task, row.retry_count + 1))

    def _create_checkpoint(self) -> dict[str, Any]:
        open_indexes = sorted(row.index for row in self._get_open_rows())
        return msgspec.structs.asdict(_BatchCheckpoint(self._drawn_count, open_indexes))

    def _describe_drops(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self._consecutive_drops.items())
        description = f"{self._consecutive_drops.total()} groups in a row were dropped ({counts})"
        group = self._last_dropped_group
        errors = [group.error, *(trajectory.error for trajectory in group.trajectories)] if group else []
        error = next(filter(None, errors), None)
        return f"{description}, the last with the error: {error.message}" if error else description


def _get_ok_segments(group: Group) -> list[Segment]:
    return [segment for episode in group.trajectories if episode.status == "ok" for segment in episode.segments]


def _count_tokens(group: Group) -> int:
    return sum(len(segment.token_ids) for segment in _get_ok_segments(group))


def _create_row(index: int, task_input: TaskInput) -> _OpenRow:
    """Create the row at `index`. Its `id` repeats in each epoch and cannot be the task id, so it moves to metadata."""
    task = make_task_dict(task_input)
    row_id = task.pop("id", None)
    if row_id is not None:
        task["metadata"] = {"row_id": row_id, **(task.get("metadata") or {})}
    return _OpenRow(index, task)


def _parse_checkpoint(checkpoint: Mapping[str, Any]) -> _BatchCheckpoint:
    try:
        parsed = msgspec.convert(checkpoint, _BatchCheckpoint)
    except msgspec.ValidationError as error:
        raise ValueError(f"checkpoint is not a batch's `checkpoint`: {error}") from None
    if any(index >= parsed.drawn for index in parsed.open):
        raise ValueError(
            f"checkpoint is not a batch's `checkpoint`: `open` has the index {max(parsed.open)}, "
            f"but `drawn` is {parsed.drawn}"
        )
    return parsed


def _validate_count(name: str, value: int, minimum: int) -> None:
    if not isinstance(value, int) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
