"""A replacement for `vllm serve` that runs the scripted engine, for tests of supervision and deployment."""

import argparse
import asyncio
import pkgutil

from rollout_service.chat import ChatModel
from rollout_service.testing import ScriptedVllm


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--logprobs-mode")
    parser.add_argument("--middleware")
    options, _ = parser.parse_known_args()
    if options.middleware:  # Like vLLM, fail to start if the middleware cannot be imported and created.
        print("loaded middleware", type(pkgutil.resolve_name(options.middleware)(None)).__name__, flush=True)
    async with ScriptedVllm(ChatModel.load(options.model), port=options.port, logprobs_mode=options.logprobs_mode):
        await asyncio.sleep(300)


if __name__ == "__main__":
    asyncio.run(main())
