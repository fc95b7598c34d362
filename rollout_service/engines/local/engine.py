"""The embedded engine's asynchronous interface."""

import asyncio
import logging
import threading
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from ...chat import Tokenizer
from ...chat.tokenizer import SAMPLE_TEXT
from ...errors import SetupError, format_exception
from ...policy.engine_record import DEFAULT_LABEL, EngineIdentity
from ...policy.state import Policy
from ...settings import Settings
from ..protocol import EngineError, EngineInfo, EngineRejectedError, GenerationOutput, GenerationRequest, KVCacheInfo
from .attention import ATTENTION_IMPLEMENTATION
from .batch import ContinuousBatch, SequenceState
from .weights import read_weights

log = logging.getLogger(__name__)


class LocalEngine:
    """An `Engine` that runs `settings.model` on a dedicated thread of the service's process."""

    name = "the embedded engine"

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self.batch: ContinuousBatch | None = None
        self._thread: threading.Thread | None = None
        self._wakeup = threading.Event()
        self._abort_requested = threading.Event()
        self._step_lock = threading.Lock()
        self._label = DEFAULT_LABEL

    async def connect(self) -> EngineInfo:
        """Load the model and start the step loop, unless they are already running."""
        batch = self.batch
        if batch is None:
            batch = await asyncio.to_thread(self._load_model)
            self.batch = batch
            self._label = DEFAULT_LABEL
            self._thread = threading.Thread(target=self._run_step_loop, args=(batch,), name="engine", daemon=True)
            self._thread.start()
        context_length = min(batch.model.config.get_text_config().max_position_embeddings, batch.cache.max_tokens)
        cache_info = KVCacheInfo(self._settings.local_batch_size, None)
        return EngineInfo(self._settings.model, context_length, frozenset({"processed", "raw"}), (cache_info,))

    async def check_health(self) -> Literal["up", "down"]:
        """Return whether the thread of the step loop is alive."""
        return "up" if self._thread and self._thread.is_alive() else "down"

    async def fetch_identity(self) -> EngineIdentity:
        self._get_batch()
        return EngineIdentity(self._label)

    async def fetch_process_start_time(self) -> float | None:
        return None

    async def set_weight_label(self, label: str) -> None:
        self._label = label

    async def load_weights(self, directory: Path | None) -> None:
        """Read the checkpoint in `directory`, and replace the model's weights only if all of it is valid."""
        batch = self._get_batch()
        weights = await asyncio.to_thread(read_weights, batch.model, directory or self._settings.model)

        @torch.inference_mode()
        def activate_weights() -> None:
            with self._step_lock:
                batch.abort()
                batch.model.load_state_dict(weights)
                batch.cache.clear()

        await asyncio.to_thread(activate_weights)

    async def load_adapter(self, name: str, directory: Path) -> None:
        raise EngineRejectedError("it serves no LoRA adapters; merge the adapter, and publish the full weights")

    async def unload_adapter(self, name: str) -> None:
        """The embedded engine has no adapters."""

    async def abort_requests(self, policy_name: str) -> bool:
        """Abort the requests of all policies before the next step. They return the tokens sampled so far."""
        self._abort_requested.set()
        self._wakeup.set()
        return True

    async def generate(self, request: GenerationRequest, policy: Policy, rank: int | None = None) -> GenerationOutput:
        """Add `request` to the batch and wait for its output. `policy` and `rank` are unused."""
        batch = self._get_batch()
        max_token_id = request.prompt.max()
        vocab_size = batch.model.get_input_embeddings().num_embeddings
        if max_token_id >= vocab_size:
            raise EngineRejectedError(
                f"the prompt contains token id {max_token_id}, but the model has only {vocab_size} embeddings"
            )
        sequence = SequenceState(request)
        batch.add_sequence(sequence)
        self._wakeup.set()
        return await asyncio.wrap_future(sequence.result)

    async def disconnect(self) -> None:
        """Stop the step loop and fail all unfinished requests."""
        batch = self.batch
        self.batch = None
        self._wakeup.set()
        if batch and self._thread:
            await asyncio.to_thread(self._thread.join)
            for sequence in (*batch.running, *batch.waiting):
                sequence.fail(EngineError("the engine stopped"))

    def _get_batch(self) -> ContinuousBatch:
        if self.batch is None:
            raise EngineError("the model is not loaded")
        return self.batch

    @torch.inference_mode()
    def _run_step_loop(self, batch: ContinuousBatch) -> None:
        """Step `batch` whenever it has sequences, until the engine is disconnected."""
        while self.batch is batch:
            if not (batch.running or batch.waiting):
                self._wakeup.wait()
                self._wakeup.clear()
            with self._step_lock:
                if self._abort_requested.is_set():
                    self._abort_requested.clear()
                    batch.abort()
                try:
                    batch.step()
                except Exception as error:
                    log.exception("a step of the embedded engine failed")
                    batch.fail_running_sequences(EngineError(format_exception(error)))

    @torch.inference_mode()
    def _load_model(self) -> ContinuousBatch:
        """Load the model and return an empty batch for it. Raise `SetupError` if its architecture is unsupported."""
        settings = self._settings
        has_gpu = torch.cuda.is_available()
        dtype = "float32" if settings.local_dtype == "auto" and not has_gpu else settings.local_dtype
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype, attn_implementation="eager")
            model.to("cuda" if has_gpu else "cpu").eval()
        except Exception as error:
            raise SetupError(f"--engine local: cannot load {settings.model!r}. {format_exception(error)}") from None

        disable_progress_bar()  # Otherwise every weight update writes a progress bar to the log.

        # The attention implementation supports only full and sliding-window attention. Detect other architectures
        # by comparing its next-token distribution with that of eager attention.
        ids = self._tokenizer.encode_text(SAMPLE_TEXT)[:24].tolist()
        expected = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, -1].float().softmax(-1)
        tolerance = 1e-3 if model.dtype == torch.float32 else 0.2
        try:
            model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
            batch = ContinuousBatch(model, self._tokenizer, settings.local_batch_size, settings.local_cache_bytes)
            batch.forward(0, [ids[:-1]])
            actual = batch.forward(0, [ids[-1:]])[0, 0].softmax(-1)
            l1_distance = float((actual - expected).abs().sum())
            reason = None if l1_distance < tolerance else "its logits differ from those of eager attention"
        except Exception as error:
            reason = format_exception(error)
        if reason:
            raise SetupError(f"--engine local cannot run a {type(model).__name__} exactly ({reason}); use vLLM")
        return batch
