"""Compares the embedded engine with sequential `generate` calls, on SmolLM2-135M in float32."""

import time

from rollout_client import Client
from tests.support.commands import start_service_process
from tests.support.models import SMOLLM

from .harness import print_header, print_row

EPISODE_COUNT = 32
MAX_TURN_TOKENS = 64
BASELINE_EPISODE_COUNT = 4


def measure_embedded_engine(harness):
    """Print the sampled tokens per second of the embedded engine and of the baseline."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompts = [f"Tell me a long story about the number {index}." for index in range(harness.scale_count(EPISODE_COUNT))]
    with (
        start_service_process(harness.directory, "--model", SMOLLM, "--engine", "local") as service,
        Client(service.url) as client,
    ):
        client.rollout([{"prompt": "Hi.", "budget": {"max_turn_tokens": 4}}])
        start_time = time.perf_counter()
        groups = client.rollout(
            [{"prompt": prompt, "budget": {"max_turn_tokens": MAX_TURN_TOKENS}} for prompt in prompts]
        )
        elapsed = time.perf_counter() - start_time
    service_rate = sum(int(group.trajectories[0].segments[0].loss_mask.sum()) for group in groups) / elapsed

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")

    def count_generated_tokens(prompt):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=MAX_TURN_TOKENS, do_sample=True, top_k=0)
        return output.shape[1] - inputs["input_ids"].shape[1]

    count_generated_tokens("Hi.")
    start_time = time.perf_counter()
    baseline_rate = sum(map(count_generated_tokens, prompts[:BASELINE_EPISODE_COUNT])) / (
        time.perf_counter() - start_time
    )
    print_header("Embedded, tokens per second", "`generate`", "Ratio")
    print_row(service_rate, baseline_rate, service_rate / baseline_rate)
