"""The protocol between a `SubprocessExecutor` and its `InstanceWorker`.

Every message is a pickle after a `LENGTH_PREFIX`. The worker first sends its process ID. It then answers each
`WorkerRequest` with one of these tuples:

- `("value", value)` if the action succeeded;
- `("failure", message)` if it raised `EnvironmentFailure`;
- `("error", type_name, message, traceback)` if it raised another exception, which may not be picklable.
"""

import signal
import struct
from typing import Any, Literal, NamedTuple

from ..call_target import CallTarget

LENGTH_PREFIX = struct.Struct("<Q")
INTERRUPT_SIGNAL = signal.SIGUSR2
"""Makes the worker abort its running call."""


class WorkerRequest(NamedTuple):
    """A call of the `Executor` method `action`."""

    action: Literal["create_instance", "call", "read_attribute", "find_ignored_attributes", "get_state"]
    name: str
    """The name of the operation in error messages. For `read_attribute`, it is also the attribute to read."""
    call: tuple[CallTarget, tuple[Any, ...], dict[str, Any]] | None = None
    """For `call`: the target, the positional arguments and the keyword arguments."""
