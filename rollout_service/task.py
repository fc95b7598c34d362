"""The task schema. A task is validated once, on submission, and is immutable afterwards."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from rollout_client.types import Message

MAX_N = 1024
MAX_STOPS = 4
MAX_STOP_LENGTH = 256
RESERVED_TEMPLATE_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "strftime_now", "raise_exception"}
)
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[float, Field(gt=0, le=30 * 86400)]
TaskId = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")]
ContextMode = Literal["append", "rerender"]

_MAX_REPORTED_ERRORS = 5
_MAX_PATH_PART_CHARS = 80
_MESSAGE_OVERRIDES = {
    "extra_forbidden": "unknown field; remove it or fix its spelling",
    "model_type": "must be an object",
}
"""Replacements for pydantic's messages, by error type."""


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields, type coercion and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ChatFunctionCall(StrictModel):
    """The function name and JSON-encoded arguments of a tool call."""

    name: str = Field(min_length=1)
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def _normalize_arguments(cls, value: Any) -> str:
        try:
            arguments = msgspec.json.decode(value or "{}") if isinstance(value, str) else value
        except (msgspec.DecodeError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise ValueError("must be an object, or a string that contains a JSON object")
        return msgspec.json.encode(arguments).decode()


class ChatToolCall(StrictModel):
    """A tool call in an assistant message."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: ChatFunctionCall


class ChatMessage(StrictModel):
    """A text message in the OpenAI chat format."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, value: Any) -> Any:
        """Drop the empty fields that SDKs and vLLM send, and map `reasoning` and `developer` to canonical names."""
        if not isinstance(value, dict):
            return value
        message = {key: item for key, item in value.items() if item not in (None, [])}
        if "reasoning" in message:
            message.setdefault("reasoning_content", message.pop("reasoning"))
        if message.get("role") == "developer":
            message["role"] = "system"
        return message

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        for part in value:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError('images, audio and files are not supported; a part is {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in value)

    @model_validator(mode="after")
    def _validate_assistant_fields(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError(
                f"only an assistant message has tool_calls or reasoning_content, but role is {self.role!r}"
            )
        return self

    def to_dict(self) -> Message:
        return self.model_dump(exclude_none=True)


class Sampling(StrictModel):
    """Sampling parameters, with the same valid ranges as in vLLM."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=64)
    logprobs: Literal["processed", "raw"] = "processed"
    top_logprobs: int = Field(0, ge=0, le=20, description="The number of most likely tokens to record per position.")

    @field_validator("temperature")
    @classmethod
    def _validate_temperature(cls, value: float) -> float:
        if 0 < value < 0.01:
            raise ValueError(f"must be 0 (greedy) or at least 0.01, because vLLM would raise {value} to 0.01")
        return value

    @property
    def changes_distribution(self) -> bool:
        """Whether the sampled distribution differs from the model's own."""
        truncated = self.top_p < 1 or self.top_k > 0 or self.min_p > 0
        penalised = self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
        return self.temperature != 1 or truncated or penalised


class Budget(StrictModel):
    """The turn, token and time limits of an episode."""

    max_turns: PositiveCount = 64
    max_context_tokens: PositiveCount | None = None
    max_response_tokens: PositiveCount | None = None
    max_turn_tokens: PositiveCount | None = None
    max_tool_output_tokens: Annotated[int, Field(ge=32, lt=2**31)] | None = None
    on_overflow: Literal["trim", "stop"] = "trim"
    tool_timeout_s: Seconds = 600.0
    timeout_s: Seconds = 7200.0


class Condense(StrictModel):
    """Options for replacing long messages with summaries."""

    method: Literal["keyword", "model"] = "keyword"
    min_tokens: PositiveCount = Field(
        1024, description="A user message or tool result with more tokens is condensed when it is added."
    )
    chunk_tokens: int = Field(512, ge=32, lt=2**31, description="The maximum tokens in a block's original text.")
    ratio: float = Field(0.2, gt=0, lt=1, description="The target length of a summary relative to its block.")
    summary_tokens: PositiveCount = Field(1024, description="The token limit of a model summary, including reasoning.")


class Task(StrictModel):
    """A request for one group of `n` episodes with the same prompt and environment."""

    id: TaskId | None = None
    prompt: list[ChatMessage] = Field([], description="OpenAI chat messages, or a string for one user message.")
    env: str | None = None
    args: dict[str, Any] = {}
    n: int = Field(1, ge=1, le=MAX_N)
    sampling: Sampling = Sampling()
    budget: Budget = Budget()
    context: ContextMode | None = None
    condense: Condense | None = None
    hint: str | None = Field(
        None, min_length=1, description="Text added to the prompt under which the sampled tokens are scored again."
    )
    chat_template_kwargs: dict[str, Any] = {}
    date: datetime | None = Field(None, strict=False, description="The current time, as the chat template sees it.")
    metadata: dict[str, Any] = {}

    _prompt_was_text: bool = PrivateAttr(False)

    @property
    def original_prompt(self) -> str | list[Message]:
        """The prompt as submitted, a string or messages. Environments and reward functions expect this form."""
        return self.prompt[0].content if self._prompt_was_text else [message.to_dict() for message in self.prompt]

    @model_validator(mode="wrap")
    @classmethod
    def _record_prompt_form(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        task = validate(value)
        if isinstance(value, dict):
            task._prompt_was_text = bool(task.prompt) and isinstance(value["prompt"], str)
        return task

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[ChatMessage] | None)
    @classmethod
    def _convert_prompt_to_messages(cls, value: Any) -> Any:
        if value is None or value == "":
            return []
        if not isinstance(value, str | list):
            raise ValueError("must be a string or a list of chat messages")
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _reject_reserved_variables(cls, value: dict[str, Any]) -> dict[str, Any]:
        reserved_names = sorted(RESERVED_TEMPLATE_VARIABLES & value.keys())
        if reserved_names:
            raise ValueError(f"cannot set {', '.join(reserved_names)}, which the service sets")
        return value

    @field_validator("metadata")
    @classmethod
    def _validate_metadata(cls, value: dict[str, Any]) -> dict[str, Any]:
        try:
            msgspec.msgpack.encode(value)
        except OverflowError:
            raise ValueError("contains an integer of more than 64 bits; send it as a string") from None
        return value

    @model_validator(mode="after")
    def _validate_prompt_and_env(self) -> Self:
        if not self.prompt and self.env is None:
            raise ValueError("needs a prompt, or an env that supplies one")
        if self.args and self.env is None:
            raise ValueError("args are for an environment: set env, or move them to metadata")
        return self

    @model_validator(mode="after")
    def _validate_hint_sampling(self) -> Self:
        if self.hint and self.sampling.logprobs != "raw":
            sampling = self.sampling
            if sampling.model_copy(update={"temperature": sampling.temperature or 1}).changes_distribution:
                raise ValueError(
                    "engines score a hint on the raw distribution, but this task's sampling parameters modify it: "
                    'leave the sampling parameters at their defaults, or set "logprobs": "raw"'
                )
        return self


def format_validation_error(error: ValidationError, prefix: str = "") -> str:
    """Describe the first few errors in `error`, each after the path of its field. Paths start with `prefix`."""
    descriptions = []
    for details in error.errors(include_url=False, include_input=False)[:_MAX_REPORTED_ERRORS]:
        path = _format_field_path(details["loc"], prefix)
        reason = _MESSAGE_OVERRIDES.get(details["type"], details["msg"].removeprefix("Value error, "))
        descriptions.append(f"{path}: {reason}" if path else reason)
    omitted_count = error.error_count() - len(descriptions)
    return "; ".join(descriptions) + (f"; and {omitted_count} more" if omitted_count else "")


def get_error_field(error: ValidationError, prefix: str = "") -> str | None:
    """Return the path of the first invalid field in `error`, after `prefix`."""
    location = error.errors(include_url=False, include_input=False)[0]["loc"]
    return _format_field_path(location, prefix) or None


def _format_field_path(location: tuple[int | str, ...], prefix: str) -> str:
    """Format a pydantic error `location` as a path such as `tasks[0].budget.max_turns`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}"[:_MAX_PATH_PART_CHARS] for part in location)
    return (prefix + "".join(parts)).lstrip(".")
