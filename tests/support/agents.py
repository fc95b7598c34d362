"""Builds agent environments from plain functions."""

import openai


def make_user_message(text):
    """Return a user message."""
    return {"role": "user", "content": text}


def make_agent_class(run_agent):
    """Return an environment whose agent awaits `run_agent(chat)` and appends the return value to `results`."""

    class Agent:
        results = []  # noqa: RUF012

        async def run(self, endpoint):
            async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:

                async def chat(*messages, return_response=False, **fields):
                    response = await client.chat.completions.create(model="any", messages=messages, **fields)
                    return response if return_response else response.choices[0].message

                chat.client = client
                chat.endpoint = endpoint
                self.results.append(await run_agent(chat))

        def get_reward(self):
            return 1.0

    return Agent
