"""The error for an environment that cannot be registered."""

from ..errors import SetupError


class EnvironmentSetupError(SetupError):
    """The environment `name` cannot be loaded as configured. `reason` is the message without the name."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"environment {name!r}: {reason}")
        self.reason = reason
