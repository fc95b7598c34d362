"""Keeps exceptions that are not an `Exception`, such as `SystemExit`, from leaving the user's code."""

import asyncio
import contextlib
from collections.abc import Iterator

from ..errors import format_exception


@contextlib.contextmanager
def convert_base_exceptions() -> Iterator[None]:
    """Raise such exceptions as `RuntimeError`. A requested cancellation of the current task passes unchanged."""
    task = asyncio.current_task()
    try:
        yield
    except Exception:
        raise
    except BaseException as error:
        if task and (task.cancelling() or task.get_loop().is_closed()):
            raise
        raise RuntimeError(format_exception(error)) from error
