"""The program that runs inside bubblewrap. It is passed as source text, and uses only the standard library.

Its stdin is a control socket. Each JSON line carries code to execute, and the runner sends one byte when it is ready.
"""

import contextlib
import json
import linecache
import os
import resource
import signal
import site
import sys
import traceback
import types


def main(timeout_s: float, memory_bytes: int, packages_directory: str) -> None:
    """Apply the resource limits, then execute each received snippet with `timeout_s` of CPU time."""
    control_fd = os.dup(0)
    os.dup2(os.open("/tmp", os.O_TMPFILE | os.O_RDWR), 0)  # Makes `input()` raise EOFError.
    limits = {resource.RLIMIT_AS: memory_bytes, resource.RLIMIT_NOFILE: 64, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    sys.path.append(packages_directory)
    site.setquit()
    module = types.ModuleType("__main__")
    sys.modules["__main__"] = module
    os.write(control_fd, b".")
    for call_number, line in enumerate(os.fdopen(control_fd, "rb"), 1):
        code = json.loads(line)
        filename = f"<call {call_number}>"
        linecache.cache[filename] = len(code), None, code.splitlines(keepends=True), filename
        signal.setitimer(signal.ITIMER_PROF, timeout_s)  # Unhandled, SIGPROF also terminates C code.
        try:
            with contextlib.suppress(SystemExit):
                exec(compile(code, filename, "exec"), vars(module))
        except BaseException as error:
            traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        os.write(control_fd, b".")


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
