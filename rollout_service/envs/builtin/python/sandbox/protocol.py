"""The options, errors and interface that both sandboxes share."""

from collections.abc import Callable
from typing import Literal, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from rollout_client.types import CallError


class SandboxOptions(BaseModel):
    """The choice of sandbox and its resource limits."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    sandbox: Literal["monty", "bubblewrap"] = "monty"
    timeout_s: float = Field(10, ge=0.01, le=3600)
    memory_mb: PositiveInt = 512
    max_output_chars: int = Field(8000, ge=100)
    scratch_mb: PositiveInt = 16
    interpreter: str | None = None
    packages: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _validate_bubblewrap_options(self) -> Self:
        bubblewrap_options = self.model_fields_set & {"scratch_mb", "interpreter", "packages"}
        if self.sandbox == "monty" and bubblewrap_options:
            raise ValueError(f'{min(bubblewrap_options)} needs sandbox = "bubblewrap"')
        return self

    @property
    def total_timeout_s(self) -> float:
        """The limit on a call's CPU time plus its sleep time, which stops code that blocks."""
        return 3 * self.timeout_s + 1

    @property
    def max_files(self) -> int:
        """The limit on the files, directories and links in the scratch directory: one per 4 KiB of `scratch_mb`."""
        return 256 * self.scratch_mb


class SandboxLostError(Exception):
    """The code terminated its sandbox. The message is shown to the model."""

    call_error: CallError = "raised"


class SandboxTimeoutError(SandboxLostError):
    """The code exceeded `timeout_s` or `total_timeout_s`."""

    call_error = "timeout"

    def __init__(self, options: SandboxOptions) -> None:
        super().__init__(f"TimeoutError: the code ran past its time limit of {options.timeout_s:g} s.")


class Sandbox(Protocol):
    """A running interpreter. Its constructor raises EnvironmentFailure if it cannot start."""

    def run(self, code: str, write: Callable[[str], None]) -> None:
        """Execute `code`, passing its output and any traceback to `write`.

        After this raises any exception, only `close` may be called.
        """

    def close(self) -> None:
        """Stop the interpreter."""
