"""The GRPO loss and its diagnostics, compared with closed-form values and with a reference in plain Python."""

import math
import random
from math import log

import pytest

torch = pytest.importorskip("torch")

from rollout_client import Origin, pack, pad  # noqa: E402
from rollout_client.grpo import before_trained, grpo_loss  # noqa: E402
from tests.support.group_builders import make_group, make_segment, make_trajectory  # noqa: E402

EXAMPLE_ENTROPY = (log(2) + 3 * (log(4) - 0.75 * log(3))) / 4
EXAMPLE_KLS = [1 - log(2), log(2) - 0.5, 0.5 - log(1.5), log(4) - 0.75]


def make_example():
    """Return logits and arrays over a vocabulary of two tokens.

    The four trained tokens have the probabilities 1/2, 1/4, 3/4 and 1/4, and so the ratios 2, 1/2, 3/2 and 1/4.
    """
    correct = make_segment([1, 0, 1, 0], [None, log(1 / 4), None, log(1 / 2)], [None, log(1 / 2), None, log(1 / 8)])
    incorrect = make_segment([1, 0, 0], [None, log(1 / 2), 0.0], [None, log(1 / 4), log(1 / 4)])
    group = make_group(
        make_trajectory(correct, reward=1, advantage=1), make_trajectory(incorrect, index=1, reward=0, advantage=-2)
    )
    uniform = [7.0, 7.0]
    skewed = [0.0, log(3)]
    unused = [math.nan] * 2
    logits = [[uniform, unused, skewed, unused], [skewed[::-1], skewed, unused, unused]]
    return torch.tensor(logits, requires_grad=True), pad([group]).to_torch()


def test_metrics_equal_their_closed_form():
    result = grpo_loss(*make_example(), clip_high=0.3)
    # The first and the last token are clipped, at 1.3 and 0.8. The others moved against their advantage.
    expected = {
        "loss": -(1.3 + 0.5 - 2 * 1.5 - 2 * 0.8) / 4,
        "tokens": 4,
        "confidence": 7 / 16,
        "entropy": EXAMPLE_ENTROPY,
        "approx_kl": sum(EXAMPLE_KLS) / 4,
        "max_token_kl": EXAMPLE_KLS[3],
        "max_ratio": 2,
        "oracle_bonus": 0,
        "clip_fraction": 0.5,
        "clip_fraction_low": 0.25,
        "clip_fraction_high": 0.25,
    }
    assert result.metrics == pytest.approx(expected, abs=1e-6)


def test_worst_tokens_are_those_with_the_largest_kl():
    result = grpo_loss(*make_example(), clip_high=0.3, worst=2)
    worst = [(token.source, token.position, token.token_id) for token in result.worst_tokens]
    assert worst == [(Origin("a", 1, 0), 2, 0), (Origin("a", 0, 0), 1, 0)]
    second = result.worst_tokens[1]
    assert (second.logprob, second.rollout_logprob, second.kl) == pytest.approx(
        (log(1 / 2), log(1 / 4), EXAMPLE_KLS[0])
    )


def test_gradient_equals_its_closed_form():
    logits, arrays = make_example()
    grpo_loss(logits, arrays, clip_high=0.3).loss.backward()
    expected = torch.zeros(2, 4, 2)  # -advantage * ratio * (1 - p) / 4 for the token, and the opposite for the other.
    expected[0, 2] = torch.tensor([-3 / 32, 3 / 32])
    expected[1, 0] = torch.tensor([3 / 16, -3 / 16])
    torch.testing.assert_close(logits.grad, expected)


def test_entropy_and_oracle_bonuses_equal_their_closed_form():
    logits, arrays = make_example()
    result = grpo_loss(logits, arrays, entropy_bonus=0.1, oracle_bonus=0.5)
    # Only the correct episode gets the oracle bonus: 0.5 * log(2), and 0.5 * log(1/4).
    objective = 1.2 * (1 + log(2) / 2) + 0.5 * (1 - log(2)) - 2 * 1.5 - 2 * 0.8
    assert result.loss.item() == pytest.approx(-objective / 4 - 0.1 * EXAMPLE_ENTROPY)
    assert result.metrics["oracle_bonus"] == pytest.approx(-log(2) / 8)
    assert grpo_loss(logits, arrays, oracle_bonus=0.5, correct_reward=2).metrics["oracle_bonus"] == 0


def compute_softmax(logits, temperature):
    weights = [math.exp(logit / temperature) for logit in logits]
    return [weight / sum(weights) for weight in weights]


def make_random_groups(rng):
    def make_random_segment(has_hint):
        mask = [False, *(rng.random() < 0.6 for _ in range(rng.randrange(6))), True]
        logprobs = [-rng.uniform(0.1, 3) if is_sampled else None for is_sampled in mask]
        hint_logprobs = [-rng.uniform(0.1, 3) if is_sampled else None for is_sampled in mask]
        return make_segment([rng.randrange(5) for _ in mask], logprobs, hint_logprobs if has_hint else None)

    def make_random_trajectory(index, has_hint):
        segments = [make_random_segment(has_hint) for _ in range(rng.randint(1, 2))]
        return make_trajectory(*segments, index=index, reward=index % 2, advantage=rng.uniform(-1, 1))

    groups = []
    cases = [("processed", 0.5, True), ("processed", 2, False), ("raw", 0.5, True), ("greedy", 0, True)]
    for mode, temperature, has_hint in cases:
        trajectories = [make_random_trajectory(index, has_hint) for index in range(3)]
        groups.append(make_group(*trajectories, temperature=temperature, logprob_mode=mode))
    return groups


def compute_reference_loss(table, groups):
    """Return the loss and the per-token KLs of a model whose logits are `table[previous token]`."""
    losses = []
    kls = []
    for group in groups:
        temperature = group.sampling["temperature"] if group.logprob_mode == "processed" else 1
        for trajectory in group.trajectories:
            for segment in trajectory.segments:
                for position in segment.loss_mask.nonzero()[0]:
                    probabilities = compute_softmax(table[segment.token_ids[position - 1]], temperature)
                    rollout_logprob = float(segment.logprobs[position])
                    ratio = probabilities[segment.token_ids[position]] / math.exp(rollout_logprob)
                    advantage = trajectory.advantage
                    if trajectory.reward == 1 and segment.hint_logprobs is not None:
                        advantage += 0.4 * (float(segment.hint_logprobs[position]) - rollout_logprob)
                    clipped_ratio = min(ratio, 1.28) if advantage > 0 else max(ratio, 0.9)
                    entropy = -sum(probability * log(probability) for probability in probabilities)
                    losses.append(-clipped_ratio * advantage - 0.05 * entropy)
                    kls.append(ratio - 1 - log(ratio))
    return sum(losses) / len(losses), kls


@pytest.mark.filterwarnings("ignore:oracle_bonus has no effect")
@pytest.mark.parametrize("seed", range(3))
def test_loss_and_gradient_match_the_reference_for_every_layout_and_logprob_mode(seed):
    rng = random.Random(seed)
    groups = make_random_groups(rng)
    table = [[rng.gauss(0, 1) for _ in range(5)] for _ in range(5)]
    loss, kls = compute_reference_loss(table, groups)
    gradient = torch.zeros(5, 5)
    for row in range(5):
        for column in range(5):
            perturbed = [list(values) for values in table]
            perturbed[row][column] += 1e-7
            gradient[row, column] = (compute_reference_loss(perturbed, groups)[0] - loss) / 1e-7

    options = {"clip_low": 0.1, "clip_high": 0.28, "entropy_bonus": 0.05, "oracle_bonus": 0.4, "total_tokens": len(kls)}
    for layouts, only_trained in [([pad(groups, 4)], False), ([pad(groups)], True), (pack(groups, 16), False)]:
        weights = torch.tensor(table, requires_grad=True)
        results = []
        for arrays in (layout.to_torch() for layout in layouts):
            logits = weights[arrays.token_ids]
            results.append(grpo_loss(before_trained(logits, arrays) if only_trained else logits, arrays, **options))
            results[-1].loss.backward()
        assert sum(result.loss.item() for result in results) == pytest.approx(loss, abs=1e-5)
        torch.testing.assert_close(weights.grad, gradient, atol=1e-5, rtol=1e-4)
        assert sum(result.metrics["approx_kl"] * result.metrics["tokens"] for result in results) == pytest.approx(
            sum(kls), rel=1e-5
        )
        assert max(result.worst_tokens[0].kl for result in results) == pytest.approx(max(kls), rel=1e-5)


@pytest.mark.parametrize(
    ("mode", "temperature", "probability"), [("greedy", 0, 3 / 4), ("raw", 0.5, 3 / 4), ("processed", 0.5, 9 / 10)]
)
def test_unchanged_weights_have_zero_kl_at_any_temperature(mode, temperature, probability):
    group = make_group(
        make_trajectory(make_segment([0, 1], [None, log(probability)])), temperature=temperature, logprob_mode=mode
    )
    metrics = grpo_loss(torch.tensor([[0, log(3)]]), pad([group]).to_torch()).metrics
    expected = {
        "approx_kl": 0,
        "max_ratio": 1,
        "confidence": probability,
        "entropy": -probability * log(probability) - (1 - probability) * log(1 - probability),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("total_tokens", [None, 0, 7])
def test_empty_loss_mask_gives_zero_metrics_and_zero_gradients(total_tokens):
    logits, arrays = make_example()
    arrays.loss_mask[:] = False
    result = grpo_loss(logits, arrays, entropy_bonus=0.1, oracle_bonus=0.5, total_tokens=total_tokens)
    result.loss.backward()
    assert set(result.metrics.values()) == {0}
    assert result.worst_tokens == []
    assert not logits.grad.any()


def test_loss_is_finite_with_an_extreme_ratio_and_an_infinite_float16_logit():
    arrays = pad([make_group(make_trajectory(make_segment([0, 1], [None, -200]), advantage=-1))]).to_torch()
    logits = torch.tensor([[0, 0, -math.inf]], dtype=torch.float16, requires_grad=True)
    result = grpo_loss(logits, arrays, entropy_bonus=0.1)
    result.loss.backward()
    assert result.loss.isfinite()
    assert logits.grad.isfinite().all()
    assert (result.metrics["entropy"], log(result.metrics["max_ratio"])) == pytest.approx((log(2), 200 - log(2)))


def test_shifted_logits_are_rejected():
    logits, arrays = make_example()
    with pytest.raises(ValueError, match="pass them unshifted"):
        grpo_loss(logits[:, :-1], arrays)


def test_negative_clip_low_is_rejected():
    with pytest.raises(ValueError, match="distances from 1"):
        grpo_loss(*make_example(), clip_low=-0.2)


def test_total_tokens_below_the_trained_token_count_is_rejected():
    with pytest.raises(ValueError, match="alone have 4"):
        grpo_loss(*make_example(), total_tokens=3)


def make_arrays_without_hints():
    return pad([make_group(make_trajectory(make_segment([0, 1], [None, -1])))])


def test_numpy_arrays_are_rejected():
    with pytest.raises(TypeError, match="to_torch"):
        grpo_loss(torch.zeros(1, 2), make_arrays_without_hints())


def test_oracle_bonus_without_hints_warns():
    with pytest.warns(UserWarning, match="has a `hint`"):
        grpo_loss(torch.zeros(1, 2), make_arrays_without_hints().to_torch(), oracle_bonus=0.1)
