"""The tool of the built-in calculator environment."""

import pytest

from rollout_service.envs.builtin.calculator import Calculator


@pytest.mark.parametrize(
    ("expression", "answer"), [("12 * 7", "84"), ("0.1 + 0.2", "0.3"), ("-(2 ** 70) // 3", "-393530540239137101142")]
)
async def test_calculator_returns_exact_results(expression, answer):
    assert await Calculator().calculator(expression) == answer


@pytest.mark.parametrize(
    "expression", ["9**9**9", "__import__('os')", "'a' * 9", "1+" * 300 + "1", "1e999", "1/0", "(-8)**0.5"]
)
async def test_calculator_rejects_unbounded_or_non_arithmetic_expressions(expression):
    with pytest.raises(ValueError):
        await Calculator().calculator(expression)
