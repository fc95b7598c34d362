"""The exceptions of the client."""


class RolloutError(Exception):
    """The base class of every error that this package raises."""


class ServiceError(RolloutError):
    """The service rejected a request. `field` is the path of the request field that caused the error, if one did."""

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(status, code, message, field)
        self.field = field
        self.status = status
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.status} {self.code})"


class Unreachable(RolloutError):
    """The service did not respond within the client's retry timeout, `patience_s`."""


class FormatError(RolloutError):
    """The data is not a group, or has a newer format than this release supports."""


class InvariantError(RolloutError):
    """A group violates an invariant and must not be trained on."""


class BatchError(RolloutError):
    """`batches` cannot continue. The checkpoint of the last batch remains valid."""
