"""The prefix merge never changes which tokens are trained, or what precedes them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_client import Step, merge_steps


def test_observation_tokens_are_merged_with_mask_0():
    (merged,) = merge_steps(
        [Step([10, 20, 30], [40, 50], [-1, -2], 0.5), Step([10, 20, 30, 40, 50, 60, 70], [80, 90], [-3, -4], [1, 2])]
    )
    assert (merged.token_ids.tolist(), merged.prompt_length, merged.steps) == (list(range(10, 100, 10)), 3, [0, 1])
    assert merged.loss_mask.tolist() == [0, 0, 0, 1, 1, 0, 0, 1, 1]
    assert merged.logprobs.tolist() == [0, 0, 0, -1, -2, 0, 0, -3, -4]
    assert merged.rewards.tolist() == [0, 0, 0, 0, 0.5, 0, 0, 1, 2]


def test_prompt_that_does_not_extend_the_whole_response_starts_a_new_sequence():
    merged = merge_steps([Step([1], [2, 3]), Step([1, 2, 4], [5]), Step([1, 2, 3], [6])])
    assert [(sequence.token_ids.tolist(), sequence.steps) for sequence in merged] == [
        ([1, 2, 3, 6], [0, 2]),
        ([1, 2, 4, 5], [1]),
    ]


def test_absent_logprobs_differ_from_empty_logprobs():
    (absent,) = merge_steps([Step([1], [])])
    (empty,) = merge_steps([Step([1], [], [])])
    assert (absent.logprobs, absent.rewards, empty.logprobs.tolist()) == (None, None, [0])


def test_no_steps_give_no_sequences():
    assert merge_steps([]) == []


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Step([1], [2], [])], r"steps\[0\].logprobs has 0 values for 1"),
        ([Step([1], [2], [-1]), Step([1, 2], [3])], "some have none"),
        ([Step([1], [], rewards=1)], "no response token"),
    ],
)
def test_inconsistent_steps_are_rejected(steps, message):
    with pytest.raises(ValueError, match=message):
        merge_steps(steps)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("prompt_ids", [[-1], [1.5], [2**31], [2**70], [None], ["1"], [[1]], [[1], [1, 2]], [True], 1]),
        ("response_ids", [[-1], [1.5], [2**32 + 2], [float("nan")]]),
        ("logprobs", [[None], [float("nan")], [float("-inf")], [-1e60], ["-1"]]),
        ("rewards", [[None], [float("nan")], float("nan"), float("inf"), 1e60, "1"]),
        ("loss_mask", [[2], [-1], [0.5], [None], [1e-60]]),
    ],
)
def test_value_that_numpy_would_coerce_is_rejected_with_its_path(field, values):
    valid_fields = {
        "prompt_ids": [2**31 - 1],
        "response_ids": [2.0],
        "logprobs": [-1],
        "rewards": 1,
        "loss_mask": [True],
    }
    assert merge_steps([Step(**valid_fields)])[0].token_ids.tolist() == [2**31 - 1, 2]
    for value in values:
        with pytest.raises(ValueError, match=rf"steps\[1\].{field}"):
            merge_steps([Step(**valid_fields), Step(**valid_fields | {field: value})])


@st.composite
def generate_steps(draw):
    """Generate steps over a vocabulary of two tokens, so that prompts often extend, or almost extend, earlier steps."""
    tokens = st.lists(st.integers(0, 1), max_size=3)
    steps = []
    histories = [[]]
    for step_index in range(draw(st.integers(1, 8))):
        base = draw(st.sampled_from(histories[::-1]))
        prompt = base[: len(base) - draw(st.sampled_from([0, 0, 0, 1]))] + draw(tokens)
        response = draw(tokens)
        markers = [1 + 10 * step_index + position for position in range(len(response))]
        mask = [draw(st.sampled_from([1, 1, 0])) for _ in response]
        steps.append(Step(prompt, response, [-marker for marker in markers], markers, mask))
        histories.append(prompt + response)
    return steps


@given(generate_steps())
def test_merge_preserves_the_context_of_every_trained_token(steps):
    expected = [
        ([*step.prompt_ids, *step.response_ids[: position + 1]], step.logprobs[position], step.rewards[position])
        for step in steps
        for position, trained in enumerate(step.loss_mask)
        if trained
    ]
    merged = merge_steps(steps)
    actual = [
        (sequence.token_ids[: position + 1].tolist(), sequence.logprobs[position], sequence.rewards[position])
        for sequence in merged
        for position in sequence.loss_mask.nonzero()[0]
    ]
    assert sorted(actual) == sorted(expected)
    assert sum(sequence.rewards.sum() for sequence in merged) == sum(sum(step.rewards) for step in steps)


@given(generate_steps())
def test_step_that_extends_the_previous_step_does_not_start_a_sequence(steps):
    for sequence in merge_steps(steps)[1:]:
        step = steps[sequence.steps[0]]
        previous = steps[sequence.steps[0] - 1]
        previous_ids = previous.prompt_ids + previous.response_ids
        assert step.prompt_ids[: len(previous_ids)] != previous_ids
