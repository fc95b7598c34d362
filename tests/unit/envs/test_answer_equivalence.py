"""The answers that the built-in maths environments accept."""

import pytest

from rollout_service.envs.builtin.calculator import Calculator
from rollout_service.envs.builtin.python.equivalence import GoldAnswer


@pytest.mark.parametrize(
    ("gold", "completion", "is_correct"),
    [
        ("1.6e-19", r"\boxed{3.2 \times 10^{-19}}", False),
        ("1.6e-19", r"\boxed{1.6 \times 10^{-19}}", True),
        ("1.6e-19", r"\boxed{0}", False),
        ("0", r"\boxed{0.0000001}", False),
        (r"\frac{1}{2^{99}}", r"\boxed{\frac{1}{2^{98}}}", False),
        (r"\frac{\pi}{10^{30}}", r"\boxed{\frac{\pi}{10^{31}}}", False),
        ("(1e-9, 2)", r"\boxed{(2e-9, 2)}", False),
        (r"\begin{pmatrix}1e-9\\2\end{pmatrix}", r"\boxed{\begin{pmatrix}2e-9\\2\end{pmatrix}}", False),
        ("x = 1.5e-20 y", r"\boxed{x = 2.5e-20 y}", False),
        (r"\frac{1}{3}", r"\boxed{0.333333}", True),
        (r"\frac{1}{3}", r"\boxed{0.333}", False),
        ("10000000", r"\boxed{10000000.5}", False),
        ("6.4e7", r"\boxed{6.4e7}", True),
        ("6.4e7", "It is 6.4E+07 metres.", True),
        ("6.02e23", r"\boxed{6.02 \times 10^{23}}", True),
        ("2e3", r"\boxed{3e2}", False),
        ("2e - 1", r"\boxed{2e-1}", True),
        ("It costs $3 + $4 = $<<3+4=7>>7.\n#### 7", r"\boxed{7}", True),
        ("It costs $3 + $4 = $<<3+4=7>>7.\n#### 7", r"\boxed{3}", False),
        ("So $2 each.\n#### 1,200", "Then $5$ remain.\n#### 1200", True),
        ("18", r"\boxed{\$18}", True),
        ("42", r"The answer is \fbox{42}.", True),
        ("42", r"$\boxed 42$", True),
        ("42", r"\boxed{42}, in \boxed{} as requested.", True),
        ("7", r"\boxed{5}. The final answer is $7$.", False),
        ("7", r"\boxed{7}. The final answer is $5$. I hope it is correct.", True),
        ("4:30", r"\boxed{2:15}", False),
        ("4:30", r"\boxed{\frac{2}{15}}", False),
        (r"4:30 \text{ p.m.}", r"\boxed{04:30 PM}", True),
        (r"4:30 \text{ p.m.}", r"\boxed{4:30 \text{ a.m.}}", False),
        ("3:10", r"\boxed{\frac{3}{10}}", True),
        ("1:2", r"\boxed{2:4}", True),
        (r"\frac{1}{2}", r"\boxed{\frac{1}{2} + )(}", False),
        ("-1./3", r"\boxed{-\frac{1}{3}}", True),
        ("E_{1} + 2 E_{2}", r"\boxed{2 E_2 + E_1}", True),
        (r"\frac{1}{3} E_{1}+\frac{2}{3} E_{2}", r"\boxed{\frac{2}{3} E_{1}+\frac{2}{3} E_{2}}", False),
    ],
)
def test_completion_matches_only_an_equivalent_gold_answer(gold, completion, is_correct):
    assert GoldAnswer(gold).matches_completion(completion) is is_correct


@pytest.mark.parametrize(
    ("answer", "completion", "reward"),
    [(1e-7, "It is 1e-07.", 1), (1e-7, "It is 0.0000002.", 0), (0, "0.0000001", 0), (1 / 3, "0.333333", 1)],
)
async def test_calculator_tolerance_is_relative(answer, completion, reward):
    calculator = Calculator()
    await calculator.reset(answer)
    await calculator.respond(completion)
    assert await calculator.get_reward() == reward
