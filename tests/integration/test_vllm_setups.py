"""What the service and `rollout doctor` make of vLLM's flags, of its data-parallel shapes and of its router."""

import asyncio
import contextlib

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from rollout_service.cli import app
from rollout_service.engines.protocol import GenerationRequest, KVCacheInfo
from rollout_service.engines.vllm.client import VllmEngine
from rollout_service.errors import SetupError
from rollout_service.policy.state import Policy
from rollout_service.task import Sampling
from rollout_service.testing import Fault, ScriptedVllm
from tests.support.fake_sglang import FakeSglang
from tests.support.models import SMOLLM, load_smollm
from tests.support.waiting import wait_until

CACHE_CONFIG = {"block_size": 16, "kv_cache_size_tokens": 1600}


@contextlib.asynccontextmanager
async def start_proxy(intercept, **options):
    """Yield a `ScriptedVllm(**options)` and a client that reaches it through a proxy.

    The proxy responds with `await intercept(request)` unless that is None.
    """

    async def handle_request(request):
        response = await intercept(request)
        if response is not None:
            return response
        async with session.request(request.method, vllm.url + request.path_qs, data=await request.read()) as upstream:
            return web.Response(status=upstream.status, body=await upstream.read())

    proxy_app = web.Application()
    proxy_app.router.add_route("*", "/{path:.*}", handle_request)
    async with (
        ScriptedVllm(load_smollm(), **options) as vllm,
        ClientSession() as session,
        TestServer(proxy_app) as proxy,
    ):
        engine = VllmEngine(f"http://{proxy.host}:{proxy.port}", load_smollm().tokenizer, None)
        try:
            yield vllm, engine
        finally:
            await engine.disconnect()


def make_route(path, body):
    """Return an `intercept` function that responds to `path` with `body`, which is text or a JSON value."""

    async def intercept(request):
        if request.path != path:
            return None
        return web.Response(text=body) if isinstance(body, str) else web.json_response(body)

    return intercept


def make_config_route(**config):
    return make_route("/server_info", {"vllm_config": config})


async def reject_unbounded_sampling(request):
    """Fail the requests that a server with `--return-sampling-mask` fails."""
    body = await request.json() if request.path == "/v1/completions" else None
    return web.Response(status=500) if body and not (body["temperature"] and body["top_k"]) else None


async def run_doctor(url):
    """Return the text of each row that `rollout doctor` prints for the engine at `url`, by label."""
    result = await asyncio.to_thread(CliRunner().invoke, app, ["doctor", "--model", SMOLLM, "--engine", url])
    assert result.exit_code == 0
    return {line[:12].strip(): line[13:] for line in result.output.splitlines()}


@pytest.mark.parametrize(
    ("intercept", "expected_message"),
    [
        (make_route("/list_workers", {"urls": ["http://127.0.0.1:1"]}), "is a vllm-router"),
        (make_config_route(speculative_config={"rejection_sample_method": "fly"}), "method 'fly'"),
        (make_config_route(speculative_config={"rejection_sample_method": "synthetic"}), "method 'synthetic'"),
        (reject_unbounded_sampling, "without --return-sampling-mask"),
    ],
)
async def test_unsupported_server_is_rejected(intercept, expected_message):
    async with start_proxy(intercept) as (_, engine):
        with pytest.raises(SetupError, match=expected_message):
            await engine.connect()


@pytest.mark.parametrize(
    ("parallel_config", "expected_ranks"),
    [
        ({}, [None]),
        ({"data_parallel_size": 4, "data_parallel_size_local": 2}, [0, 1, 2, 3]),
        ({"data_parallel_size": 4, "data_parallel_size_local": 2, "data_parallel_hybrid_lb": True}, [0, 1]),
        ({"data_parallel_size": 4, "data_parallel_size_local": 1, "data_parallel_external_lb": True}, [None]),
    ],
)
async def test_capacity_comes_from_server_info_if_the_metrics_lack_it(parallel_config, expected_ranks):
    intercept = make_config_route(
        cache_config=CACHE_CONFIG,
        parallel_config=parallel_config,
        speculative_config={"rejection_sample_method": "block"},
    )
    async with start_proxy(intercept, cache_tokens=None) as (_, engine):
        assert list((await engine.connect()).caches) == [KVCacheInfo(100, 16, rank) for rank in expected_ranks]


async def test_ranks_of_a_hybrid_node_are_addressed_by_their_local_index():
    line = 'vllm:cache_config_info{{block_size="16",engine="{}",kv_cache_size_tokens="1600"}} 1.0\n'
    async with start_proxy(make_route("/metrics", line.format(4) + line.format(5))) as (_, engine):
        assert (await engine.connect()).caches == (KVCacheInfo(100, 16, 0), KVCacheInfo(100, 16, 1))


async def test_repeated_aborts_use_different_connections_so_that_they_reach_each_api_process():
    abort_transports = []

    async def ignore_abort(request):
        if request.path != "/abort_requests":
            return None
        abort_transports.append(request.transport)
        return web.json_response({"status": "aborted"})

    async with start_proxy(ignore_abort, dev_mode=True) as (vllm, engine):
        await engine.connect()
        vllm.fail(Fault.UNTIL_ABORTED)
        request = GenerationRequest(load_smollm().tokenizer.encode_text("Hello"), 4, Sampling(), 0, ())
        generation_task = asyncio.create_task(engine.generate(request, Policy()))
        await wait_until(lambda: vllm.in_flight)
        for _ in range(3):
            await engine.abort_requests(Policy().name)
        generation_task.cancel()
        await asyncio.wait([generation_task])
    assert len(set(abort_transports)) == 3


async def test_doctor_confirms_weight_updates_on_a_vllm_with_the_flags():
    async with ScriptedVllm(load_smollm(), dev_mode=True) as vllm:
        rows = await run_doctor(vllm.url)
    assert (rows["checkpoints"], rows["adapters"], rows["restarts"]) == (
        "can be loaded",
        "can be loaded",
        "can be detected",
    )


async def test_doctor_names_the_flags_that_a_vllm_without_dev_mode_and_start_time_lacks():
    async with start_proxy(make_route("/metrics", "")) as (_, engine):
        rows = await run_doctor(engine.name)
    assert rows["checkpoints"] == "cannot be loaded: start vLLM with VLLM_SERVER_DEV_MODE=1"
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in rows["adapters"]
    assert "--api-server-count 1" in rows["restarts"]


async def test_doctor_names_the_flags_that_an_sglang_lacks():
    async with FakeSglang(model=load_smollm()) as sglang:
        rows = await run_doctor(sglang.url)
    assert (rows["checkpoints"], rows["restarts"]) == ("can be loaded", "can be detected")
    assert "cannot be loaded: start SGLang with --enable-lora" in rows["adapters"]
