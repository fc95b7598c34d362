"""Continuous batching. Sequences are added and removed between steps; running ones occupy the first cache rows."""

import random
from collections import deque
from concurrent.futures import Future
from typing import Any, Literal

import numpy as np
import torch

from rollout_client.invariants import PLACEHOLDER_LOGPROB
from rollout_client.token_buffer import CANDIDATE_DTYPE

from ...chat import Tokenizer
from ..protocol import GenerationOutput, GenerationRequest
from .attention import AttentionMetadata
from .cache import RowCache
from .sampler import sample_token

_PREFILL_CHUNK_TOKENS = 512


class SequenceState:
    """One generation request, the tokens sampled for it so far, and the future that receives its output."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.result: Future[GenerationOutput] = Future()
        self.prompt_ids: list[int] = request.prompt.tolist()
        self.output_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[list[tuple[int, float]]] = []
        self._prompt_logprobs: list[float] = []
        self._cached_token_count: int | None = None
        self._rng = random.Random(request.seed)

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    def record_prefill(self, cached_token_count: int, prompt_logprobs: list[float]) -> None:
        """Record the length of the prefix cache hit and the logprobs of the scored prompt tokens."""
        self._cached_token_count = min(cached_token_count, len(self.prompt_ids))
        self._prompt_logprobs += prompt_logprobs

    def sample_next_token(self, logits: torch.Tensor, tokenizer: Tokenizer) -> None:
        """Append a token sampled from `logits`, and finish the sequence if it meets a stop condition."""
        request = self.request
        token, logprobs = sample_token(logits, request.sampling, self.prompt_ids, self.output_ids, self._rng.random())
        self.output_ids.append(token)
        self._logprobs.append(float(logprobs[token]))
        if request.sampling.top_logprobs:
            values, ids = logprobs.clamp(min=PLACEHOLDER_LOGPROB).topk(request.sampling.top_logprobs)
            self._top_logprobs.append(list(zip(ids.tolist(), values.tolist(), strict=True)))
        if token in request.stop_ids:
            self.finish("stop")
        elif tokenizer.ends_with_stop_string(self.output_ids, request.sampling.stop):
            self.finish("stop", stopped_by_string=True)
        elif len(self.output_ids) == request.max_tokens:
            self.finish("length")

    def finish(self, reason: Literal["stop", "length", "abort"], stopped_by_string: bool = False) -> None:
        """Resolve `result` with the tokens sampled so far, unless it is already resolved or cancelled."""
        ids = np.array(self.output_ids, np.int32)
        logprobs = np.array(self._logprobs, np.float32)
        top_logprobs = np.array(self._top_logprobs, CANDIDATE_DTYPE) if self._top_logprobs else None
        prompt_logprobs = np.array(self._prompt_logprobs, np.float32)
        if not self.result.done() and self.result.set_running_or_notify_cancel():
            self.result.set_result(
                GenerationOutput(
                    ids,
                    logprobs,
                    reason,
                    stopped_by_string,
                    (),
                    top_logprobs,
                    prompt_logprobs,
                    self._cached_token_count,
                )
            )

    def fail(self, error: Exception) -> None:
        """Resolve `result` with `error`, unless it is already resolved or cancelled."""
        if not self.result.done() and self.result.set_running_or_notify_cancel():
            self.result.set_exception(error)


class ContinuousBatch:
    """Runs `model` on up to `max_rows` sequences per step, with a KV cache of at most `max_bytes`.

    Only `add_sequence` may be called from another thread.
    """

    def __init__(self, model: Any, tokenizer: Tokenizer, max_rows: int, max_bytes: int) -> None:
        self.model = model
        self._tokenizer = tokenizer
        self.cache = RowCache(model.config.get_text_config(), model.get_input_embeddings().weight, max_rows, max_bytes)
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        """The sequence at index i occupies cache row i."""
        self.step_count = 0
        self.computed_token_count = 0

    def add_sequence(self, sequence: SequenceState) -> None:
        """Queue `sequence` until a cache row is free."""
        self.waiting.append(sequence)

    def step(self) -> None:
        """Update the set of running sequences, then sample one token for each."""
        self._remove_finished_sequences()
        max_length = max(map(len, self.running), default=0)
        if max_length > self.cache.row_capacity:
            self.cache.resize(max_length)
            # A cache with longer rows may have fewer of them. Preempt the sequences that lost theirs.
            while len(self.running) > self.cache.row_count:
                self.waiting.appendleft(self.running.pop())
        self._admit_waiting_sequences()
        if self.running:
            last_ids = [[(sequence.output_ids or sequence.prompt_ids)[-1]] for sequence in self.running]
            logits = self.forward(0, last_ids)[:, -1]
            self.step_count += 1
            for sequence, row_logits in zip(self.running, logits, strict=True):
                sequence.sample_next_token(row_logits, self._tokenizer)

    def forward(self, first_row: int, ids: list[list[int]], logits_to_keep: int = 1) -> torch.Tensor:
        """Append `ids` to consecutive cache rows, starting at `first_row`.

        Return the logits at the last `logits_to_keep` positions of each row.
        """
        rows = slice(first_row, first_row + len(ids))
        device = self.cache.tensor.device
        cached_lengths = [len(row_ids) for row_ids in self.cache.token_ids[rows]]
        positions = torch.tensor(cached_lengths, device=device)[:, None] + torch.arange(len(ids[0]), device=device)
        metadata = AttentionMetadata(self.cache.tensor[:, :, rows], positions, max(cached_lengths) + len(ids[0]))
        output = self.model(
            input_ids=torch.tensor(ids, device=device),
            position_ids=positions,
            use_cache=False,
            logits_to_keep=logits_to_keep,
            attention_metadata=metadata,
        )
        self.cache.append_token_ids(rows, ids)
        self.computed_token_count += positions.numel()
        logits: torch.Tensor = output.logits.float()
        return logits

    def abort(self) -> None:
        """Finish all waiting and running sequences with the reason `abort`."""
        while self.waiting:
            self.waiting.popleft().finish("abort")
        for sequence in self.running:
            sequence.finish("abort")
        self.running.clear()

    def fail_running_sequences(self, error: Exception) -> None:
        """Fail all running sequences with `error` and clear the cache."""
        while self.running:
            self.running.pop().fail(error)
        self.cache.clear()

    def _remove_finished_sequences(self) -> None:
        for row in reversed(range(len(self.running))):
            if self.running[row].result.done():
                self.cache.swap_rows(row, len(self.running) - 1)
                self.running[row] = self.running[-1]
                self.running.pop()

    def _admit_waiting_sequences(self) -> None:
        while self.waiting:
            sequence = self.waiting[0]
            if sequence.result.done():
                self.waiting.popleft()
                continue
            row = len(self.running)
            if len(sequence) > self.cache.row_capacity or row == self.cache.row_count:
                max_length = max(map(len, [sequence, *self.running]))
                row_count, _ = self.cache.compute_shape(max_length)
                if row >= row_count:
                    return
                self.cache.resize(max_length)
            self.running.append(self.waiting.popleft())
            self._prefill(row, sequence)

    def _prefill(self, row: int, sequence: SequenceState) -> None:
        """Fill cache row `row` with all tokens of `sequence` except the last, which the batched step computes."""
        ids = sequence.prompt_ids + sequence.output_ids
        unscored_ids = ids[: -1 - sequence.request.scored_token_count]
        self.cache.load_longest_prefix(row, np.array(unscored_ids, np.int32))
        cached_token_count = len(self.cache.token_ids[row])
        for start in range(cached_token_count, len(unscored_ids), _PREFILL_CHUNK_TOKENS):
            self.forward(row, [unscored_ids[start : start + _PREFILL_CHUNK_TOKENS]])
        prompt_logprobs: list[float] = []
        for start in range(len(unscored_ids), len(ids) - 1, _PREFILL_CHUNK_TOKENS):
            chunk = ids[start : start + _PREFILL_CHUNK_TOKENS + 1]
            logprobs = self.forward(row, [chunk[:-1]], logits_to_keep=len(chunk) - 1)[0].log_softmax(-1)
            prompt_logprobs += logprobs[range(len(chunk) - 1), chunk[1:]].tolist()
        sequence.record_prefill(cached_token_count, prompt_logprobs)
