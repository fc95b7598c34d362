"""A scripted OpenAI-compatible chat API, and a service that uses it."""

import contextlib
import inspect
import time
from types import SimpleNamespace

from aiohttp import web

from tests.support.harness import start_service

API_KEY = "sk-not-a-real-key"
CALCULATOR = {"env": "calculator", "args": {"answer": "84"}}


def make_chat_response(content=None, finish_reason="stop", usage=(10, 5), **message_fields):
    """Return a chat completion response. `usage` is the prompt and completion token counts."""
    message = {"role": "assistant", "content": content, "refusal": None, **message_fields}
    return web.json_response(
        {
            "choices": [{"message": message, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]},
        }
    )


def make_tool_call_response(name="calculator", arguments='{"expression": "12 * 7"}', **fields):
    """Return a response with one tool call, which has an API-specific `signature` field."""
    function = {"name": name, "arguments": arguments}
    call = {"id": "api-call-id", "type": "function", "function": function, "signature": "s"}
    return make_chat_response(None, "tool_calls", tool_calls=[call], **fields)


def run_calculator_script(body):
    """Call the calculator, then answer after its result."""
    if body["messages"][-1]["role"] == "tool":
        return make_chat_response("It is 84.")
    return make_tool_call_response(reasoning="Multiply.")


def make_response_script(*responses):
    """Return a script that sends `responses` in order, and a final answer to every later request."""
    remaining = iter(responses)
    return lambda _: next(remaining, make_chat_response("Done."))


@contextlib.asynccontextmanager
async def start_chat_api(script):
    """Serve a chat API on loopback that responds with `script(body)` and records request bodies and times."""
    api = SimpleNamespace(bodies=[], times=[], script=script)

    async def handle_completion(request):
        assert request.headers["authorization"] == f"Bearer {API_KEY}"
        api.times.append(time.monotonic())
        body = await request.json()
        api.bodies.append(body)
        response = api.script(body)
        return await response if inspect.isawaitable(response) else response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle_completion)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    api.url = f"openai+http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield api
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def start_chat_api_service(script, envs=None, **settings):
    """Start a service on a scripted chat API, and yield its harness."""
    async with (
        start_chat_api(script) as api,
        start_service(envs=envs, engine=api, engine_api_key=API_KEY, **settings) as harness,
    ):
        yield harness
