"""The models of request bodies, and the functions that read, limit and validate a body before anything is stored."""

import hashlib
import itertools
import re
import uuid
from collections.abc import Callable, Set
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import Request
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from ..engine_spec import normalize_engine_url
from ..errors import ApiError, InvalidFieldError
from ..policy.state import DEFAULT_POLICY, POLICY_NAME_PATTERN
from ..store.encoding import exceeds_depth
from ..store.tasks import NewTask
from ..task import PositiveCount, StrictModel, Task, TaskId, format_validation_error, get_error_field

ModelT = TypeVar("ModelT", bound=BaseModel)
MAX_NESTING_DEPTH = 64
MAX_TASKS_PER_REQUEST = 100_000
MAX_VALUES_PER_TASK = 250_000
"""A decoded JSON value takes up to a hundred times the memory of its text."""
Cursor = Annotated[int, Field(ge=0, lt=2**62)]
_MAX_CONTROL_BODY_BYTES = 2**16
_JSON_VALUE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s,:\[\]{}"]++', re.DOTALL)
_UTF8_BOM = b"\xef\xbb\xbf"
_UNPAIRED_SURROGATE = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)


class SubmitRequest(StrictModel):
    """Tasks to add to a run."""

    tasks: list[Task]


class _UndecodedSubmitRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A `SubmitRequest` whose tasks `parse_tasks` decodes one at a time."""

    tasks: list[msgspec.Raw]


class AckRequest(StrictModel):
    """Acknowledges the groups up to `cursor`."""

    cursor: Cursor
    keep_after: Cursor | None = Field(None, description="A checkpoint's cursor. Later groups never expire.")
    run_id: str | None = None


class CancelRequest(StrictModel):
    """The tasks to cancel."""

    task_ids: list[TaskId] | None = Field(None, description="Omit it to cancel all unfinished tasks.")


class ConfigureRunRequest(StrictModel):
    """A run's settings. Only the fields that are present change."""

    max_staleness: Cursor | None = Field(None, description="A group with an older token is delivered as `stale`.")
    max_ahead: PositiveCount | None = Field(None, description="Limits running plus unacknowledged groups.")
    drop_uniform: bool = Field(False, description="Groups with equal rewards become `filtered`.")
    priority: float = Field(1.0, ge=0.001, le=1000, description="The run's share of the engines.")
    policy: str = Field(
        DEFAULT_POLICY, pattern=POLICY_NAME_PATTERN, description="The policy that the run samples from."
    )


class PauseRequest(StrictModel):
    """Whether to abort or drain the generations in flight, and how long to wait for them."""

    mode: Literal["abort", "drain"] = "abort"
    timeout_s: float = Field(50, gt=0, le=3600)


class ResumeRequest(StrictModel):
    """The policy with which sampling continues."""

    version: Cursor | None = Field(None, description="Omit it if the weights have not changed.")
    model: str | None = Field(None, min_length=1, description="A LoRA adapter; null for none. By default unchanged.")
    weights: str | None = Field(
        None, min_length=1, description="A directory under weights_root: a full checkpoint or a LoRA adapter."
    )


class AddEngineRequest(StrictModel):
    """The engine to add."""

    url: Annotated[str, AfterValidator(normalize_engine_url)]


REQUEST_MODELS: list[type[BaseModel]] = [
    SubmitRequest,
    AckRequest,
    CancelRequest,
    ConfigureRunRequest,
    PauseRequest,
    ResumeRequest,
    AddEngineRequest,
]


async def read_request(request: Request, model: type[ModelT]) -> ModelT:
    """Read the body of a small request, and validate it as `model`."""
    return parse_request(await read_body(request, _MAX_CONTROL_BODY_BYTES), model)


async def read_body(request: Request, max_bytes: int, allowed_parameters: Set[str] = frozenset()) -> bytearray:
    """Return the body of `request`.

    Raise ApiError if it exceeds `max_bytes`, or for a query parameter outside `allowed_parameters`.
    """
    # Ignoring `cancel?task_ids=a` would cancel everything, and ignoring `resume?version=7` would mislabel tokens.
    unknown_parameters = request.query_params.keys() - allowed_parameters
    if unknown_parameters:
        field = min(unknown_parameters)[:80]
        raise ApiError(422, "invalid", f"{field}: unknown query parameter; this route takes a JSON body", field)
    too_large_error = ApiError(
        413, "too_large", f"the body exceeds max_body_bytes ({max_bytes}); send fewer tasks at a time"
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large_error
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large_error
    return body


def parse_request(body: bytearray, model: type[ModelT]) -> ModelT:
    """Decode `body` as JSON, and validate it as `model`. An empty body counts as an empty object."""
    value = _decode_json(body.removeprefix(_UTF8_BOM) or b"{}")
    return _validate_model(value, model, "" if isinstance(value, dict) else "body")


def parse_tasks(body: bytearray, validate_task: Callable[[Task], None], max_pending_tasks: int) -> list[NewTask]:
    """Decode a `SubmitRequest`, check each task with `validate_task`, and return the tasks in their stored form."""
    raw_tasks = _split_tasks(body)
    max_tasks = min(MAX_TASKS_PER_REQUEST, max_pending_tasks)
    if len(raw_tasks) > max_tasks:
        message = f"tasks: {len(raw_tasks)} tasks exceed the limit of {max_tasks} per request; split the request"
        raise ApiError(413, "too_large", message, "tasks")
    new_tasks = []
    for index, raw_task in enumerate(raw_tasks):
        path = f"tasks[{index}]"
        task_json = bytes(raw_task)
        _check_value_count(task_json, path)
        value = _decode_json(task_json)
        if exceeds_depth(value, MAX_NESTING_DEPTH):
            raise _make_too_deep_error(path)
        task = _validate_model(value, Task, path)
        try:
            validate_task(task)
        except InvalidFieldError as error:
            raise ApiError(422, "invalid", f"{path}.{error}", f"{path}.{error.field}") from None
        content = task.model_dump(mode="json", exclude_defaults=True, exclude={"id"})
        digest = hashlib.blake2b(msgspec.json.encode(content, order="sorted"), digest_size=16).digest()
        new_tasks.append(NewTask(task.id or uuid.uuid4().hex, digest, task.n, msgspec.json.encode(value)))
    return new_tasks


def _split_tasks(body: bytearray) -> list[msgspec.Raw]:
    """Return the JSON of each task of a `SubmitRequest`."""
    try:
        return msgspec.json.decode(body.removeprefix(_UTF8_BOM), type=_UndecodedSubmitRequest).tasks
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"the body is not a valid request: {error}"
    if _exceeds_value_count(body):
        raise ApiError(400, "bad_json", message)
    parse_request(body, SubmitRequest)  # Its error names the field.
    raise ApiError(422, "invalid", message)


def _decode_json(data: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise _make_too_deep_error() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # msgspec can report an unpaired surrogate as truncated input, which is misleading.
        hint = " (or a string contains half of a surrogate pair)" if _UNPAIRED_SURROGATE.search(data) else ""
        raise ApiError(400, "bad_json", f"the body is not valid JSON in UTF-8: {error}{hint}") from None


def _exceeds_value_count(data: bytes | bytearray) -> bool:
    """Return whether the JSON `data` has more than `MAX_VALUES_PER_TASK` keys and values, without decoding it."""
    return len(data) > MAX_VALUES_PER_TASK and any(
        itertools.islice(_JSON_VALUE.finditer(data), MAX_VALUES_PER_TASK, None)
    )


def _check_value_count(task_json: bytes, path: str) -> None:
    if _exceeds_value_count(task_json):
        message = f"{path}: has more than {MAX_VALUES_PER_TASK} JSON keys and values; send large data as one string"
        raise ApiError(413, "too_large", message, path)


def _validate_model(value: Any, model: type[ModelT], path: str) -> ModelT:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise ApiError(422, "invalid", format_validation_error(error, path), get_error_field(error, path)) from None


def _make_too_deep_error(field: str | None = None) -> ApiError:
    message = f"{field or 'body'}: a value is nested more than {MAX_NESTING_DEPTH} levels deep; flatten it"
    return ApiError(422, "too_deep", message, field)
