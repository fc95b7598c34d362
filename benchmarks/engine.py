"""The scripted engine of the standard workload. It delays first turns until all episodes of a batch have sent one."""

import asyncio
import itertools
import sys

import uvloop

from rollout_service.chat import ChatModel
from rollout_service.testing import ScriptedVllm

from . import workload


async def serve(directory, turn_count, batch_size):
    """Print the engine's URL, then serve episodes of `turn_count` turns until stdin closes."""
    model = ChatModel.load(directory)
    calls, answers = (
        itertools.cycle(workload.make_completions(model.tokenizer.reference, is_final)) for is_final in (False, True)
    )
    result_end_id = model.tokenizer.control_token_ids["</tool_response>"]
    all_in_flight = asyncio.Barrier(batch_size)

    async def generate_completion(turn):
        result_count = turn.ids.count(result_end_id)
        if not result_count:
            await all_in_flight.wait()
        return next(calls if result_count < turn_count - 1 else answers)

    async with ScriptedVllm(model, generate_completion, context_length=131072, keep_requests=0) as server:
        print(server.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)  # Returns when the benchmark exits.


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
