"""Typical tool loops on the real SDKs. They use nothing from the service except its base URL and API key."""

import asyncio
import json

import agents
import anthropic
import openai

agents.set_tracing_disabled(True)
ADD_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": ADD_PARAMETERS}}
]
SYSTEM_PROMPT = "Be brief."


def add(a: int, b: int) -> str:
    """Add two numbers."""
    return str(a + b)


def run_openai_loop(endpoint, stream):
    """Run a tool loop on the OpenAI SDK. Return the answer and the token count of the last request."""
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, *endpoint.messages]
    with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        while True:
            request = {"model": endpoint.model, "messages": messages, "tools": TOOLS, "temperature": 0.2}
            if stream:
                with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                    completion = events.get_final_completion()
            else:
                completion = client.chat.completions.create(**request)
            message = completion.choices[0].message
            messages.append(message)
            if completion.choices[0].finish_reason != "tool_calls":
                return message.content, completion.usage.total_tokens
            for call in message.tool_calls:
                result = add(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def run_anthropic_loop(endpoint, stream):
    """Run a tool loop on the Anthropic SDK. Return the answer and the token count of the last request."""
    messages = endpoint.messages
    tools = [{"name": "add", "description": "Add two numbers.", "input_schema": ADD_PARAMETERS}]
    with anthropic.Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        while True:
            request = {"model": endpoint.model, "system": SYSTEM_PROMPT, "messages": messages, "tools": tools}
            request |= {"max_tokens": 1024, "thinking": {"type": "adaptive"}}
            if stream:
                with client.messages.stream(**request) as events:
                    message = events.get_final_message()
            else:
                message = client.messages.create(**request)
            if message.stop_reason != "tool_use":
                return message.content[-1].text, message.usage.input_tokens + message.usage.output_tokens
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": add(**call.input)} for call in calls]
            messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def run_agents_sdk_loop(endpoint, stream):
    """Run an agent on the OpenAI Agents SDK. Return the answer and the token count of the last request."""

    async def run_agent():
        async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            agent = agents.Agent(
                name="Adder",
                instructions=SYSTEM_PROMPT,
                tools=[agents.function_tool(add)],
                model=agents.OpenAIChatCompletionsModel(endpoint.model, client),
                model_settings=agents.ModelSettings(include_usage=True),
            )
            if stream:
                result = agents.Runner.run_streamed(agent, endpoint.messages)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, endpoint.messages)
            return result.final_output, result.raw_responses[-1].usage.total_tokens

    return asyncio.run(run_agent())


SDK_LOOPS = {"openai": run_openai_loop, "anthropic": run_anthropic_loop, "agents": run_agents_sdk_loop}


class AddingAgent:
    """An agent environment that runs the tool loop of the SDK named in the task's args."""

    def reset(self, sdk: str, stream: bool):
        self.run_loop = SDK_LOOPS[sdk]
        self.stream = stream
        self.answer = None
        self.token_count = 0

    def run(self, endpoint):
        self.answer, self.token_count = self.run_loop(endpoint, self.stream)

    def get_reward(self):
        return {"answered": float(self.answer == "It is 7."), "tokens": self.token_count}
