"""Hostile values from any source leave the service running, and each task ends in exactly one readable group."""

import contextlib
import functools
import logging
import random
import sys

import httpx
import msgspec
import numpy as np
import pytest

from rollout_service.envs import EnvironmentFailure, Feedback
from rollout_service.envs.spec import EnvironmentSpec
from rollout_service.errors import SetupError
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service


class ExitingError(EnvironmentFailure):
    def __str__(self):
        sys.exit(3)

    def __bool__(self):
        sys.exit(3)


DEEP_LIST = functools.reduce(lambda inner, _: [inner], range(2000), [])
VALUES = [10**5000, 2**64, DEEP_LIST, "\ud800", {"\ud800": b"\xff"}, float("nan"), np.ones(2), object(), {1}]
ERRORS = [SystemExit(1), KeyboardInterrupt(), GeneratorExit(), StopIteration(), ExitingError(), OSError("\ud800")]
HOSTILE_VALUES = [*VALUES, *ERRORS]
ENTRY_POINTS = ["reset", "result", "text", "reward", "inline", "is_done", "get_reward", "reward_function", "raise"]
JSON_TEXTS = [
    "9" * 5000,
    str(2**64),
    str(-(2**63) - 1),
    "1e999",
    "NaN",
    "null",
    "true",
    "[]",
    '{"a": {}}',
    '"\\ud800"',
    '{"\\udc00": 1}',
    '"\\u0000"',
    *("[" * depth + "]" * depth for depth in (60, 600, 5000)),
    '{"a":' * 600 + "1" + "}" * 600,
]
TASK_FIELDS = [
    '"prompt": %s',
    '"prompt": [{"role": "user", "content": %s}]',
    '"prompt": [{"role": "user", "content": "Go.", "name": %s}]',
    *(f'"prompt": "Go.", "{name}": %s' for name in ("id", "n", "env", "hint", "date")),
    *(f'"prompt": "Go.", "{name}": {{"value": %s}}' for name in ("metadata", "chat_template_kwargs")),
    *(f'"prompt": "Go.", "sampling": {{"{name}": %s}}' for name in ("seed", "top_k", "temperature", "stop")),
    *(f'"prompt": "Go.", "budget": {{"{name}": %s}}' for name in ("max_turns", "max_turn_tokens", "timeout_s")),
    '"prompt": "Go.", "env": "echo", "args": {"value": %s}',
]
USER_MESSAGE = '{"role": "user", "content": "Go."}'
AGENT_REQUEST_FIELDS = [
    '"messages": %s',
    '"messages": [{"role": "user", "content": %s}]',
    f'"messages": [{USER_MESSAGE}, {{"role": "assistant", "tool_calls": [{{"id": "a", "type": "function", '
    '"function": {"name": "echo", "arguments": %s}}]}, {"role": "tool", "tool_call_id": "a", "content": "ok"}]',
    *(f'"messages": [{USER_MESSAGE}], "{name}": %s' for name in ("max_tokens", "stop", "tools", "tool_choice", "seed")),
    f'"messages": [{USER_MESSAGE}], "tools": [{{"type": "function", "function": {{"name": "echo", '
    '"parameters": {"type": "object", "properties": {"value": {"enum": [%s]}}}}}]',
]
MODEL_OUTPUTS = [
    "<tool_call>\n%s\n</tool_call>",
    '<tool_call>\n{"name": %s, "arguments": {}}\n</tool_call>',
    '<tool_call>\n{"name": "echo", "arguments": %s}\n</tool_call>',
    '<tool_call>\n{"name": "echo", "arguments": {"value": %s}}\n</tool_call>',
]


def score(environments, **_):
    return [environments[0]._get_value("reward_function", 1)]


class Hostile:
    reward_funcs = (score,)

    def reset(self, entry_point, value_index):
        self._entry_point = entry_point
        self._value = HOSTILE_VALUES[value_index]
        self._has_responded = False
        return self._get_value("reset", None)

    def work(self):
        if self._entry_point == "raise":
            raise self._value
        return self._get_value("result", "ok")

    def respond(self, message):
        if self._has_responded:
            return None
        self._has_responded = True
        return Feedback(
            self._get_value("text", "More."), self._get_value("reward", 0), self._get_value("inline", False)
        )

    def is_done(self):
        return self._get_value("is_done", False)

    def get_reward(self):
        return self._get_value("get_reward", 1)

    def _get_value(self, entry_point, default):
        return self._value if entry_point == self._entry_point else default


class Echo:
    reward_funcs = (lambda completions, **_: [1] * len(completions),)

    def reset(self, value=None):
        pass

    def echo(self, value):
        return value


@pytest.fixture(autouse=True)
def disable_logging():
    """pytest-xdist cannot transfer a captured log that contains a lone surrogate."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def create_cases(templates):
    """Return each template filled with each hostile JSON text, in a seeded random order."""
    cases = [template % text for template in templates for text in JSON_TEXTS]
    random.Random(0).shuffle(cases)
    return cases


async def assert_one_readable_group_per_task(harness, task_count):
    """Wait for the end of the run, read its groups in both formats, and return them."""
    await harness.client.close_run()
    groups = [group async for group in harness.client.stream()]
    assert len({group.task_id for group in groups}) == len(groups) == task_count
    for media_type, decode in [("json", msgspec.json.decode), ("msgpack", msgspec.msgpack.decode)]:
        cursor = 0
        while cursor < task_count:
            response = await harness.http.get(
                "/v1/runs/test/groups", params={"after": cursor}, headers={"Accept": f"application/{media_type}"}
            )
            page = decode(response.raise_for_status().content)["groups"]
            assert [group["seq"] for group in page[:1]] == [cursor + 1]
            cursor += len(page)
    assert (await harness.http.get("/readyz")).status_code == 200
    return groups


@pytest.mark.parametrize("isolated", [False, True])
async def test_values_from_environment_code(isolated):
    tasks = [
        {"prompt": "Go.", "env": "hostile", "args": {"entry_point": entry_point, "value_index": value_index}}
        for entry_point in ENTRY_POINTS
        for value_index in range(len(HOSTILE_VALUES))
    ]
    random.Random(0).shuffle(tasks)
    environments = {"hostile": {"target": f"{__name__}:Hostile", "isolated": isolated, "max_instances": 16}}
    async with start_service(make_script(tool_call("work"), "Done."), env=environments, max_attempts=1) as harness:
        await harness.client.submit(tasks)
        await assert_one_readable_group_per_task(harness, len(tasks))


async def test_values_in_tasks():
    async with start_service(envs={"echo": Echo}, max_attempts=1) as harness:
        statuses = []
        for fields in create_cases(TASK_FIELDS):
            body = f'{{"tasks": [{{{fields}}}]}}'
            response = await harness.http.post(
                "/v1/runs/test/tasks", content=body, headers={"Content-Type": "application/json"}
            )
            assert response.status_code < 500, fields[:200]
            statuses.append(response.is_success)
        assert any(statuses) and not all(statuses)
        await assert_one_readable_group_per_task(harness, sum(statuses))


async def test_values_in_tool_schemas():
    async with start_service(make_script(tool_call("echo", value=1), "Done."), max_attempts=1) as harness:
        names = []
        for index, value in enumerate(HOSTILE_VALUES):
            for keyword in ("default", "type", "description"):
                parameters = {"type": "object", "properties": {"value": {"type": "integer"} | {keyword: value}}}
                tool = {"type": "function", "function": {"name": "echo", "parameters": parameters}}
                name = f"{keyword}-{index}"
                with contextlib.suppress(SetupError):
                    cls = type("Tools", (), {"tools": [tool], "call_tool": lambda self, name, arguments: "ok"})
                    harness.service.environments[name] = EnvironmentSpec(name, cls)
                    names.append(name)
        responses = [
            await harness.http.post("/v1/runs/test/tasks", json={"tasks": [{"prompt": "Go.", "env": name}]})
            for name in names
        ]
        assert {response.status_code // 100 for response in responses} <= {2, 4}
        groups = await assert_one_readable_group_per_task(harness, sum(response.is_success for response in responses))
        assert any(group.status == "ok" for group in groups)
        assert (await harness.http.get("/v1/environments")).status_code == 200


async def test_values_in_agent_requests():
    cases = create_cases(AGENT_REQUEST_FIELDS)
    statuses = {}

    class Agent:
        def reset(self, case_index):
            self._fields = cases[case_index]

        async def run(self, endpoint):
            headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
            response = await http.post(
                f"{endpoint.base_url}/chat/completions", content=f'{{"model": "any", {self._fields}}}', headers=headers
            )
            statuses[self._fields[:200]] = response.status_code

    async with httpx.AsyncClient(timeout=60) as http, start_service(envs={"agent": Agent}, max_attempts=1) as harness:
        await harness.client.submit([{"env": "agent", "args": {"case_index": index}} for index in range(len(cases))])
        await assert_one_readable_group_per_task(harness, len(cases))
    assert {fields: status for fields, status in statuses.items() if status >= 500} == {}
    assert 200 in statuses.values()


async def test_values_in_model_output():
    cases = create_cases(MODEL_OUTPUTS)
    outputs = iter(cases)
    async with start_service(lambda turn: next(outputs), {"echo": Echo}, max_attempts=1) as harness:
        await harness.client.submit([{"prompt": "Go.", "env": "echo", "budget": {"max_turns": 1}}] * len(cases))
        groups = await assert_one_readable_group_per_task(harness, len(cases))
    assert [group.error for group in groups if group.status != "ok"] == []
