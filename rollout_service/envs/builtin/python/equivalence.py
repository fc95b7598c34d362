"""Decides whether a completion's answer equals the gold answer, with math-verify and a relative tolerance."""

from typing import Any
from unittest import mock

import math_verify  # type: ignore[import-untyped]
import sympy  # type: ignore[import-untyped]
from math_verify.grader import (  # type: ignore[import-untyped]
    is_atomic_or_pct_atomic,
    safe_sympy_doit,
    sympy_numeric_eq,
    sympy_symbolic_eq,
)

from .answers import compare_clock_times, expand_exponents, find_marked_answer, has_same_spelling, normalize_latex

# math-verify's timeouts measure wall time, so under load they would mark correct answers as incorrect.
_NO_TIMEOUT_S = 10**6
_LATEX_CONFIG = math_verify.LatexExtractionConfig(boxed_match_priority=0)
_NON_FINITE_NAMES = {"nan", "inf", "infinity"}
_EVALUATION_DIGITS = 60
_EXACT_RELATIVE_ERROR = sympy.Rational(1, 10**50)
# A rounded decimal must be correct to 6 significant digits and also to 6 decimal places.
_ROUNDED_RELATIVE_ERROR = sympy.Rational(5, 10**6)
_MAX_ROUNDING_ERROR = sympy.Rational(5, 10**7)


class GoldAnswer:
    """The expected answer. The constructor raises ValueError if `gold` is neither a finite number nor an expression."""

    def __init__(self, gold: str | float) -> None:
        self._text = find_marked_answer(str(gold)) or str(gold).strip()
        if self._text.lower().lstrip("+-") in _NON_FINITE_NAMES:
            raise ValueError("it is not a finite number; write infinity as \\infty")
        self._parsed = _parse_answer(self._text, is_marked=True)
        is_clock_time = compare_clock_times(self._text, self._text) is not None
        # math-verify falls back to the raw string.
        if not is_clock_time and all(isinstance(item, str) for item in self._parsed):
            raise ValueError("it is neither a number nor LaTeX that math-verify can parse")

    def matches_completion(self, completion: str) -> bool:
        """Return whether the final answer in `completion` is equivalent to this one."""
        marked_answer = find_marked_answer(completion)
        answer = completion if marked_answer is None else marked_answer
        is_same_time = compare_clock_times(self._text, answer)
        if is_same_time is not None:
            return is_same_time
        if not has_same_spelling(self._text, answer):
            return False
        parsed = _parse_answer(answer, is_marked=marked_answer is not None)
        # math-verify has no option for a relative tolerance. It calls this function for the numbers in every structure.
        with mock.patch("math_verify.grader.sympy_numeric_eq", _are_values_equal):
            return bool(math_verify.verify(self._parsed, parsed, timeout_seconds=_NO_TIMEOUT_S, raise_on_error=True))


def _parse_answer(text: str, is_marked: bool) -> list[Any]:
    """Parse all of `text` as LaTeX if it `is_marked` as the answer. Otherwise search it for an expression."""
    configs = [_LATEX_CONFIG] if is_marked else [_LATEX_CONFIG, math_verify.ExprExtractionConfig()]
    # After a box that it cannot parse, "any_match" would settle for a fraction inside the box.
    mode = "first_match" if is_marked else "any_match"
    if is_marked:
        text = rf"\boxed{{{normalize_latex(text)}}}"
    return [
        item
        for interpretation in expand_exponents(text)
        for item in math_verify.parse(interpretation, configs, extraction_mode=mode, parsing_timeout=_NO_TIMEOUT_S)
    ]


def _are_values_equal(left: Any, right: Any, *precisions: int) -> bool:
    """Replace math-verify's numeric comparison, for which all values below an absolute tolerance are equal."""
    values = (left, right)
    is_scalar = all(isinstance(value, sympy.Expr) and not value.is_Matrix for value in values)
    if not is_scalar or all(is_atomic_or_pct_atomic(value, sympy.Integer) for value in values):
        return bool(sympy_numeric_eq(left, right, *precisions))  # For a matrix, it calls this function per element.
    is_rounded = any(value.has(sympy.Float) for value in values)
    left, right = (safe_sympy_doit(_convert_decimals_to_fractions(value)) for value in values)
    if not (left.is_number and right.is_number):
        return is_rounded and bool(sympy_symbolic_eq(left, right))
    difference = left - right
    if difference.is_Rational and not is_rounded:
        return bool(difference == 0)
    error, magnitude = (abs(value.evalf(_EVALUATION_DIGITS)) for value in (difference, left))
    if not all(value.is_Number and value.is_finite for value in (error, magnitude)):
        return False
    rounding_error = min(_MAX_ROUNDING_ERROR, magnitude * _ROUNDED_RELATIVE_ERROR) if is_rounded else 0
    return bool(error <= max(rounding_error, magnitude * _EXACT_RELATIVE_ERROR))


def _convert_decimals_to_fractions(value: Any) -> Any:
    return value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)})
