"""Math problems with a code interpreter, as in ReTool.

Every service imports this module at startup, so the grader and the sandboxes are imported only where they run.
"""

import importlib
import re
import textwrap
from typing import Any, Literal

from pydantic import Field, ValidationError

from ....errors import SetupError
from ....settings import EnvSettings
from ....task import format_validation_error
from ...protocol import EnvironmentFailure, FailedCallFeedback, Feedback
from ..extras import require_extras
from .sandbox.protocol import SandboxOptions
from .sandbox.session import SandboxSession, start_sandbox

_CODE_FENCE_PATTERN = re.compile(r"\s*```(?:python3?|py)?[ \t]*\r?\n(.*)```\s*", re.DOTALL | re.IGNORECASE)
_SANDBOX_INSTRUCTIONS = {
    "monty": "It runs a subset of Python, with math, itertools, functools, collections and decimal, "
    "but without yield, fractions, heapq, numpy or sympy.",
    "bubblewrap": "It has no network.",
}
_FORMAT_INSTRUCTIONS = {
    "tool": "You can run code with the python tool.",
    "retool": "You can run Python: write it between <code> and </code>, and its output follows in <interpreter> tags.",
}
# The token that completes a stop string may extend a few characters past it.
_MAX_CHARS_AFTER_STOP = 32


class PythonOptions(SandboxOptions):
    """The `options` table of the `python` environment."""

    format: Literal["tool", "retool"] = "tool"
    instructions: str | None = None
    grader_timeout_s: float = Field(5, ge=0.01, le=3600)


class _MathEnvironment:
    """The sandbox session and the grading that the `tool` and `retool` formats share."""

    isolated = True
    _is_cpu_bound = True

    def __init__(self, **options: Any) -> None:
        self._options = PythonOptions(**options)
        self._session = SandboxSession(self._options)
        self._final_message = ""
        instructions = self._options.instructions
        if instructions is None:
            instructions = (
                f"{_FORMAT_INSTRUCTIONS[self._options.format]} The interpreter keeps its variables between runs. "
                f"{_SANDBOX_INSTRUCTIONS[self._options.sandbox]} Put your final answer in \\boxed{{}}."
            )
        self.preamble = [{"role": "system", "content": instructions}] if instructions else []

    @classmethod
    def _for_settings(cls, settings: EnvSettings) -> type:
        """Validate `settings`, and return the environment class for the configured `format`."""
        try:
            options = PythonOptions(**settings.options)
        except ValidationError as error:
            raise SetupError(format_validation_error(error, "options")) from None
        if settings.isolated is False:
            raise SetupError("the grader must run in a separate process; remove isolated = false")
        if options.sandbox == "monty":
            require_extras(sandbox="pydantic_monty", math="math_verify")
        else:
            require_extras(math="math_verify")
            start_sandbox(options).close()
        return _ReToolEnvironment if options.format == "retool" else cls

    @classmethod
    def _before_forks(cls, settings: EnvSettings) -> None:
        """Load the sandbox module and the grader in the fork server, so that every instance inherits them."""
        from .grader import warm_up_grader

        importlib.import_module(f".sandbox.{PythonOptions(**settings.options).sandbox}", __package__)
        warm_up_grader()

    def reset(self, answer: str | float, **_: object) -> None:
        if isinstance(answer, bool) or not isinstance(answer, str | int | float):
            raise ValueError(f"answer must be text or a number, not {answer!r:.80}")
        self._answer = answer

    def respond(self, message: str) -> Feedback | None:
        self._final_message = message
        return None

    def get_reward(self) -> float:
        from .grader import is_answer_correct

        self._session.close()  # The grader forks, and must not inherit the sandbox's pipes.
        return float(is_answer_correct(self._answer, self._final_message, self._options.grader_timeout_s))

    def close(self) -> None:
        self._session.close()

    def _run_code(self, code: str) -> str:
        """Run `code`, stripped of any Markdown fence, and return its output."""
        fence_match = _CODE_FENCE_PATTERN.fullmatch(code)
        return self._session.run(textwrap.dedent(fence_match[1] if fence_match else code).strip())


class Python(_MathEnvironment):
    """The `tool` format. The reward is 1 if the answer in the final assistant message equals `answer`."""

    def python(self, code: str) -> str | Feedback:
        """Run Python code. Returns what it prints, and the value of its last expression."""
        output = self._run_code(code)
        error = self._session.last_error
        return FailedCallFeedback(output, error=error) if error else output


class _ReToolEnvironment(_MathEnvironment):
    """The `retool` format, which has no tool: the code and its output are both inline in the assistant message."""

    def respond(self, message: str, sampled_text: str = "") -> Feedback | None:
        """Run the <code> block in `sampled_text` and return its output. Without one, `message` is the final answer."""
        text_before, closing_tag, text_after = sampled_text.partition(
            "</code>"
        )  # Code may appear inside the reasoning.
        if not closing_tag:
            return super().respond(message)
        if len(text_after.strip()) > _MAX_CHARS_AFTER_STOP:
            raise EnvironmentFailure(
                'the model continued after </code>; the task must set "sampling": {"stop": ["</code>"]}'
            )
        _, opening_tag, code = text_before.rpartition("<code>")
        output = self._run_code(code) if opening_tag else "Error: the code has no opening <code> tag."
        return Feedback(f"\n<interpreter>\n{output}\n</interpreter>\n", inline=True)
