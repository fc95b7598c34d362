"""`pad` and `pack` keep all per-token values aligned, and reject groups that cannot be trained on."""

import numpy as np
import pytest
from msgspec.structs import replace

from rollout_client import Origin, pack, pad
from rollout_client.types import TopLogprobs
from tests.support.group_builders import GROUPS, TWO_TURN_SEGMENT, make_group, make_trajectory

PER_TOKEN_FIELDS = [
    "token_ids",
    "position_ids",
    "loss_mask",
    "logprobs",
    "advantages",
    "rewards",
    "versions",
    "temperatures",
    "hint_logprobs",
    "hint_mask",
]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_pad_returns_the_expected_arrays(library):
    arrays = pad(iter(GROUPS), pad_id=2)
    if library == "torch":
        pytest.importorskip("torch")
        arrays = arrays.to_torch()
    expected = {
        "token_ids": [[5, 6, 7, 8], [9, 0, 2, 2], [5, 1, 2, 2], [3, 4, 2, 2]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 0]],
        "position_ids": [[0, 1, 2, 3], [0, 1, 0, 0], [0, 1, 2, 0], [0, 1, 2, 0]],
        "sequence_ids": [[0, 0, 0, 0], [1, 1, -1, -1], [2, 2, 2, -1], [3, 3, 3, -1]],
        "loss_mask": [[0, 1, 0, 1], [0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0]],
        "logprobs": [[0, -1, 0, -2], [0, -3, 0, 0], [0, -4, -5, 0], [0, 0, -6, 0]],
        "advantages": [[0, 0.5, 0, 0.5], [0, 0.5, 0, 0], [0, -0.5, -0.5, 0], [0, 0, 2, 0]],
        "rewards": [[0, 1, 0, 1], [0, 1, 0, 0], [0, 0.25, 0.25, 0], [0, 0, 3, 0]],
        "versions": [[-1, 3, -1, 4], [-1, 4, -1, -1], [-1, 0, 0, -1], [-1, -1, 0, -1]],
        "temperatures": [[1, 0.5, 1, 0.5], [1, 0.5, 1, 1], [1, 0.5, 0.5, 1], [1, 1, 1, 1]],
        "hint_logprobs": [[0] * 4] * 3 + [[0, 0, -0.5, 0]],
        "hint_mask": [[0] * 4] * 3 + [[0, 0, 1, 0]],
        "cu_seqlens": [0, 4, 6, 9, 12],
    }
    assert {name: getattr(arrays, name).tolist() for name in expected} == expected
    assert arrays.sources == [Origin("a", 0, 0), Origin("a", 0, 1), Origin("a", 2, 0), Origin("b", 0, 0)]
    assert arrays.top_logprobs is None


@pytest.mark.parametrize(("max_tokens", "widths"), [(4, [4, 3, 3, 2]), (6, [6, 6]), (100, [12])])
def test_pack_contains_each_padded_row_once(max_tokens, widths):
    padded = pad(GROUPS)
    packs = pack(GROUPS, max_tokens)
    assert [arrays.token_ids.shape for arrays in packs] == [(1, width) for width in widths]
    assert sorted(source for arrays in packs for source in arrays.sources) == padded.sources
    for arrays in packs:
        for sequence_id, source in enumerate(arrays.sources):
            packed_range = slice(*arrays.cu_seqlens[sequence_id : sequence_id + 2])
            padded_mask = padded.sequence_ids == padded.sources.index(source)
            assert set(arrays.sequence_ids[0, packed_range]) == {sequence_id}
            for name in PER_TOKEN_FIELDS:
                assert getattr(arrays, name)[0, packed_range].tolist() == getattr(padded, name)[padded_mask].tolist()


def make_group_with_top_logprobs():
    top = TopLogprobs(2, np.array([6, 1, 3, 8], np.int32), np.array([-1, -3, -0.5, -2], np.float32))
    segment = replace(TWO_TURN_SEGMENT, top=top)
    return make_group(make_trajectory(segment, segment))


def test_top_logprobs_are_aligned_with_their_tokens():
    (arrays,) = pack([make_group_with_top_logprobs()], 8)
    assert arrays.top_token_ids.tolist() == [[[0, 0], [6, 1], [0, 0], [3, 8]] * 2]
    assert arrays.top_logprobs.tolist() == [[[0, 0], [-1, -3], [0, 0], [-0.5, -2]] * 2]


def test_groups_with_different_top_logprobs_are_rejected():
    with pytest.raises(ValueError, match="differ in top_logprobs"):
        pad([make_group_with_top_logprobs(), *GROUPS])


@pytest.mark.parametrize(
    ("group", "message"),
    [
        *((make_group(status=status), f"is {status}") for status in ("failed", "stale", "filtered", "cancelled")),
        (make_group(make_trajectory(), tokenless=True), "a chat API generated it"),
        (make_group(make_trajectory(TWO_TURN_SEGMENT, reward=None, advantage=None)), "no rewards"),
        (make_group(make_trajectory(TWO_TURN_SEGMENT), fingerprint="another"), "fingerprints differ"),
    ],
)
def test_untrainable_group_is_rejected(group, message):
    for build_arrays in (pad, lambda groups: pack(groups, 100)):
        with pytest.raises(ValueError, match=message):
            build_arrays([*GROUPS, group])


def test_pack_rejects_a_segment_longer_than_max_tokens():
    with pytest.raises(ValueError, match="task a has a segment of 4 tokens; raise max_tokens"):
        pack(GROUPS, 3)


def test_pad_rejects_an_empty_list():
    with pytest.raises(ValueError, match="no groups"):
        pad([])


def test_pack_returns_no_arrays_for_an_empty_list():
    assert pack([], 3) == []
