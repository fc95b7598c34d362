"""The HTTP API: task ids, pages, streams, acks, limits, errors and authentication."""

import asyncio
import json

import httpx
import msgspec
import numpy as np
import pytest

from rollout_client import AsyncClient, ServiceError
from rollout_service.api import groups as group_routes
from rollout_service.settings import Settings
from rollout_service.store import claims
from rollout_service.testing import tool_call
from tests.support.harness import make_script, start_service
from tests.support.waiting import wait_until

RUN_PATH = "/v1/runs/test"


def make_tasks(count, first_index=0):
    return [{"id": f"t{number}", "prompt": f"Task {number}."} for number in range(first_index, first_index + count)]


async def run_tasks(harness, count):
    """Submit `count` tasks and wait until they have finished."""
    batch = make_tasks(count)
    await harness.client.submit(batch)
    for task in batch:
        await harness.client.task(task["id"], wait_s=30)


def get_status_and_code(response):
    return response.status_code, response.json()["error"]["code"]


async def parse_events(response):
    """Yield the server-sent events of `response` as dicts. A comment line has the key ''."""
    event = {}
    async for line in response.aiter_lines():
        if line:
            name, _, event[name] = line.partition(": ")
        else:
            yield event
            event = {}


def make_blocking_script(release):
    """Return a script that blocks prompts containing "slow" until the event `release` is set."""

    async def script(turn):
        if "slow" in turn.text:
            await release.wait()
        return "Done."

    return script


async def test_submitted_task_is_returned_in_json_and_msgpack():
    async with start_service() as harness:
        submitted = await harness.http.post(
            f"{RUN_PATH}/tasks", content=json.dumps({"tasks": [{"prompt": "Hi", "n": 2}]})
        )
        page = (await harness.http.get(f"{RUN_PATH}/groups?wait=30")).json()
        msgpack_response = await harness.http.get(f"{RUN_PATH}/groups", headers={"accept": "application/msgpack"})
        state = (await harness.http.get(f"{RUN_PATH}/tasks/{submitted.json()['task_ids'][0]}")).json()
        (run,) = (await harness.http.get("/v1/runs")).json()["runs"]
    assert (submitted.status_code, submitted.json()["duplicates"], page["cursor"], page["pending"]) == (202, [], 1, 0)
    assert (state["state"], state["group"]) == ("finished", page["groups"][0])
    plain, raw = (
        p["groups"][0]["trajectories"][1]["segments"][0]
        for p in (page, msgspec.msgpack.decode(msgpack_response.content))
    )
    for name, dtype in (("token_ids", "<i4"), ("loss_mask", "u1"), ("logprobs", "<f4")):
        assert np.array(plain[name], dtype).tobytes() == raw[name]
    counts = {"groups_ok": 1, "sampled_tokens": 6, "stop_answered": 2, "trajectories": 2, "turns": 2}
    durations = {name: run["stats"].pop(name) for name in ("wait_s", "generate_s", "tool_s", "score_s")}
    assert durations["generate_s"] > durations["tool_s"] == 0
    assert run["stats"] == counts | {"segments": 2, "prefix_mismatches": 0, "merge_ratio": 1}


async def test_resubmitted_id_is_a_duplicate_or_a_conflict():
    async with start_service() as harness:
        await run_tasks(harness, 2)
        explicit_task = {"prompt": [{"role": "user", "content": "Task 0."}], "id": "t0", "n": 1}
        receipt = await harness.client.submit([explicit_task, *make_tasks(1, 2), *make_tasks(1, 2)])
        assert (receipt.task_ids, receipt.duplicates) == (["t0", "t2", "t2"], ["t0", "t2"])
        conflict = await harness.http.post(
            f"{RUN_PATH}/tasks", json={"tasks": [*make_tasks(1, 3), {"id": "t1", "prompt": "Other."}]}
        )
        assert get_status_and_code(conflict) == (409, "id_conflict") and "tasks[1].id" in conflict.text
        await harness.client.close_run()
        assert (await harness.client.submit(make_tasks(3))).duplicates == ["t0", "t1", "t2"]
        assert get_status_and_code(await harness.http.post(f"{RUN_PATH}/tasks", json={"tasks": make_tasks(1, 9)})) == (
            409,
            "run_closed",
        )
        assert sorted([group.task_id async for group in harness.client.stream()]) == ["t0", "t1", "t2"]
    assert len(harness.engine.requests) == 3


@pytest.mark.parametrize("task_id", ["a/b", "..", "a b?c#d%2F", "数据-1", "/x/"])
async def test_any_id_can_be_looked_up(task_id):
    async with start_service() as harness:
        await harness.run_group(id=task_id)
        assert (await harness.client.task(task_id)).group.task_id == task_id


async def test_reading_deletes_nothing_and_acks_only_move_forward():
    async with start_service() as harness:
        await run_tasks(harness, 10)
        first = await harness.client.pull(limit=4)
        again = await harness.client.pull(limit=4)
        assert first == again and [group.seq for group in first.groups] == [1, 2, 3, 4]
        assert [(await harness.client.ack(cursor)).acked for cursor in (4, 2)] == [4, 4]
        rest = await harness.client.pull()
        assert ([group.seq for group in rest.groups], rest.ended) == ([5, 6, 7, 8, 9, 10], False)
        assert (await harness.client.pull(after=0)).cursor == 10
        assert (await harness.client.ack(10)).unacked_bytes == 0
        assert get_status_and_code(await harness.http.get(f"{RUN_PATH}/groups?after=11")) == (409, "cursor_past_end")
        assert get_status_and_code(await harness.http.post(f"{RUN_PATH}/ack", json={"cursor": 11})) == (
            409,
            "cursor_past_end",
        )


async def test_acked_groups_expire_except_after_a_checkpoint():
    async with start_service(retention_s=0) as harness:
        await run_tasks(harness, 6)
        await harness.client.ack(5, keep_after=3)
        async with asyncio.timeout(30):
            while (await harness.client.info()).expired < 3:
                await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)
        assert [group.seq for group in (await harness.client.pull(after=3)).groups] == [4, 5, 6]
        for path in ("groups?after=2", "stream?after=0"):
            response = await harness.http.get(f"{RUN_PATH}/{path}")
            assert get_status_and_code(response) == (410, "expired")
            assert response.json()["error"]["field"] == "after"
        assert len((await harness.client.submit(make_tasks(6))).duplicates) == 6


async def test_cursor_of_a_deleted_run_is_rejected_by_the_recreated_run():
    async with start_service() as harness, AsyncClient(harness.service.url, "test") as old_reader:
        await run_tasks(harness, 3)
        await old_reader.pull()
        await harness.client.delete_run()
        assert get_status_and_code(await harness.http.get(RUN_PATH)) == (404, "unknown_run")
        await run_tasks(harness, 5)
        assert get_status_and_code(await harness.http.get(f"{RUN_PATH}/groups?after=3")) == (409, "foreign_cursor")
        for cursor in (0, 2):  # Cursors that the new run returned are valid.
            assert (await harness.http.get(f"{RUN_PATH}/groups?after={cursor}&limit=2")).json()["cursor"] == cursor + 2
        with pytest.raises(ServiceError, match="foreign_cursor"):
            await old_reader.pull(after=3)


async def test_stream_resumes_from_last_event_id_and_ends_with_the_run(monkeypatch):
    monkeypatch.setattr(group_routes, "HEARTBEAT_INTERVAL_S", 0.05)
    release = asyncio.Event()
    async with start_service(make_blocking_script(release)) as harness:
        await harness.client.submit([{"prompt": "slow", "id": "slow-task"}, *make_tasks(2)])
        async with harness.http.stream("GET", f"{RUN_PATH}/stream") as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            assert response.headers["x-accel-buffering"] == "no"
            seen = []
            async for event in parse_events(response):
                seen.append(event.get("id", event.get("")))
                if seen[-3:] == ["2", "heartbeat", "heartbeat"]:
                    break
        release.set()
        await harness.client.close_run()
        async with harness.http.stream("GET", f"{RUN_PATH}/stream?after=0", headers={"last-event-id": "1"}) as response:
            rest = [event async for event in parse_events(response) if "event" in event]
    assert [number for number in seen if number != "heartbeat"] == ["1", "2"]
    assert [(event["event"], event.get("id")) for event in rest] == [("group", "2"), ("group", "3"), ("end", None)]
    assert json.loads(rest[1]["data"])["task_id"] == "slow-task"


async def test_stream_delivers_a_multi_megabyte_group_intact():
    async with start_service() as harness:
        group = await harness.run_group(metadata={"text": "é\u2028" * 1_000_000})
        await harness.client.close_run()
        body = (await harness.http.get(f"{RUN_PATH}/stream?after=0")).content
    assert json.loads(body.split(b"\n")[2].removeprefix(b"data: "))["metadata"] == group.metadata
    assert len(group.metadata["text"]) == 2_000_000


async def test_cancel_finishes_running_and_queued_tasks_once():
    async with start_service(make_blocking_script(asyncio.Event()), max_episodes=1) as harness:
        await run_tasks(harness, 1)
        await harness.client.submit([{"id": name, "prompt": "slow", "metadata": {"name": name}} for name in "abc"])
        await wait_until(lambda: harness.engine.in_flight)
        assert [(await harness.client.task(name)).state for name in "ab"] == ["running", "queued"]
        assert get_status_and_code(await harness.http.post(f"{RUN_PATH}/cancel", json={"task_ids": ["a", "x"]})) == (
            404,
            "unknown_task",
        )
        assert await harness.client.cancel([]) == []
        assert await harness.client.cancel(["a", "a", "t0"]) == ["a"]
        assert await harness.client.cancel() == ["b", "c"]
        await wait_until(lambda: harness.engine.in_flight == harness.episode_count == 0)
        groups = (await harness.client.pull(after=1)).groups
    assert [(group.seq, group.status, group.metadata["name"]) for group in groups] == [
        (seq, "cancelled", name) for seq, name in enumerate("abc", 2)
    ]


async def test_small_run_is_not_starved_by_a_large_run():
    async with start_service(max_episodes=2) as harness, AsyncClient(harness.service.url, "evaluation") as other:
        await harness.client.submit(make_tasks(500))
        await other.rollout(["Go."] * 4)
        assert (await harness.client.info()).pending > 250


def make_nested_dict(depth):
    return {"a": make_nested_dict(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("task", "expected_message"),
    [
        ({"promt": "Hi"}, "tasks[1].promt: unknown field"),
        ({}, "tasks[1]: needs a prompt"),
        ("Hi", "tasks[1]: must be an object"),
        ({"prompt": 7}, "tasks[1].prompt: must be a string or a list"),
        ({"prompt": [{"role": "robot", "content": "Hi"}]}, "tasks[1].prompt[0].role"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "images"),
        ({"prompt": "Hi", "n": 0}, "tasks[1].n"),
        ({"prompt": "Hi", "n": 1025}, "1024"),
        ({"prompt": "Hi", "n": True}, "tasks[1].n"),
        ({"prompt": "Hi", "id": ""}, "tasks[1].id"),
        ({"prompt": "Hi", "env": "os:system"}, "tasks[1].env: 'os:system' is not registered"),
        ({"prompt": "Hi", "env": "calculator"}, "tasks[1].args: they do not match reset"),
        ({"prompt": "Hi", "args": {"answer": 1}}, "args are for an environment"),
        ({"prompt": "Hi", "sampling": {"temperature": 0.001}}, "tasks[1].sampling.temperature"),
        ({"prompt": "Hi", "sampling": {"stop": list("abcde")}}, "tasks[1].sampling.stop"),
        ({"prompt": "Hi", "sampling": {"stop_token_ids": [10**6]}}, "tasks[1].sampling.stop_token_ids"),
        ({"prompt": "Hi", "budget": {"max_turns": 0}}, "tasks[1].budget.max_turns"),
        ({"prompt": "Hi", "chat_template_kwargs": {"messages": []}}, "tasks[1].chat_template_kwargs"),
        ({"prompt": "Hi", "metadata": {"big": 2**70}}, "tasks[1].metadata"),
        ({"prompt": "Hi", "metadata": make_nested_dict(70)}, "nested more than 64"),
    ],
    ids=str,
)
async def test_invalid_task_rejects_the_whole_submission(task, expected_message):
    async with start_service() as harness:
        response = await harness.http.post(f"{RUN_PATH}/tasks", json={"tasks": [{"prompt": "Fine."}, task]})
        assert (await harness.http.get("/v1/runs")).json() == {"runs": []}
    assert response.status_code == 422 and expected_message in response.json()["error"]["message"]


async def test_invalid_requests_share_one_error_format():
    async def generate_chunks():
        for _ in range(3):
            yield b" " * 200_000

    async with start_service(max_body_bytes=300_000) as harness:
        for body, expected in [
            (b"{", (400, "bad_json")),
            (b'{"tasks": [{"prompt": "\xff"}]}', (400, "bad_json")),
            (b'{"tasks": [{"prompt": "\\ud800 x"}]}', (400, "bad_json")),
            (b'{"tasks": [{"prompt": "a", "sampling": {"top_p": NaN}}]}', (400, "bad_json")),
            (b"[]", (422, "invalid")),
            (b"[" * 100_000, (422, "too_deep")),
            (b" " * 300_001, (413, "too_large")),
            (generate_chunks(), (413, "too_large")),
        ]:
            assert get_status_and_code(await harness.http.post(f"{RUN_PATH}/tasks", content=body)) == expected
        await run_tasks(harness, 1)
        for path in (
            "groups?cursor=1",
            "groups?after=-1",
            "groups?wait=nan",
            f"groups?after={2**70}",
            "stream?after=x",
        ):
            assert get_status_and_code(await harness.http.get(f"{RUN_PATH}/{path}")) == (422, "invalid")
        assert get_status_and_code(await harness.http.get(f"{RUN_PATH}/stream", headers={"last-event-id": "x"})) == (
            422,
            "invalid",
        )
        assert get_status_and_code(await harness.http.get("/v1/runs/a%20b")) == (422, "invalid")
        assert get_status_and_code(await harness.http.post(f"{RUN_PATH}/cancel", json={"ids": ["t0"]})) == (
            422,
            "invalid",
        )
        for path in (f"{RUN_PATH}/cancel?task_ids=t0", "/v1/policy/resume?version=7"):
            assert get_status_and_code(await harness.http.post(path)) == (422, "invalid")
        assert get_status_and_code(await harness.http.get("/v2")) == (404, "not_found")
        assert get_status_and_code(await harness.http.get(f"{RUN_PATH}/ack")) == (405, "method_not_allowed")


async def test_error_names_the_field_that_caused_it():
    async with start_service(max_pending_tasks=3) as harness:
        await run_tasks(harness, 1)
        for path, body, expected_code, expected_field in [
            ("tasks", {"tasks": [{"prompt": "Hi", "n": 0}]}, "invalid", "tasks[0].n"),
            ("tasks", {"tasks": [{"prompt": "Hi", "env": "absent"}]}, "invalid", "tasks[0].env"),
            ("tasks", {"tasks": [{"prompt": "Hi", "id": "t0"}]}, "id_conflict", "tasks[0].id"),
            ("tasks", {"tasks": [{"prompt": "Hi", "metadata": make_nested_dict(70)}]}, "too_deep", "tasks[0]"),
            ("tasks", {"tasks": make_tasks(4)}, "too_large", "tasks"),
            ("cancel", {"task_ids": ["absent"]}, "unknown_task", "task_ids"),
            ("cancel?task_ids=t0", {}, "invalid", "task_ids"),
            ("ack", {"cursor": 2}, "cursor_past_end", "cursor"),
            ("ack", {"cursor": 1, "keep_after": 2}, "cursor_past_end", "keep_after"),
            ("ack", {"cursor": 1, "run_id": "other"}, "foreign_cursor", "run_id"),
            ("groups?after=2", None, "cursor_past_end", "after"),
            ("groups?limit=0", None, "invalid", "limit"),
            ("stream?after=2", None, "cursor_past_end", "after"),
            ("tasks/absent", None, "unknown_task", None),
        ]:
            response = await harness.http.request("GET" if body is None else "POST", f"{RUN_PATH}/{path}", json=body)
            details = response.json()["error"]
            assert (details["code"], details["field"]) == (expected_code, expected_field), path
        response = await harness.http.get(f"{RUN_PATH}/stream?after=0", headers={"last-event-id": "2"})
        assert response.json()["error"]["field"] == "last-event-id"
        for field in ("model", "weights"):
            response = await harness.http.post("/v1/policy/resume", json={"version": 1, field: "absent"})
            assert response.json()["error"]["field"] == field


async def test_bad_json_error_mentions_surrogates_only_if_one_is_unpaired():
    async with start_service() as harness:
        unpaired = await harness.http.post(f"{RUN_PATH}/tasks", content=rb'{"tasks": ["\ud800"]}')
        truncated = await harness.http.post(f"{RUN_PATH}/tasks", content=rb'{"tasks": ["\ud83d\ude00"')
    assert get_status_and_code(unpaired) == get_status_and_code(truncated) == (400, "bad_json")
    assert "surrogate pair" in unpaired.text
    assert "surrogate pair" not in truncated.text


async def test_full_queue_returns_429_and_the_client_retries():
    release = asyncio.Event()
    async with start_service(make_blocking_script(release), max_pending_tasks=3) as harness:
        assert get_status_and_code(await harness.http.post(f"{RUN_PATH}/tasks", json={"tasks": make_tasks(4)})) == (
            413,
            "too_large",
        )
        await harness.client.submit(["slow"] * 2)
        rejected = await harness.http.post(f"{RUN_PATH}/tasks", json={"tasks": make_tasks(2)})
        assert get_status_and_code(rejected) == (429, "queue_full") and rejected.headers["retry-after"] == "1"
        asyncio.get_running_loop().call_later(0.2, release.set)
        assert (await harness.client.submit(make_tasks(2))).duplicates == []


async def test_max_unacked_bytes_blocks_only_the_unread_run():
    async with (
        start_service(max_unacked_bytes=3000, max_episodes=1) as harness,
        AsyncClient(harness.service.url) as other,
    ):
        await harness.client.submit(make_tasks(30))
        assert len(await other.rollout(["Go."] * 30)) == 30
        assert (await harness.client.info()).pending > 20
        assert get_status_and_code(await harness.http.post(f"{RUN_PATH}/tasks", json={"tasks": make_tasks(1, 30)})) == (
            429,
            "unacked_full",
        )
        await harness.client.close_run()
        acks = [(await harness.client.ack(group.seq)).acked async for group in harness.client.stream()]
    assert acks == list(range(1, 31))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 202),
        ({"host": "localhost:1", "origin": "http://localhost:1", "sec-fetch-site": "same-origin"}, 202),
        ({"host": "[::1]:1"}, 202),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "page.example", "origin": "http://page.example"}, 403),
        ({"host": "127.0.0.1.page.example"}, 403),
    ],
    ids=str,
)
async def test_service_without_a_key_rejects_cross_origin_requests(headers, status):
    async with start_service() as harness:
        assert (await harness.http.post(f"{RUN_PATH}/tasks", json={"tasks": []}, headers=headers)).status_code == status


async def test_every_route_except_the_probes_requires_a_key_that_allows_its_method():
    async with start_service(api_key="api-key", read_key="read-key") as harness:
        assert (await harness.run_group()).status == "ok"
        assert "Basic" in (await harness.http.get("/docs")).headers["www-authenticate"]
        assert (await harness.http.get("/v1/runs", auth=("", "api-key"))).status_code == 401
        paths = (await harness.http.get("/openapi.json", auth=("", "read-key"))).json()["paths"]
        for path, methods in (paths | {"/openapi.json": ["get"], "/docs": ["get"]}).items():
            for method in methods:
                for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": b"Bearer s\xe9"}):
                    response = await harness.http.request(method, path.replace("{run}", "test"), headers=headers)
                    assert response.status_code == (200 if path in ("/healthz", "/readyz") else 401)
                response = await harness.http.request(method, path, headers={"authorization": "Bearer read-key"})
                assert (response.status_code in (401, 403)) == (method != "get"), path


async def test_secrets_are_redacted_from_failures_and_tool_results():
    class LeakyEnvironment:
        def reset(self, fail):
            if fail:
                raise RuntimeError("called with the-engines-key")

        def look(self):
            raise RuntimeError("called with the-engines-key")

    script = make_script(tool_call("look"), "Done.")
    async with start_service(
        script, {"leaky": LeakyEnvironment}, engine_api_key="the-engines-key", max_attempts=1
    ) as harness:
        for fail in (True, False):
            text = repr(await harness.run_group(env="leaky", args={"fail": fail}))
            assert "called with [secret]" in text and "the-engines-key" not in text


def test_passwords_in_urls_and_pgpassword_are_secrets(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "from-libpq")
    urls = {"store": "postgresql://me:of%40store@db/it", "notify": "json://me:of-the-hook@hooks/it"}
    secrets = Settings(model="any", engine="http://me:of-engine@gpu", **urls).get_secrets()
    assert {"from-libpq", "of@store", "of%40store", "of-the-hook", "of-engine", urls["notify"]} <= set(secrets)


async def test_openapi_document_defines_every_referenced_schema():
    async with start_service() as harness:
        text = (await harness.http.get("/openapi.json")).text
    referenced_schemas = {part.partition('"')[0] for part in text.split("#/components/schemas/")[1:]}
    assert (
        {"Task", "Segment", "ErrorResponse"} <= referenced_schemas <= json.loads(text)["components"]["schemas"].keys()
    )


async def test_environment_list_includes_tool_schemas():
    async with start_service() as harness:
        body = (await harness.http.get("/v1/environments")).json()
    environments = {environment["name"]: environment for environment in body["environments"]}
    assert environments["guess"]["tools"][0]["function"]["parameters"]["required"] == ["number"]


async def test_crashed_background_task_fails_health_checks_and_pending_reads(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match="a bug"):
        async with httpx.AsyncClient() as other_client, start_service() as harness:
            await harness.client.submit([])
            waiting = asyncio.create_task(
                other_client.get(f"{harness.service.url}{RUN_PATH}/groups?wait=60", timeout=60)
            )
            await asyncio.sleep(0.2)
            monkeypatch.setattr(claims, "claim_tasks", raise_error)
            await harness.client.submit(["Go."])
            await harness.service.supervisor.stop_requested.wait()
            assert get_status_and_code(await harness.http.get("/healthz")) == (503, "unhealthy")
    assert "the dispatcher died: RuntimeError: a bug" in (await waiting).text
