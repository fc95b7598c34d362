"""A scripted engine that always calls the tool. A greedy request takes `GREEDY_DELAY_S` seconds."""

import argparse
import asyncio
import itertools
import resource

import uvloop

from rollout_service.chat import ChatModel
from rollout_service.testing import ScriptedVllm

from .. import workload

GREEDY_DELAY_S = 10


async def serve(directory, port):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    model = ChatModel.load(directory)
    calls = itertools.cycle(workload.make_completions(model.tokenizer.reference, is_final=False))

    async def generate_completion(turn):
        if turn.request["temperature"] == 0:
            await asyncio.sleep(GREEDY_DELAY_S)
        return next(calls)

    async with ScriptedVllm(model, generate_completion, context_length=2**18, port=port, keep_requests=0):
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--port", type=int)
    uvloop.run(serve(**vars(parser.parse_args())))
