"""The interpreter session of one episode."""

import ast
import warnings

from rollout_client.types import CallError

from .protocol import Sandbox, SandboxLostError, SandboxOptions

_STATE_LOST_NOTICE = "The interpreter was restarted: all variables and imports are lost."


class SandboxSession:
    """Runs code in a sandbox, which starts on first use and restarts after it is lost."""

    def __init__(self, options: SandboxOptions) -> None:
        self._options = options
        self._sandbox: Sandbox | None = None
        self._interrupted = False
        self.last_error: CallError | None = None
        """The kind of error, if the last call exceeded a limit or terminated the sandbox."""

    def run(self, code: str) -> str:
        """Execute `code`, and return the output and notices to show to the model."""
        output = _OutputBuffer(self._options.max_output_chars)
        trailing_notices = []
        leading_notices = [_STATE_LOST_NOTICE] if self._interrupted else []
        self._interrupted = False
        self.last_error = None
        self._sandbox = self._sandbox or start_sandbox(self._options)
        try:
            self._sandbox.run(_add_last_value_print(code), output.write)
        except SandboxLostError as error:
            self.close()
            self.last_error = error.call_error
            trailing_notices = [str(error), _STATE_LOST_NOTICE]
        except BaseException:  # The task's tool timeout, whose message does not mention the lost state.
            self._interrupted = True
            self.close()
            raise
        return "\n".join(filter(None, [*leading_notices, output.get_text(), *trailing_notices])) or "(no output)"

    def close(self) -> None:
        """Stop the sandbox, if one is running."""
        sandbox = self._sandbox
        self._sandbox = None
        if sandbox:
            sandbox.close()


def start_sandbox(options: SandboxOptions) -> Sandbox:
    """Start the sandbox that `options.sandbox` selects."""
    # Import only the selected sandbox, because their dependencies differ.
    if options.sandbox == "bubblewrap":
        from .bubblewrap import BubblewrapSandbox

        return BubblewrapSandbox(options)
    from .monty import MontySandbox

    return MontySandbox(options)


class _OutputBuffer:
    """Retains `max_chars` of output: the start, and the end, where a traceback would be."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._retained = ""
        self._dropped_count = 0

    def write(self, text: str) -> None:
        self._retained += text
        excess = len(self._retained) - self._max_chars
        if excess > 0:
            self._retained = self._retained[: self._max_chars // 2] + self._retained[self._max_chars // 2 + excess :]
            self._dropped_count += excess

    def get_text(self) -> str:
        marker = f"\n[{self._dropped_count} characters of output left out]\n" if self._dropped_count else ""
        return (self._retained[: self._max_chars // 2] + marker + self._retained[self._max_chars // 2 :]).rstrip()


def _add_last_value_print(code: str) -> str:
    """Rewrite `code` to print the value of its last expression, as a notebook does.

    The value is formatted inside the sandbox, so that the resource limits apply.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return code  # The sandbox reports the error.
    match statements:
        case [*_, ast.Expr(ast.Call(ast.Name("print")))]:
            return code
        case [*_, ast.Expr() as last_expression]:
            source = code.encode()  # AST column offsets count bytes.
            offset = (
                sum(map(len, source.splitlines(keepends=True)[: last_expression.lineno - 1]))
                + last_expression.col_offset
            )
            return f"{source[:offset].decode()}_ = {source[offset:].decode()}\nif _ is not None: print(repr(_))"
    return code
