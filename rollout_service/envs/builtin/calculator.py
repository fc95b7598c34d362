"""The `calculator` environment: arithmetic questions with a calculator tool."""

import ast
import contextlib
import operator
import random
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, ClassVar

from rollout_client.types import Message

from . import make_example_call

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MAX_BITS = 4096
_MAX_ERROR = Decimal("1e-6")
_MAX_RELATIVE_ERROR = Decimal("5e-6")
_MAX_EXPRESSION_CHARS = 500
_NUMBER_PATTERN = re.compile(
    r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.)])\.\d+)(?:[eE][+-]?\d{1,3}(?!\d))?"
)
_UNICODE_MINUS = "\N{MINUS SIGN}"


def _make_example_dialogue(expression: str, answer: str) -> list[Message]:
    return [
        {"role": "user", "content": f"What is {expression}?"},
        *make_example_call("calculator", {"expression": expression}, answer),
        {"role": "assistant", "content": f"The answer is {answer}."},
    ]


class Calculator:
    """Arithmetic questions. The reward is 1 if the last number in the final assistant message equals `answer`."""

    preamble: ClassVar[list[Message]] = [
        {"role": "system", "content": "Use the calculator. After its result, give the answer."},
        *_make_example_dialogue("12 * 7", "84"),
        *_make_example_dialogue("45 + 38", "83"),
    ]

    async def reset(self, answer: str | float, **_: object) -> None:
        self._answer = _parse_number(str(answer))
        self._final_message = ""

    async def calculator(self, expression: str) -> str:
        """Evaluate an arithmetic expression."""
        if len(expression) > _MAX_EXPRESSION_CHARS:
            raise ValueError(f"the expression is longer than {_MAX_EXPRESSION_CHARS} characters")
        try:
            value = _evaluate_node(ast.parse(expression.replace(_UNICODE_MINUS, "-").strip(), mode="eval").body)
            return str(value) if value.denominator == 1 else f"{float(value):.12g}"
        except ZeroDivisionError:
            raise ValueError("division by zero") from None
        except OverflowError:
            raise ValueError("the result is too large") from None

    async def respond(self, message: str) -> None:
        self._final_message = message

    async def get_reward(self) -> float:
        numbers = _NUMBER_PATTERN.findall(self._final_message.replace(_UNICODE_MINUS, "-"))
        tolerance = min(_MAX_ERROR, abs(self._answer) * _MAX_RELATIVE_ERROR)
        return float(bool(numbers) and abs(_parse_number(numbers[-1]) - self._answer) <= tolerance)


def _parse_number(text: str) -> Decimal:
    with contextlib.suppress(ArithmeticError):
        number = Decimal(text.replace(",", "").replace(_UNICODE_MINUS, "-"))
        if number.is_finite():
            return number
    raise ValueError(f"answer must be a finite number, not {text!r:.80}")


def _evaluate_node(node: ast.expr) -> Fraction:
    """Evaluate `node` with rational arithmetic. Raise ValueError for other syntax or a value above `_MAX_BITS`."""
    match node:
        case ast.Constant(int() | float() as value):
            result = Fraction(str(value))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            left_value = _evaluate_node(left)
            right_value = _evaluate_node(right)
            if isinstance(op, ast.Pow) and _count_bits(left_value) * abs(right_value) > _MAX_BITS:
                raise ValueError("the result is too large")
            if isinstance(op, ast.Pow) and left_value < 0 and right_value.denominator != 1:
                raise ValueError("a negative number has no fractional power")
            result = Fraction(_OPERATORS[type(op)](left_value, right_value))
        case _:
            raise ValueError("only numbers, brackets and + - * / // % ** are allowed")
    if _count_bits(result) > _MAX_BITS:
        raise ValueError("the result is too large")
    return result


def _count_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def make_sample_tasks(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Return `count` random addition and multiplication tasks, in the format of the preamble's examples."""
    rng = random.Random(seed)
    tasks = []
    for _ in range(count):
        left = rng.randint(11, 99)
        right = rng.randint(3, 99)
        symbol, answer = rng.choice([("+", left + right), ("*", left * right)])
        tasks.append({"prompt": f"What is {left} {symbol} {right}?", "env": "calculator", "args": {"answer": answer}})
    return tasks
