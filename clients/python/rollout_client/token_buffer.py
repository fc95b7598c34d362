"""The token buffer and the prefix merge.

Only `add_context` and `add_sampled` write to a buffer, so its ids, mask, logprobs and versions stay aligned.
"""

from array import array
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from .types import FloatArray, Segment, TokenIdArray, TopLogprobs, VersionSpan

CANDIDATE_DTYPE = np.dtype([("id", np.int32), ("logprob", np.float32)])
TopCandidates = npt.NDArray[np.void]
"""One row of `CANDIDATE_DTYPE` items for each sampled token."""


@dataclass(frozen=True, slots=True)
class SampledSpan:
    """Consecutive tokens that one policy version sampled."""

    ids: TokenIdArray
    logprobs: FloatArray
    version: int
    top: TopCandidates | None = None

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.logprobs):
            raise ValueError(f"{len(self.ids)} sampled ids have {len(self.logprobs)} logprobs")
        if self.top is not None and len(self.top) != len(self.ids):
            raise ValueError(f"{len(self.ids)} sampled ids have {len(self.top)} rows of top logprobs")

    def __getitem__(self, token_range: slice) -> "SampledSpan":
        top = None if self.top is None else self.top[token_range]
        return SampledSpan(self.ids[token_range], self.logprobs[token_range], self.version, top)


class TokenBuffer:
    """An append-only token sequence that records which of its tokens were sampled."""

    def __init__(self) -> None:
        self._ids = array("i")
        self._sampled_spans: list[tuple[int, SampledSpan]] = []

    def __len__(self) -> int:
        return len(self._ids)

    def add_context(self, ids: TokenIdArray) -> None:
        """Append `ids` as tokens that were not sampled, and so are not trained."""
        self._ids.frombytes(ids.astype(np.int32, copy=False).tobytes())

    def add_sampled(self, span: SampledSpan) -> None:
        """Append the sampled tokens of `span`."""
        self._sampled_spans.append((len(self), span))
        self.add_context(span.ids)

    def get_token_ids(self) -> TokenIdArray:
        """Return a read-only copy of all token ids."""
        return np.frombuffer(self._ids.tobytes(), np.int32)

    def build_segment(self) -> Segment:
        """Build the training segment of the buffer's current content."""
        mask = np.zeros(len(self), np.uint8)
        logprobs = np.zeros(len(self), np.float32)
        versions = []
        for start, span in self._sampled_spans:
            end = start + len(span.ids)
            mask[start:end] = 1
            logprobs[start:end] = span.logprobs
            versions.append(VersionSpan(start, end, span.version))
        prompt_length = versions[0].start if versions else len(self)
        return Segment(self.get_token_ids(), mask, logprobs, prompt_length, versions, self._build_top_logprobs())

    def _build_top_logprobs(self) -> TopLogprobs | None:
        rows = [span.top for _, span in self._sampled_spans if span.top is not None]
        if not rows:
            return None
        top = np.concatenate(rows)
        return TopLogprobs(top.shape[1], top["id"].flatten(), top["logprob"].flatten())


class TokenBufferSet(list[TokenBuffer]):
    """The token buffers of one episode. A prompt can extend any of them."""

    def add_prompt(self, prompt: TokenIdArray) -> int:
        """Write `prompt` to the longest buffer that is a prefix of it, or else to a new one. Return that index."""
        matches = (
            index for index, buffer in enumerate(self) if np.array_equal(prompt[: len(buffer)], buffer.get_token_ids())
        )
        index = max(matches, key=lambda match: len(self[match]), default=len(self))
        if index == len(self):
            self.append(TokenBuffer())
        self[index].add_context(prompt[len(self[index]) :])
        return index
