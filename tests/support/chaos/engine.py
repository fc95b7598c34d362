"""A scripted engine that solves the chaos workload correctly, with a random delay per request."""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import random
import re

import uvloop
from aiohttp import web

from rollout_service.chat import ChatModel
from rollout_service.testing import ScriptedVllm, tool_call
from tests.support.chaos.workload import ENGINE_CRASH_PROMPT, get_rejection_log_path


async def generate_completion(port, turn):
    """Call `add` with the next number of the prompt, or answer when none remains."""
    if ENGINE_CRASH_PROMPT in turn.text:
        os._exit(1)
    with contextlib.suppress(FileNotFoundError), get_rejection_log_path(port).open("r+") as rejection_log:
        rejection_log.seek(0, os.SEEK_END)
        rejection_log.write("503\n")
        raise web.HTTPServiceUnavailable
    await asyncio.sleep(random.uniform(0.1, 0.5))
    numbers, history = re.search(r"Add up (\[.*?\])\.(.*)", turn.text, re.DOTALL).groups()
    remaining = json.loads(numbers)[history.count("</tool_response>") :]
    completion = tool_call("add", number=remaining[0]) if remaining else "That is all."
    # After an engine crash, the service requests the first token of a turn separately.
    return completion.removeprefix(turn.text.rpartition("<|im_start|>assistant\n")[2])


async def serve(model, port):
    script = functools.partial(generate_completion, port)
    async with ScriptedVllm(ChatModel.load(model), script, port=port, keep_requests=0):
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    uvloop.run(serve(**vars(parser.parse_args())))
