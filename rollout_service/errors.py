"""The service's exceptions, by who sees them, and the redaction of secrets from their messages."""

from typing import Literal

FailureCode = Literal[
    "agent",
    "condenser",
    "crashed",
    "deadline",
    "engine",
    "engine_crash",
    "environment",
    "internal",
    "invalid_task",
    "invariant",
    "no_prompt",
    "prompt_too_long",
    "reward",
    "template",
    "unstorable",
]
"""The values of `error.code` in a failed trajectory or group."""

_MIN_SECRET_LENGTH = 8  # A shorter secret would also match parts of ordinary words.
_MAX_WORD_LENGTH = 11
_secrets: list[str] = []


class SetupError(Exception):
    """The service cannot run as configured. The message tells the operator what to change."""


class ApiError(Exception):
    """An HTTP request is rejected with `status` and the error `code`.

    `field` is the path of the request field that caused the error, such as `tasks[3].sampling.top_p`.
    """

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(redact_secrets(message))
        self.status = status
        self.code = code
        self.field = field


class InvalidFieldError(ValueError):
    """The value of `field` is well-formed, but this service cannot use it."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
        self.reason = reason


class EpisodeError(Exception):
    """Ends an episode as `failed` with `code`, without another attempt."""

    def __init__(self, code: FailureCode, message: str) -> None:
        super().__init__(redact_secrets(message))
        self.code = code


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which no tokenizer or wire format accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def register_secrets(*secrets: str) -> None:
    """Add `secrets` to the strings that `redact_secrets` removes."""
    registered = {*_secrets, *(secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH)}
    _secrets[:] = sorted(registered, key=len, reverse=True)


def redact_secrets(text: str) -> str:
    """Replace each registered secret in `text`. Errors of engines and environments may quote a key or a URL."""
    for secret in _secrets:
        text = text.replace(secret, "[secret]")
    return text


def redact_message_content(text: str) -> str:
    """Replace each registered secret in `text`, which a model will see.

    A secret that is a short word or number, such as `postgres`, is retained: replacing it would corrupt ordinary text.
    """
    for secret in _secrets:
        if secret in text and (len(secret) > _MAX_WORD_LENGTH or not (secret.isalpha() or secret.isdigit())):
            text = text.replace(secret, "[secret]")
    return text


def get_exception_message(error: BaseException) -> str:
    """Return `str(error)`, or a placeholder if its `__str__` raises or exits."""
    try:
        return replace_surrogates(str(error))
    except BaseException:
        return "<str() of the exception failed>"


def format_exception(error: BaseException) -> str:
    """Return the type and message of `error` as text that is safe to store and to log."""
    return redact_secrets(
        replace_surrogates(f"{type(error).__name__}: {get_exception_message(error)}".removesuffix(": "))
    )
