"""The process's limit on open files."""

import resource

from ..errors import SetupError

_RESERVED_FILE_COUNT = 256


def raise_file_limit(max_episodes: int) -> None:
    """Raise the soft limit to the hard one, since each episode in flight holds a connection to an engine.

    Raise SetupError if the limit is too low for `max_episodes`.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an infinite hard limit, but rejects that value as a soft limit.
    limit = max(soft_limit, 10240, 4 * max_episodes) if hard_limit == resource.RLIM_INFINITY else hard_limit
    if limit < max_episodes + _RESERVED_FILE_COUNT:
        raise SetupError(
            f"{max_episodes} episodes need more than {limit} open files; raise `ulimit -n` or lower max_episodes"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
